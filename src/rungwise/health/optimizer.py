"""What the logged gradient norms and rates say."""

import numpy as np

from rungwise.core.recipe import Recipe
from rungwise.core.runs import Floats
from rungwise.health.findings import Finding
from rungwise.readers.logs.series import Series

USUAL_CLIP_NORM = 1.0
HEAVY_CLIPPING = 0.5  # share of the steps
RATE_TOLERANCE = 0.02
_RATES_CHECKED = 1000


def find_clipping(norms: Series, clip_norm: float | None) -> Finding | None:
    """Clipping as the rule, not the exception, once the first tenth of the run is over."""
    limit = USUAL_CLIP_NORM if clip_norm is None else clip_norm
    norms = norms.take(np.isfinite(norms.value) & (norms.step >= 0.1 * norms.step[-1]))
    if not limit or len(norms) < 10:
        return None
    clipped = norms.value > limit
    # The stretch that holds the most clipped steps beyond the allowed share.
    surplus = np.concatenate([[0], np.cumsum(clipped - HEAVY_CLIPPING)])
    stop = int((surplus - np.minimum.accumulate(surplus)).argmax())
    start = int(surplus[: stop + 1].argmin())
    if surplus[stop] - surplus[start] < max(4, 0.1 * len(norms)):
        return None
    first, last = round(norms.step[start]), round(norms.step[stop - 1])
    assumed = " (the usual threshold; give yours with --clip-norm)" * (clip_norm is None)
    return Finding(
        kind="clipping",
        step=first,
        end_step=last,
        evidence=f"From {first:,} to {last:,}, {clipped[start:stop].mean():.0%} of the gradient "
        f"norms exceed {limit:g}{assumed}. "
        f"Their median is {np.median(norms.value[start:stop]):.3g}.",
        advice="If the norm is growing, lower the rate or lengthen the warm-up. If it is steady, "
        "check that the loss is a mean over tokens and micro-batches, or raise the threshold so "
        "that it catches only outliers.",
    )


def find_stray_rate(rates: Series, recipe: Recipe) -> Finding | None:
    """Trainers count from 0 or 1 and log the rate before or after a step. All of those pass."""
    rates = rates.take(np.isfinite(rates.value) & (rates.step <= recipe.steps))
    if not len(rates):
        return None
    rates = rates.take(_worth_checking(rates.value))
    nearby = np.clip(rates.step[:, None] + [-2, -1, 0, 1], -1, recipe.steps - 1).astype(np.int64)
    planned = recipe.lr * np.array(
        [[recipe.lr_factor_at(s) if s >= 0 else 0.0 for s in row] for row in nearby.tolist()]
    )
    low, high = planned.min(axis=1), planned.max(axis=1)
    slack = RATE_TOLERANCE * high + 0.002 * recipe.lr + _rounding(rates.value, recipe.lr)
    stray = np.flatnonzero((rates.value < low - slack) | (rates.value > high + slack))
    if not len(stray):
        return None
    errors = np.abs(rates.value - planned[:, 2])
    worst, first = stray[errors[stray].argmax()], round(rates.step[stray[0]])
    ratios = rates.value[low > recipe.lr / 10] / high[low > recipe.lr / 10]
    steady = len(ratios) > 3 and np.ptp(np.quantile(ratios, [0.1, 0.9])) < 0.03 * np.median(ratios)
    scaled = steady and abs(np.median(ratios) - 1) > RATE_TOLERANCE
    return Finding(
        kind="rate",
        step=first,
        end_step=round(rates.step[stray[-1]]),
        evidence=f"The rate leaves the plan at {first:,}. At {rates.step[worst]:,.0f} it is "
        f"{rates.value[worst]:.3g}, and the plan has {planned[worst, 2]:.3g}.",
        advice=f"It is {np.median(ratios):.3g} times the plan's throughout: check the peak, "
        "and whether the log shows a parameter group that muP scales."
        if scaled
        else "Check the warm-up, the total steps and the floor in the trainer's config, and that "
        "a restart restored the scheduler.",
    )


def _worth_checking(rates: Floats) -> np.ndarray:
    """Points spread over the run, closer in the warm-up, and those at the sharpest changes."""
    even = np.linspace(1, len(rates), _RATES_CHECKED)
    early = np.geomspace(1, len(rates), _RATES_CHECKED)
    sharp = np.argsort(np.abs(np.diff(rates)))[-100:] + 2
    return np.unique(np.concatenate([even, early, sharp]).round().astype(np.int64)) - 1


def _rounding(rates: Floats, peak: float) -> float:
    """Half a unit of the last decimal, where a log prints few. llm.c prints six."""
    for decimals in range(4, 10):
        if np.allclose(rates, rates.round(decimals), rtol=1e-9, atol=0):
            return min(0.5 / 10.0**decimals, peak / 20)
    return 0.0
