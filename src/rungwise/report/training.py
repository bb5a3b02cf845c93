"""What a sweep knows beyond its table of runs. Importing this loads no plotting library."""

from collections.abc import Sequence
from dataclasses import dataclass

from rungwise.core.estimates import Estimate

TARGET = "target"  # the label of the run that checks the recipe


@dataclass(frozen=True, kw_only=True)
class Spend:
    """The cost of one rung, or of the target."""

    label: str  # "width 64" or "target"
    trials: int
    diverged: int
    flops: float
    flops_from_scratch: float  # had no trial shared a trunk
    seconds: float  # summed over the workers
    note: str = ""  # why the rung stopped


@dataclass(frozen=True)
class Curve:
    """Training loss along one stretch of a run.

    Curves with one label share a colour. A branch starts at the tokens where it leaves its trunk.
    """

    label: str
    tokens: Sequence[float]
    loss: Sequence[float]


@dataclass(frozen=True)
class NoiseScale:
    """The gradient noise scale of a run of `tokens`."""

    label: str
    tokens: float
    batch_tokens: Estimate
