"""Learning-rate schedules, as the factor on the peak rate. Steps count from 0.

Every schedule is a list of phases. The planner, the trainer and the exporters all read that list.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, model_validator

from rungwise.core.counts import Count
from rungwise.core.records import Record

Curve = Literal["linear", "cosine", "1-sqrt", "exponential"]


class Piece(Record):
    """A stretch of a piecewise schedule, from the factor `start` towards `end`."""

    steps: Count
    start: float = Field(ge=0, le=1)
    end: float = Field(ge=0, le=1)
    curve: Curve = "linear"

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if self.curve == "exponential" and 0 in (self.start, self.end):
            raise ValueError("an exponential piece cannot start or end at 0. Use 0.01, say.")
        return self


class Schedule(Record):
    kind: Literal["constant", "linear", "cosine", "wsd", "piecewise"] = "wsd"
    warmup_steps: NonNegativeInt = 0
    decay_steps: NonNegativeInt = 0  # wsd only: the others decay from the end of the warm-up
    floor: float = Field(default=0.0, ge=0, le=1)  # final rate / peak rate
    warmup_curve: Literal["linear", "cosine"] = "linear"
    warmup_start: float = Field(default=0.0, ge=0, le=1)  # first rate / peak rate
    decay_curve: Curve = "linear"  # wsd only
    pieces: tuple[Piece, ...] = ()  # piecewise only: they fill the run after the warm-up

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.kind == "piecewise") != bool(self.pieces):
            raise ValueError('pieces and kind "piecewise" go together. Give both or neither.')
        if self.kind == "wsd" and self.decay_curve == "exponential" and self.floor == 0:
            raise ValueError("an exponential decay never reaches 0. Give a floor, such as 0.01.")
        return self


class Phase(NamedTuple):
    first_step: int
    end_step: int  # the first step of the next phase
    start: float
    end: float
    curve: Curve


def phases(schedule: Schedule, total_steps: int) -> list[Phase]:
    """The phases that hold at least one step, in order."""
    warmup, floor = schedule.warmup_steps, schedule.floor
    found = [Phase(0, warmup, schedule.warmup_start, 1.0, schedule.warmup_curve)]
    if schedule.kind == "piecewise":
        for piece in schedule.pieces:
            first = found[-1].end_step
            found.append(Phase(first, first + piece.steps, piece.start, piece.end, piece.curve))
    elif schedule.kind == "wsd":
        fork = total_steps - schedule.decay_steps
        found.append(Phase(warmup, fork, 1.0, 1.0, "linear"))
        found.append(Phase(fork, total_steps, 1.0, floor, schedule.decay_curve))
    elif schedule.kind == "constant":
        found.append(Phase(warmup, total_steps, 1.0, 1.0, "linear"))
    else:
        found.append(Phase(warmup, total_steps, 1.0, floor, schedule.kind))
    return [phase for phase in found if phase.end_step > phase.first_step]


def between(start: float, end: float, progress: float, curve: Curve) -> float:
    """The factor when `progress` of a phase has passed. Exponential halves at a steady pace.

    >>> between(1, 0, 0.25, "1-sqrt"), between(1, 0.25, 0.5, "exponential")
    (0.5, 0.5)
    """
    if curve == "exponential":
        return start * math.pow(end / start, progress)
    if curve == "cosine":
        progress = (1 - math.cos(math.pi * progress)) / 2
    elif curve == "1-sqrt":
        progress = math.sqrt(progress)
    return start + (end - start) * progress


def lr_factor(
    schedule: Schedule, step: int, total_steps: int, tokens_before: Callable[[int], int] = int
) -> float:
    """Warm-up starts at 0, as in transformers and Megatron. The floor is reached at `total_steps`.

    Under a batch ramp, pass `tokens_before`: progress inside a phase is then counted in tokens.

    >>> wsd = Schedule(warmup_steps=10, decay_steps=20)
    >>> [round(lr_factor(wsd, step, 100), 3) for step in (0, 1, 10, 80, 81, 99)]
    [0.0, 0.1, 1.0, 1.0, 0.95, 0.05]
    """
    for phase in phases(schedule, total_steps):
        if step < phase.end_step:
            first = tokens_before(phase.first_step)
            progress = (tokens_before(step) - first) / (tokens_before(phase.end_step) - first)
            return between(phase.start, phase.end, progress, phase.curve)
    return phase.end


def with_steps_moved(schedule: Schedule, move: Callable[[int], int], total_steps: int) -> Schedule:
    """The same schedule with each boundary at `move(step)`, for a run of another length."""
    warmup, pieces = move(schedule.warmup_steps), []
    old_end, new_end = schedule.warmup_steps, warmup
    for piece in schedule.pieces:
        old_end += piece.steps
        if move(old_end) > new_end:
            pieces.append(piece.replace(steps=move(old_end) - new_end))
            new_end = move(old_end)
    decay = move(total_steps) - move(total_steps - schedule.decay_steps)
    return schedule.replace(warmup_steps=warmup, decay_steps=decay, pieces=tuple(pieces))


def sample_steps(schedule: Schedule, total_steps: int, per_phase: int) -> list[int]:
    """Every step of a short phase, and enough of a long one to draw it, both ends included."""
    steps: set[int] = set()
    for first, end, *_ in phases(schedule, total_steps):
        steps.update(range(first, end, math.ceil((end - first) / per_phase)), [end - 1])
    return sorted(steps)
