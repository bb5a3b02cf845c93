"""What a diagnosis says. Every step is in the log's own unit."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["divergence", "spikes", "rebounds", "plateau", "rate", "clipping", "cut_short"]


@dataclass(frozen=True, kw_only=True)
class Spike:
    step: int  # the first point that is too high
    peak_step: int
    recovered_step: int | None  # None if the log ends first
    loss_before: float
    peak_loss: float | None  # None if it was not finite
    rollback_step: int  # resume from a checkpoint at or before this
    skip_until_step: int  # and leave out the data from there up to this


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: Kind
    step: int
    end_step: int
    evidence: str
    advice: str
    period: float | None = None  # of rebounds
