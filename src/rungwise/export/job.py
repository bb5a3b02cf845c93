"""What every exporter starts from, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from rungwise.core.errors import InputError
from rungwise.core.plan import Layout, Plan
from rungwise.core.recipe import Recipe
from rungwise.core.schedules import Curve


@dataclass(frozen=True)
class Export:
    config: str
    code: str | None = None  # a Python file that the config needs beside it
    notes: tuple[str, ...] = ()


class PlainSchedule(NamedTuple):
    """A linear warm-up, a stretch at the peak, and one decay. Any of them may be empty."""

    warmup_steps: int
    warmup_start: float
    hold_steps: int
    decay_steps: int
    curve: Curve
    floor: float


@dataclass(frozen=True)
class Job:
    plan: Plan
    layout: Layout
    layout_is_chosen: bool  # False: nobody said how many GPUs there are
    with_code: bool

    @property
    def settings(self) -> Recipe:
        return self.plan.settings

    @property
    def sequences(self) -> int:
        return self.settings.batch_tokens // self.plan.target.seq_len

    @property
    def accumulation(self) -> int:
        return self.sequences // (self.layout.micro_batch_sequences * self.layout.data_parallel)

    @property
    def multipliers(self) -> dict[str, float]:
        """Against a standard model, those that are not 1."""
        scaling, size = self.plan.scaling(), self.plan.target.shape or self.plan.dimensions
        query = scaling.attention_scale * size.head_size**0.5 if size else 1.0
        found = {
            "logits": scaling.logit_multiplier,
            "branch": scaling.branch_multiplier,
            "query": query,
        }
        return {name: value for name, value in found.items() if abs(value - 1) > 1e-12}

    @property
    def model_needs(self) -> list[str]:
        """What the plan asks of the model, beyond one rate and one decay."""
        if self.multipliers:
            kind = self.settings.parametrization.kind.replace("mup", "muP")
            return [
                f"{kind.replace('completep', 'CompleteP')}'s rates, multipliers and initialization"
            ]
        return ["the plan's initialization"] if self.settings.init_std else []

    @property
    def plain_schedule(self) -> PlainSchedule | None:
        schedule, steps = self.settings.schedule, self.settings.steps
        warmup = schedule.warmup_steps
        if schedule.kind == "piecewise" or (warmup and schedule.warmup_curve != "linear"):
            return None
        decay = {"constant": 0, "wsd": schedule.decay_steps}.get(schedule.kind, steps - warmup)
        curve: Curve = "cosine" if schedule.kind == "cosine" else "linear"
        return PlainSchedule(
            warmup_steps=warmup,
            warmup_start=schedule.warmup_start if warmup else 0.0,
            hold_steps=steps - warmup - decay,
            decay_steps=decay,
            curve=schedule.decay_curve if schedule.kind == "wsd" and decay else curve,
            floor=schedule.floor if decay else 0.0,
        )

    @property
    def schedule_need(self) -> str:
        return f"this {self.settings.schedule.kind} schedule"

    def require_code(self, trainer: str, needs: list[str]) -> None:
        """A config that trains something else without its code is not printed alone."""
        if needs and not self.with_code:
            raise InputError(
                f"{trainer} cannot express {' or '.join(needs)}. Add --code planned.py: that file "
                "gets a few lines of Python that supply it, and says how to use them."
            )

    def refuse_ramp(self, trainer: str) -> None:
        if self.settings.batch_ramp:
            raise InputError(
                f"{trainer} cannot ramp the batch. Plan without --ramp, or export to megatron, "
                "deepspeed or torch."
            )

    def refuse_z_loss(self, trainer: str) -> None:
        if self.settings.z_loss:
            raise InputError(
                f"{trainer} has no setting for the plan's z-loss of {self.settings.z_loss:g}. "
                "Export to deepspeed or torch, or add it to your loss and zero it in the plan."
            )
