"""Slow trouble, in a curve that has had its spikes and shifts taken out."""

import numpy as np

from rungwise.core.runs import Floats
from rungwise.health.findings import Finding
from rungwise.readers.logs.ending import point_noise
from rungwise.readers.logs.series import Series

FEWEST_POINTS = 20
PLATEAU_SHARE = 0.2  # of the run
FLAT_PACE = 0.005  # share of the loss gained while the steps grow e-fold; healthy runs gain 3-10%
DECAYED_RATE = 0.1  # of the peak: from here on, little progress is due
FEWEST_CYCLES = 4
SMALLEST_REBOUND = 0.005  # of the loss
_PEAK_OVER_BACKGROUND = 40


def binned(curve: Series, count: int) -> Series:
    """Means over equal stretches of steps. Empty stretches are left out."""
    share = (curve.step - curve.step[0]) / max(np.ptp(curve.step), 1)
    bins = np.minimum(share * count, count - 1).astype(np.int64)
    points = np.bincount(bins)
    step, value = (np.bincount(bins, column)[points > 0] for column in (curve.step, curve.value))
    return Series(step / points[points > 0], value / points[points > 0])


def find_plateau(curve: Series, rates: Series | None) -> Finding | None:
    """The longest stretch that is flat beyond doubt, where the pace before promised progress."""
    if rates and (lively := rates.step[rates.value > DECAYED_RATE * rates.value.max()]).size:
        # The end of a decay gains little. A rate that sits at its floor for long is a fault.
        curve = curve.take((curve.step <= lively[-1]) | (lively[-1] < 0.7 * rates.step[-1]))
    if len(curve) < FEWEST_POINTS:
        return None
    bins = binned(curve, 100)
    time, loss = np.log(np.maximum(bins.step, 1)), bins.value
    first, stop = np.triu_indices(len(bins) + 1, max(int(PLATEAU_SHARE * len(bins)), 6))
    pace, doubt, scatter = _paces(time, loss, first, stop)
    level = loss[stop - 1]
    halfway = np.minimum(np.searchsorted(bins.step, bins.step[first] / 2), np.maximum(first - 1, 0))
    promised = (loss[halfway] - loss[first]) / np.maximum(time[first] - time[halfway], 1e-9)
    if bins.step[0] < 0.05 * bins.step[-1]:  # a run that never learned promised nothing itself
        promised[first == 0] = 0.05 * loss[0]
    flat = (
        (np.abs(pace) < FLAT_PACE * level + doubt)
        & (pace + 3 * doubt < np.minimum(promised / 4, 4 * FLAT_PACE * level))
        & (scatter < 1.3 * point_noise(loss) + 2e-4 * level)
        & (time[stop - 1] - time[first] > 0.25)
    )
    if not flat.any():
        return None
    longest = np.flatnonzero(flat)[(stop - first)[flat].argmax()]
    stretch = bins.take(slice(first[longest], stop[longest]))
    start, end = round(stretch.step[0]), round(stretch.step[-1])
    return Finding(
        kind="plateau",
        step=start,
        end_step=end,
        evidence=f"The loss stays near {np.median(stretch.value):.4g} from {start:,} to {end:,}.",
        advice="Check that the rate is above zero, that updates are not being skipped and that "
        "the loader yields new data. If all is well, noise is the limit: start the decay, or "
        "raise the batch.",
    )


def _paces(
    time: Floats, loss: Floats, first: np.ndarray, stop: np.ndarray
) -> tuple[Floats, Floats, Floats]:
    """Per stretch, a line's fall per unit of time, its standard error and the scatter about it."""

    def mean(values: Floats) -> Floats:
        sums = np.concatenate([[0], np.cumsum(values)])
        return np.asarray((sums[stop] - sums[first]) / (stop - first))

    x, y = time - time.mean(), loss - loss[-1]
    spread = np.maximum(mean(x * x) - mean(x) ** 2, 1e-12)
    slope = (mean(x * y) - mean(x) * mean(y)) / spread
    scatter = np.sqrt(np.maximum(mean(y * y) - mean(y) ** 2 - slope**2 * spread, 0))
    return -slope, scatter / np.sqrt((stop - first - 2) * spread), scatter


def find_rebounds(curve: Series) -> Finding | None:
    """A loss that goes back up at a fixed period: a sharp line in its spectrum."""
    if len(curve) < 2 * FEWEST_POINTS:
        return None
    curve = curve.take(curve.step >= curve.step[0] + 0.1 * np.ptp(curve.step))  # the first plunge
    bins = binned(curve, 8192)
    if len(bins) < FEWEST_POINTS:
        return None
    step = np.linspace(bins.step[0], bins.step[-1], len(bins))
    loss, time = np.interp(step, bins.step, bins.value), np.log(step - step[0] + np.ptp(step) / 9)
    trend = np.polynomial.Polynomial.fit(time, loss, 4)(time)
    if not (cycles := _cycles(loss - trend)):
        return None
    period = len(step) * (step[1] - step[0]) / cycles
    phases = int(np.clip(len(step) / cycles, 2, 24))
    phase = ((step - step[0]) / period % 1 * phases).astype(np.int64)
    profile = np.bincount(phase, loss - trend, phases) / np.maximum(
        np.bincount(phase, None, phases), 1
    )
    # A staircase is periodic too, but never goes up.
    fall = np.median(np.diff(trend)) * len(step) / cycles / phases
    twice = np.tile(profile, 2) + fall * np.arange(2 * phases)
    rebound = float((twice - np.minimum.accumulate(twice)).max())
    if rebound < max(SMALLEST_REBOUND * np.median(loss), np.ptp(profile) / 3):
        return None
    steepest = int((profile - np.roll(profile, 1)).argmax())
    start = round(step[0] + period * steepest / phases)
    return Finding(
        kind="rebounds",
        step=start,
        end_step=round(step[-1]),
        period=float(period),
        evidence=f"The loss goes back up by about {rebound:.2g} every {period:,.0f}, as it does "
        f"at {start:,}.",
        advice="Compare the period with an epoch, a shard, the shuffle buffer and any cycle of the "
        "rate. Usually the data comes in a fixed order: shuffle across shards, anew each epoch.",
    )


def _cycles(residual: Floats) -> float | None:
    """How many times the residual repeats itself, if it clearly does."""
    padding = 16
    window = np.hanning(len(residual) + 2)[1:-1] ** 0.5
    power = np.abs(np.fft.rfft(residual * window, padding * len(residual))) ** 2
    lowest = int((FEWEST_CYCLES - 0.5) * padding)
    peak = lowest + int(power[lowest:].argmax())
    for divisor in (4, 3, 2):  # a narrow bump has harmonics as strong as itself
        if peak // divisor >= lowest and power[round(peak / divisor)] > power[peak] / 2:
            peak = round(peak / divisor)
            break
    # Noise that wanders is louder at low frequencies, so both sides must lie far below the peak.
    gap, reach = 3 * padding // 2, max(peak // 2, 5 * padding)
    sides = power[max(peak - reach, padding) : peak - gap], power[peak + gap : peak + reach]
    background = max(np.median(side) for side in sides if len(side))
    return peak / padding if power[peak] > _PEAK_OVER_BACKGROUND * background else None
