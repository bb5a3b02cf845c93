"""Learning-rate schedules, as the factor on the peak rate. Steps count from 0."""

import math
from typing import Literal

from pydantic import Field, NonNegativeInt

from rungwise.core.records import Record


class Schedule(Record):
    kind: Literal["constant", "linear", "cosine", "wsd"] = "wsd"
    warmup_steps: NonNegativeInt = 0
    decay_steps: NonNegativeInt = 0  # wsd only: the others decay from the end of the warm-up
    floor: float = Field(default=0.0, ge=0, le=1)  # final rate / peak rate


def lr_factor(schedule: Schedule, step: int, total_steps: int) -> float:
    """Warm-up starts at 0, as in transformers and Megatron.

    >>> wsd = Schedule(warmup_steps=10, decay_steps=20)
    >>> [round(lr_factor(wsd, step, 100), 3) for step in (0, 1, 10, 80, 81, 99)]
    [0.0, 0.1, 1.0, 1.0, 0.95, 0.05]
    """
    if step < schedule.warmup_steps:
        return step / schedule.warmup_steps
    start = total_steps - schedule.decay_steps if schedule.kind == "wsd" else schedule.warmup_steps
    if schedule.kind == "constant" or step <= start:
        return 1.0
    progress = (step - start) / (total_steps - start)
    left = (1 + math.cos(math.pi * progress)) / 2 if schedule.kind == "cosine" else 1 - progress
    return schedule.floor + (1 - schedule.floor) * left
