"""The study's two optional tables on how its runs are made: [executor] and [trainer]."""

from rungwise.core.records import Record


class ExecutorSpec(Record):
    """Where the runs are made. It may change between two commands of one study."""


class TrainerSpec(Record):
    """The user's own trainer, in place of the built-in one."""
