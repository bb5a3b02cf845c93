"""Every setting of one training run."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from rungwise.core.counts import Count
from rungwise.core.parametrization import (
    MuonScaling,
    Optimizer,
    Parametrization,
    Scaling,
    scaling_for,
)
from rungwise.core.records import Record
from rungwise.core.schedules import Schedule, lr_factor
from rungwise.core.shape import Dimensions, Shape

OPTIMIZER_NAMES = {"adamw": "AdamW", "muon": "Muon", "lion": "Lion", "sgd": "SGD"}


class RampStage(Record):
    """Steps at the start of a run that use a smaller batch."""

    steps: Count
    batch_tokens: Count


class Recipe(Record):
    """Under muP, `lr`, `weight_decay`, `epsilon` and `init_std` are those of the base shape."""

    optimizer: Optimizer = "adamw"
    muon_scaling: MuonScaling = "rms"
    qk_clip: PositiveFloat | None = None  # the largest attention logit to allow
    parametrization: Parametrization = Parametrization()
    lr: PositiveFloat  # peak
    batch_tokens: Count  # once any ramp is over
    steps: Count  # those of the ramp included
    weight_decay: NonNegativeFloat = 0.1  # PyTorch's: weights shrink by lr * decay per step
    beta1: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.95, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-8
    clip_norm: NonNegativeFloat = 1.0  # 0 turns clipping off
    z_loss: NonNegativeFloat = 0.0
    balance_loss: NonNegativeFloat = 0.01  # per expert layer of the built-in trainer
    init_std: PositiveFloat | None = None  # None leaves initialization to the trainer
    schedule: Schedule = Schedule()
    batch_ramp: tuple[RampStage, ...] = ()

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        warmup, decay = self.schedule.warmup_steps, self.schedule.decay_steps
        if warmup + decay > self.steps:
            raise ValueError(
                f"{warmup} warm-up and {decay} decay steps do not fit in {self.steps} steps. "
                "Shorten them or lengthen the run."
            )
        covered = warmup + sum(piece.steps for piece in self.schedule.pieces)
        if self.schedule.pieces and covered != self.steps:
            raise ValueError(
                f"the warm-up and the pieces cover {covered} steps, and the run has {self.steps}. "
                "Make them equal."
            )
        if (ramp := sum(stage.steps for stage in self.batch_ramp)) >= self.steps:
            raise ValueError(f"a ramp of {ramp} steps does not end within {self.steps} steps.")
        return self

    def scaling(self, size: Dimensions) -> Scaling:
        """The factors that take these settings from the base shape to `size`."""
        return scaling_for(
            self.parametrization,
            width=size.width,
            depth=size.depth,
            head_size=size.head_size,
            optimizer=self.optimizer,
            muon_scaling=self.muon_scaling,
            routed=isinstance(size, Shape) and size.experts > 1,
        )

    def lr_factor_at(self, step: int) -> float:
        return lr_factor(self.schedule, step, self.steps, self.tokens_before)

    def batch_tokens_at(self, step: int) -> int:
        return self.tokens_before(step + 1) - self.tokens_before(step)

    def tokens_before(self, step: int) -> int:
        tokens = 0
        for stage in self.batch_ramp:
            taken = min(step, stage.steps)
            tokens += taken * stage.batch_tokens
            step -= taken
        return tokens + step * self.batch_tokens

    @property
    def batch_stages(self) -> tuple[RampStage, ...]:
        """The ramp, and then the rest of the run."""
        rest = self.steps - sum(stage.steps for stage in self.batch_ramp)
        return (*self.batch_ramp, RampStage(steps=rest, batch_tokens=self.batch_tokens))

    @property
    def tokens(self) -> int:
        return self.tokens_before(self.steps)


def adamw_timescale(*, lr: float, weight_decay: float, steps: float) -> float:
    """The share of the run that the weights remember."""
    return 1 / (lr * weight_decay * steps)


def weight_decay_for(*, timescale: float, lr: float, steps: float) -> float:
    """AdamW decay whose memory spans `timescale` of the run, in PyTorch's convention.

    >>> weight_decay_for(timescale=0.25, lr=0.002, steps=20_000)
    0.1
    """
    return 1 / (timescale * lr * steps)
