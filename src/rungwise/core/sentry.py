"""The guard's decisions, from a run's losses and gradient norms alone.

They are made once per window of steps and ignore the planned length. So a GPU is not waited for at
every step, and a branch meets the same decisions as the run from scratch.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from rungwise.core.divergence import WINDOW_STEPS, has_diverged
from rungwise.core.records import Record
from rungwise.core.runs import Floats
from rungwise.core.trial import Intervention

RATE_CUT, MOST_RATE_CUTS = 0.5, 3
RECURRENCE_STEPS = 256  # a spike this soon after the last is put down to the rate
MOST_BAD_BATCHES = 512  # in a row; PaLM skipped 200 to 500 (arXiv:2204.02311, section 5.1)
_REFERENCE_STEPS = 128
# A rise must pass both a number of standard deviations and a share of the level. In a batch of one
# sequence of real text, an odd document reaches 27 deviations, and 18 times any recent norm.
_STEP_RISE, _LASTING_RISE = (50, 0.25), (3, 0.25)
_NORM_DEVIATIONS = 30  # of its logarithm, above the largest recent norm
_LEAST_NORM_FACTOR, _MOST_NORM_FACTOR = 10, 200


class Limits(NamedTuple):
    loss: float = math.inf
    norm: float = math.inf
    lasting_loss: float = math.inf  # for half of a window


class Memory(Record):
    """What a rollback does not undo."""

    furthest_step: int = 0  # at a rollback
    dropped_batches: int = 0
    bad_batches: int = 0  # since the last calm window, at weights that are known to be sound
    rate_cuts: int = 0
    snapshots: tuple[int, ...] = ()  # their steps; a second one waits for a calm window to follow
    interventions: tuple[Intervention, ...] = ()
    diverged: bool = False


class Sentry:
    """`history` has a row per step: loss, gradient norm, and 1 if the update was made."""

    def __init__(self, *, active: bool = True, most_rate_cuts: int = MOST_RATE_CUTS) -> None:
        self.active, self._most_rate_cuts = active, most_rate_cuts
        self.restore(np.empty((0, 3)), Memory())

    def restore(self, history: Floats, memory: Memory) -> None:
        self.history, self.memory = history, memory
        whole = len(history) // WINDOW_STEPS * WINDOW_STEPS
        self.limits = _limits(history[:whole]) if self.active else Limits()
        if memory.interventions and memory.interventions[-1].to_step == whole:
            # Right after a rollback, a high loss is likely the rest of the bad data.
            self.limits = self.limits._replace(loss=self.limits.lasting_loss)

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        """Skips within a stretch that was rolled back are part of that rollback."""
        skipped = np.flatnonzero(self.history[:, 2] == 0).tolist()
        skips = (Intervention(kind="skip", step=step + 1) for step in skipped)
        return tuple(sorted((*self.memory.interventions, *skips), key=lambda one: one.step))

    def judge(self) -> Literal["go on", "roll back", "stop"]:
        """At the end of a window. After "roll back", the history ends at the step to return to."""
        losses, made = self.history[:, 0], self.history[:, 2] == 1
        high = ~made[-WINDOW_STEPS:] | (losses[-WINDOW_STEPS:] > self.limits.lasting_loss)
        lost = has_diverged(losses[made]) or not made[-WINDOW_STEPS:].any()
        if self.active and self.memory.snapshots and (lost or high.mean() >= 0.5):
            if self._roll_back(at_once=bool(high[0])):
                return "roll back"
            lost = True
        if lost:
            self._remember(diverged=True)
            return "stop"
        if self.active and high.mean() < 0.25 and not high[-2:].all():
            self._note_calm()
        if self.active:
            self.limits = _limits(self.history)
        return "go on"

    def _note_calm(self) -> None:
        step, snapshots = len(self.history), self.memory.snapshots[-1:]
        if not snapshots or step - snapshots[0] >= min(max(step // 8, 3 * WINDOW_STEPS), 512):
            snapshots += (step,)
        if snapshots != self.memory.snapshots or self.memory.bad_batches:
            self._remember(snapshots=snapshots, bad_batches=0)

    def _roll_back(self, *, at_once: bool) -> bool:
        memory, step = self.memory, len(self.history)
        target = memory.snapshots[0]
        made = [Intervention(kind="rollback", step=step, to_step=target)]
        earlier = memory.interventions[-1] if memory.interventions else None
        # Sound weights that fail on their very first batch say nothing against the rate.
        bad_data = bool(earlier) and at_once and step - target == WINDOW_STEPS
        bad_batches = memory.bad_batches + WINDOW_STEPS if bad_data else 0
        recurs = bool(earlier) and step <= memory.furthest_step + RECURRENCE_STEPS and not bad_data
        rate_cuts = memory.rate_cuts + recurs
        if rate_cuts > self._most_rate_cuts or bad_batches > MOST_BAD_BATCHES:
            return False
        if recurs:
            made.insert(0, Intervention(kind="rate cut", step=step, lr_factor=RATE_CUT**rate_cuts))
        self._remember(
            furthest_step=max(memory.furthest_step, step),
            dropped_batches=memory.dropped_batches + step - target,
            bad_batches=bad_batches,
            rate_cuts=rate_cuts,
            snapshots=(target,),
            interventions=(*memory.interventions, *made),
        )
        self.restore(self.history[:target], self.memory)
        return True

    def _remember(self, **changes: object) -> None:
        self.memory = self.memory.model_copy(update=changes)


def _limits(history: Floats) -> Limits:
    """While the loss falls, its level lags above it, which errs towards doing nothing."""
    recent = history[-_REFERENCE_STEPS:]
    losses, norms, _ = recent[recent[:, 2] == 1].T
    if len(losses) < WINDOW_STEPS // 2:
        return Limits()
    ordered = np.sort(losses[-_REFERENCE_STEPS // 2 :])
    level, deviation = float(ordered[len(ordered) // 2]), _deviation(losses)
    loss, lasting_loss = (
        level + max(deviations * deviation, share * abs(level))
        for deviations, share in (_STEP_RISE, _LASTING_RISE)
    )
    reach = _NORM_DEVIATIONS * _deviation(np.log(norms + 1e-30))
    factor = max(math.exp(min(reach, math.log(_MOST_NORM_FACTOR))), _LEAST_NORM_FACTOR)
    return Limits(loss, factor * float(norms.max()) or math.inf, lasting_loss)


def _deviation(values: Floats) -> float:
    """From neighbours' differences, which a trend hardly enters."""
    jumps = values[1:] - values[:-1]
    return math.sqrt(jumps @ jumps / (2 * len(jumps)))
