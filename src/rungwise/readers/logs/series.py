"""What a log holds, whoever wrote it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from rungwise.core.runs import Floats
from rungwise.readers.columns import plain_name

Metric = Literal["loss", "val_loss", "lr", "grad_norm", "tokens"]
Indices = NDArray[np.int64]
OPTIMIZER_STEPS = "steps"
LAST_STEP = 1e17  # also where a log counts tokens

# Per metric, patterns for a `plain_name`, the surest first.
_LOSS = r"(loss|cross_?entropy(_?loss)?|nll)"
_PATTERNS: dict[Metric, tuple[str, ...]] = {
    "val_loss": (
        rf"(e?val|valid|validation|evaluation)_(.*_)?{_LOSS}",
        r".*loss_(e?val|valid|validation)",
    ),
    "loss": (
        r"(train(ing)?_)?(lm_)?loss|loss_train|loss_metrics_global_avg_loss",
        rf"(.*_)?{_LOSS}(_step)?",
    ),
    "lr": (r"(.*_)?(lr|learning_?rate)", r"(.*_)?(lr|learning_?rate)_(adam\w*|group_?0|0)"),
    "grad_norm": (r"((train|optim)\w*_)?((total|global)_)?(grad(ient)?_?)?norm",),
    "tokens": (r"(.*_)?((n|num_input)_tokens_seen|tokens_seen|(total|consumed)_tokens)|tokens",),
}
# Side terms, extremes, test sets, and the Hugging Face Trainer's mean over the whole run.
_DECOYS = re.compile(r"(^|_)(z|aux|balanc\w+|router|mtp|max|min|test|train_train)_")


@dataclass(frozen=True)
class Series:
    """Values by step. NaN is a logged NaN: a step with no value is simply absent."""

    step: Floats
    value: Floats

    def __len__(self) -> int:
        return len(self.step)

    def take(self, rows: slice | Indices | NDArray[np.bool_]) -> Self:
        return type(self)(self.step[rows], self.value[rows])

    @property
    def interval(self) -> float:
        """The usual distance between two points."""
        gaps = np.diff(self.step[:1000])
        return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1.0

    def alive(self) -> Self:
        """The points at which a loss is a loss: a dead run logs NaN, infinity or 0.0."""
        return self.take(np.isfinite(self.value) & (self.value > 0))


@dataclass(frozen=True, kw_only=True)
class RunLog:
    name: str
    sources: tuple[str, ...]  # the files or the columns that it was joined from
    format: str
    series: Mapping[Metric, Series] = field(default_factory=dict)
    step_unit: str = OPTIMIZER_STEPS
    units_per_step: float = 1  # where the log counts tokens or samples
    restarts: tuple[float, ...] = ()  # the first step after each
    planned_steps: float | None = None
    longest_peer: float | None = None  # where the longest run of the same chart ends
    batch_tokens: float | None = None
    clip_norm: float | None = None
    ended: Literal["finished", "diverged"] | None = None  # if the trainer says so itself
    caveats: tuple[str, ...] = ()

    @property
    def metric(self) -> Metric:
        """What the run is judged by: its training loss, or failing that its validation loss."""
        return "loss" if "loss" in self.series else "val_loss"

    @property
    def curve(self) -> Series:
        return self.series[self.metric]

    @property
    def last_step(self) -> float:
        return max(float(series.step[-1]) for series in self.series.values())

    def reaches(self, step: float) -> bool:
        """Whether no further line was due before `step`, counted from 0 or from 1."""
        return self.last_step + self.curve.interval >= step

    @property
    def finished(self) -> bool | None:
        """None where the log does not say."""
        if self.planned_steps and not self.ended:
            return self.reaches(self.planned_steps)
        return self.ended == "finished" if self.ended else None


@dataclass(frozen=True)
class Records:
    """One source in the order of writing, restarts and all. `about` holds no series yet."""

    about: RunLog
    step: Floats  # per row
    metrics: Mapping[Metric, tuple[Indices, Floats]]  # the rows that have it, and its values


def choose_metrics(points: Mapping[str, int], loss: str | None = None) -> dict[Metric, str]:
    """Which of these names holds each metric. Among equals, the one with the most points.

    `loss` is the user's own choice, and then no other loss is read.

    >>> choose_metrics({"train/z_loss": 9, "train/loss": 9, "eval/loss": 2, "loss-scale": 9})
    {'val_loss': 'eval/loss', 'loss': 'train/loss'}
    """
    ranked: list[tuple[int, int, Metric, str]] = []
    for name, count in points.items():
        plain = plain_name(name)
        claims = (
            (rank, -count, metric, name)
            for metric, patterns in _PATTERNS.items()
            for rank, pattern in enumerate(patterns)
            if count and re.fullmatch(pattern, plain) and not _DECOYS.search(plain)
        )
        if claim := next(claims, None):
            ranked.append(claim)
    chosen: dict[Metric, str] = {}
    for _, _, metric, name in sorted(ranked, key=lambda claim: claim[:2]):
        chosen.setdefault(metric, name)
    if loss is not None:
        chosen = {metric: name for metric, name in chosen.items() if not metric.endswith("loss")}
        chosen |= {"loss": loss} if points.get(loss) else {}
    return {metric: chosen[metric] for metric in _PATTERNS if metric in chosen}
