"""What a comparison of variants found."""

from typing import Literal

from rungwise.core.display import Part, Shown, listed
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.decide.summary import comparison_summary


class Level(Record):
    """The multipliers of the runs with one size, or one number of tokens per parameter."""

    at: float
    multiplier: Estimate
    tokens_multiplier: Estimate | None


class HeldOutSize(Record):
    """The multiplier at the largest size, from the smaller ones and from all."""

    params: float
    predicted: Estimate
    measured: Estimate


class Variant(Record):
    """A multiplier above 1 is good: the baseline needs that many times this variant's compute."""

    name: str
    runs: int
    verdict: Literal["baseline", "better", "worse", "undecided"] = "undecided"
    under_tuned: tuple[str, ...]  # the reasons, with the runs to add
    bends: bool = False  # its largest runs leave the trend of the others
    multiplier: Estimate | None = None  # at the target, if the baseline grows in size and tokens
    tokens_multiplier: Estimate | None = None  # the same, if it only trains for longer
    trend: Literal["grows", "fades", "unclear"] = "unclear"  # the multiplier, with compute
    per_tenfold_compute: Estimate | None = None  # the factor on the multiplier
    per_doubled_tokens_per_param: Estimate | None = None  # at equal compute
    by_size: tuple[Level, ...] = ()
    by_tokens_per_param: tuple[Level, ...] = ()
    backtest: HeldOutSize | None = None
    cells: tuple[tuple[float, float, float, float], ...]  # active params, tokens, FLOPs, loss


class Comparison(Shown, Record):
    baseline: str
    winner: str | None
    params: float  # of the target, as the baseline counts its active parameters
    tokens: float
    seed_noise: float | None  # of ln L, where seeds were repeated
    variants: tuple[Variant, ...]  # the baseline comes first
    caveats: tuple[str, ...]

    def parts(self) -> list[Part]:
        return [*comparison_summary(self), *listed("Caveats", self.caveats)]
