"""What a fitted curve law says about decays: the best one for a run, and one that starts now."""

from dataclasses import replace

import numpy as np

from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.schedules import Curve as Shape
from rungwise.core.schedules import Schedule
from rungwise.decide.curve import CurveFit, deepest_fall
from rungwise.decide.curve_files import MAX_STEPS, Curve, planned_curve

SHAPES: tuple[Shape, ...] = ("linear", "1-sqrt", "cosine")
SHARES = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0)  # of the steps after the warm-up
EXTRA_SHARES = (0.05, 0.1, 0.2)  # of the steps so far
GOOD_ENOUGH = 5e-4  # of the loss; a shorter decay keeps the run's length open for longer
_STABLE = 0.01


class Decay(Record):
    shape: Shape
    steps: int
    final_loss: Estimate


class DecayAdvice(Record):
    """For a run of `steps` in all. The decays end at the lowest rate that the curves have seen."""

    steps: int
    peak_lr: float
    final_lr: float
    recommended: Decay
    options: tuple[Decay, ...]


class DecayNow(Record):
    """For a run in its stable phase, with the decay's steps added to it."""

    name: str
    step: int
    final_lr: float
    options: tuple[Decay, ...]


def recommend_decay(fit: CurveFit, run: Curve) -> DecayAdvice | None:
    """The shortest decay that ends within 0.05% of the best, at this run's length and peak."""
    if not fit.has_seen_decay:
        return None
    steps, peak = len(run.rates), float(run.rates.max())
    lengths = sorted({max(round(share * (steps - run.warmup_steps)), 1) for share in SHARES})
    options = [_decay(fit, run, shape, length, steps) for length in lengths for shape in SHAPES]
    enough = min(option.final_loss.value for option in options) * (1 + GOOD_ENOUGH)
    return DecayAdvice(
        steps=steps,
        peak_lr=peak,
        final_lr=peak * _floor(fit),
        recommended=min(
            (option for option in options if option.final_loss.value <= enough),
            key=lambda option: (option.steps, option.final_loss.value),
        ),
        options=tuple(options),
    )


def decay_now(fit: CurveFit) -> DecayNow | None:
    """For the longest fitted curve that is still at its peak rate, if there is one."""
    stable = [curve for curve in fit.curves if deepest_fall(curve) < _STABLE]
    if not stable or not fit.has_seen_decay:
        return None
    run = max(stable, key=lambda curve: len(curve.rates))
    done = len(run.rates)
    lengths = [n for share in EXTRA_SHARES if done + (n := max(round(share * done), 1)) < MAX_STEPS]
    return DecayNow(
        name=run.name,
        step=done - 1,
        final_lr=run.rates.max() * _floor(fit),
        options=tuple(
            min(
                (_decay(fit, run, shape, length, done + length) for shape in SHAPES),
                key=lambda option: option.final_loss.value,
            )
            for length in lengths
        ),
    )


def _floor(fit: CurveFit) -> float:
    return round(1 - max(map(deepest_fall, fit.curves)), 2)


def _decay(fit: CurveFit, run: Curve, shape: Shape, length: int, steps: int) -> Decay:
    schedule = Schedule(
        warmup_steps=run.warmup_steps, decay_steps=length, decay_curve=shape, floor=_floor(fit)
    )
    planned = planned_curve(schedule, float(run.rates.max()), steps)
    end = fit.predict(replace(planned, steps=np.array([steps - 1])))
    final = Estimate(value=end.loss[0], low=end.low[0], high=end.high[0])
    return Decay(shape=shape, steps=length, final_loss=final)
