"""Live progress on stderr: bars on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)


class Display:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bars: dict[str, TaskID] = {}

    def say(self, sentence: str) -> None:
        print(sentence, file=sys.stderr, flush=True)  # rich keeps it above the bars

    def show(self, bar: str, label: str, done: float, total: float) -> None:
        if bar not in self._bars:
            self._bars[bar] = self._progress.add_task(label)
        self._progress.update(self._bars[bar], description=label, completed=done, total=total)

    def show_only(self, bars: Mapping[str, tuple[float, float]]) -> None:
        """By label, what is done and the total."""
        for label in self._bars.keys() - bars.keys():
            self._progress.remove_task(self._bars.pop(label))
        for label, (done, total) in bars.items():
            self.show(label, label, done, total)


@contextmanager
def live_display() -> Iterator[Display]:
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        yield Display(progress)
