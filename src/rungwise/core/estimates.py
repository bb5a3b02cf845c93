"""Numbers that carry their doubt."""

from rungwise.core.records import Record

LEVEL = 0.9


class Estimate(Record):
    """A value and its 90% interval."""

    value: float
    low: float
    high: float


class Estimates(Record):
    """The recommended settings and the loss to expect. None where the data cannot say."""

    lr: Estimate | None = None
    batch_tokens: Estimate | None = None
    weight_decay: Estimate | None = None  # PyTorch's convention, at this lr and batch
    loss: Estimate | None = None
