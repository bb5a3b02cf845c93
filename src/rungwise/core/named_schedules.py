"""Schedules by name, for a run of any length, and batch ramps that keep the token total."""

import math
from bisect import bisect_left
from typing import Literal

from pydantic import Field, NonNegativeInt

from rungwise.core.errors import InputError
from rungwise.core.recipe import RampStage, Recipe
from rungwise.core.records import Record
from rungwise.core.schedules import Curve, Piece, Schedule, with_steps_moved

ScheduleName = Literal["constant", "linear", "cosine", "wsd", "multistep", "deepseek-v3"]
WarmupName = Literal["linear", "offset-cosine"]

WARMUP_OFFSET = 0.1
EXPONENTIAL_FLOOR = 0.01
# Per piece: the share of the run at which it ends, its first and last factor, and its curve.
_PIECES: dict[str, tuple[tuple[float, float, float, Curve], ...]] = {
    # arXiv:2401.02954, section 2.3
    "multistep": ((0.8, 1, 1, "linear"), (0.9, 0.316, 0.316, "linear"), (1, 0.1, 0.1, "linear")),
    # arXiv:2412.19437, section 4.2: 14.8T tokens, 2.2e-4 to 2.2e-5, then 7.3e-6
    "deepseek-v3": (
        (10 / 14.8, 1, 1, "linear"),
        (14.3 / 14.8, 1, 0.1, "cosine"),
        (14.633 / 14.8, 0.1, 0.1, "linear"),
        (1, 7.3e-6 / 2.2e-4, 7.3e-6 / 2.2e-4, "linear"),
    ),
}


class ScheduleChoice(Record):
    """A schedule as a person describes it. None leaves a value to whoever builds it."""

    name: ScheduleName = "cosine"
    warmup_steps: NonNegativeInt | None = None
    warmup: WarmupName = "linear"
    decay_share: float | None = Field(default=None, ge=0, le=1)  # wsd only; 0.2 if not given
    decay_curve: Curve | None = None  # wsd only; linear if not given
    floor: float | None = Field(default=None, ge=0, le=1)

    @property
    def holds_peak(self) -> bool:
        return self.name not in ("linear", "cosine")

    def build(self, steps: int, *, warmup_steps: int = 0, floor: float = 0.0) -> Schedule:
        """The schedule for `steps`. The keywords stand in for what the choice left open."""
        self._refuse_unused()
        warmup = warmup_steps if self.warmup_steps is None else self.warmup_steps
        share = (0.2 if self.decay_share is None else self.decay_share) * (self.name == "wsd")
        decay = round(steps * share)
        if self.warmup_steps is None:
            warmup = min(warmup, steps - decay)
        if warmup + decay > steps - (self.name in _PIECES):
            raise InputError(
                f"{warmup} warm-up and {decay} decay steps do not fit in {steps} steps. "
                "Shorten them or lengthen the run."
            )
        if self.decay_curve == "exponential":
            floor = EXPONENTIAL_FLOOR
        offset = self.warmup == "offset-cosine"
        fields: dict[str, object] = {
            "kind": "piecewise" if self.name in _PIECES else self.name,
            "warmup_steps": warmup,
            "warmup_curve": "cosine" if offset else "linear",
            "warmup_start": WARMUP_OFFSET if offset else 0.0,
            "decay_steps": decay,
            "decay_curve": self.decay_curve or "linear",
            "floor": floor if self.floor is None else self.floor,
            "pieces": _pieces(self.name, warmup, steps),
        }
        return Schedule.parse(fields, "The schedule")

    def _refuse_unused(self) -> None:
        if self.name != "wsd" and (self.decay_share is not None or self.decay_curve):
            raise InputError(
                f"A decay share or curve belongs to the wsd schedule, and this one is {self.name}. "
                "Choose wsd or leave them out."
            )
        if self.floor is not None and self.name not in ("linear", "cosine", "wsd"):
            raise InputError(f"The {self.name} schedule has no floor to set. Leave it out.")


def _pieces(name: str, warmup_steps: int, steps: int) -> tuple[Piece, ...]:
    pieces, first = [], warmup_steps
    for share, start, end, curve in _PIECES.get(name, ()):
        if (last := round(share * steps)) > first:
            pieces.append(Piece(steps=last - first, start=start, end=end, curve=curve))
            first = last
    return tuple(pieces)


def with_batch_ramp(recipe: Recipe, *, share: float, unit_tokens: int) -> Recipe:
    """Spend about `share` of the tokens near a quarter, then near half of the batch.

    The total stays exactly the same, each phase of the schedule keeps its tokens, and every batch
    is a multiple of `unit_tokens`: a sequence, or one micro-batch on every rank.
    """
    units = recipe.batch_tokens // unit_tokens
    sizes = sorted({round(units / 4), round(units / 2)} - {0})
    if not sizes:
        raise InputError(
            f"The batch, {recipe.batch_tokens:,} tokens, is one micro-batch per GPU, so it has no "
            "smaller stage. Use a smaller micro-batch, fewer GPUs, or no ramp."
        )
    stages, replaced_steps = [], 0
    for size in sizes:
        # A stage stands in for a whole number of full steps, so nothing is left over.
        least = size // math.gcd(size, units)
        full_steps = least * max(1, round(share * recipe.steps / len(sizes) / least))
        stages.append(RampStage(steps=full_steps * units // size, batch_tokens=size * unit_tokens))
        replaced_steps += full_steps
    if replaced_steps >= recipe.steps:
        raise InputError(f"A run of {recipe.steps} steps is too short for a ramp. Leave it out.")
    steps = recipe.steps - replaced_steps + sum(stage.steps for stage in stages)
    ramped = recipe.replace(steps=steps, batch_ramp=tuple(stages), schedule=Schedule())

    def same_tokens(step: int) -> int:
        return bisect_left(range(steps), recipe.tokens_before(step), key=ramped.tokens_before)

    return ramped.replace(schedule=with_steps_moved(recipe.schedule, same_tokens, recipe.steps))
