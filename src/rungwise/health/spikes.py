"""Sudden rises of the loss: spikes, which go away, and shifts of level, which stay."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter

from rungwise.core.runs import Floats
from rungwise.readers.logs.ending import LARGE_RISE, LASTING_SHARE, block_medians
from rungwise.readers.logs.series import Series

SMALLEST_RISE = 0.04  # of the loss; less is not worth a rollback, however smooth the curve
SMALLEST_NATS = 0.05
FEWEST_POINTS = 8
_FEWEST_DEVIATIONS, _MOST_DEVIATIONS = 6.0, 15.0
_FALSE_ALARMS = 0.003  # per run and scale, if the noise has an exponential tail
_GAUSSIAN_TAIL = 1.82  # the 99th percentile over the 90th
_SCALE_FACTOR = 5


@dataclass(frozen=True)
class Rise:
    """Points `start` up to `end` of a curve. After a shift, `height` stays added to the loss."""

    start: int
    end: int
    level: float
    height: float
    is_shift: bool = False


def find_rises(curve: Series) -> list[Rise]:
    """Point by point first, then in ever wider blocks, where noise hides less."""
    rises: list[Rise] = []
    taken = np.zeros(len(curve), dtype=bool)
    width = 1
    while len(curve) // width >= (FEWEST_POINTS if width == 1 else 40):
        blocks = block_medians(curve, width) if width > 1 else curve
        for coarse in _scan(blocks):
            rise = _refined(coarse, curve, width)
            if not taken[max(rise.start - width + 1, 0) : rise.end].any():
                rises.append(rise)
                taken[rise.start : rise.end] = True
        width *= _SCALE_FACTOR
    return sorted(rises, key=lambda rise: rise.start)


def without_rises(curve: Series, rises: list[Rise]) -> Series:
    """The curve as it would have gone on."""
    offsets, calm = np.zeros(len(curve)), np.ones(len(curve), dtype=bool)
    for rise in rises:
        offsets[rise.start] += rise.height * rise.is_shift
        calm[rise.start : rise.end] = False
    return Series(curve.step, curve.value - np.cumsum(offsets)).take(calm)


def _refined(rise: Rise, curve: Series, width: int) -> Rise:
    """From blocks back to points: the start is where the loss changes sides."""
    if width == 1:
        return rise
    start, end = (len(curve) % width + block * width for block in (rise.start, rise.end))
    low = max(start - 2 * width, 0)
    excess = curve.value[low : start + width] - rise.level
    evidence = np.cumsum((excess - np.median(excess[-width:]) / 2)[::-1])
    start = low + len(excess) - 1 - int(evidence.argmax())
    return replace(rise, start=start, end=max(end, start + 1))


def _trailing_median(values: Floats, width: int) -> Floats:
    """Per point, the median of the `width` points before it."""
    padded = np.concatenate([np.full(width, values[0]), values])
    return np.asarray(median_filter(padded, width)[width // 2 :][: len(values)])


def _local_median(values: Floats) -> Floats:
    """A typical value that follows slow changes, such as the noise under a batch ramp."""
    points = np.arange(len(values), dtype=np.float64)
    blocks = block_medians(Series(points, values), min(len(values), 100))
    return np.asarray(np.interp(points, blocks.step, blocks.value))


def _noise_and_limit(loss: Floats, width: int) -> tuple[Floats, float]:
    """The local standard deviation, and how many of them this run's own noise never reaches."""
    jitter = _local_median(np.abs(np.pad(np.diff(loss, 2), 1, mode="edge"))) / 1.652
    residual = loss - median_filter(loss, width, mode="nearest")
    # Smoothed curves and unshuffled data wander more than they jitter.
    noise = np.clip(_local_median(np.abs(residual)) / 0.6745, jitter, 4 * jitter) + 1e-9
    scores = residual / noise
    # Spikes must not pass for a heavy tail: leave out the plain ones, and all around them.
    plain = (scores > _MOST_DEVIATIONS) | (np.minimum(scores, np.roll(scores, 1)) > 4)
    scores = scores[~maximum_filter1d(plain, width)]
    if len(scores) < 300:
        return noise, _FEWEST_DEVIATIONS
    common, rare = np.quantile(scores, [0.9, 0.99])
    heaviness = np.clip(rare / max(common, 1e-9) / _GAUSSIAN_TAIL, 1, 1.5)
    limit = rare + heaviness * (rare - common) * np.log10(0.01 * len(loss) / _FALSE_ALARMS)
    return noise, float(np.clip(limit, _FEWEST_DEVIATIONS, _MOST_DEVIATIONS))


def _scan(curve: Series) -> list[Rise]:
    loss = curve.value
    width = int(np.clip(len(loss) // 8, 3, 51)) | 1
    noise, limit = _noise_and_limit(loss, width)
    # While the loss falls fast, a long window lags far above it.
    recent = _trailing_median(loss, 3) + 3 * noise
    level = np.minimum(_trailing_median(loss, width), recent)
    # Where spikes crowd together, they pass for noise.
    reach = np.minimum(limit * noise, np.maximum(2 * limit * np.median(noise), LARGE_RISE * level))
    bar = np.maximum(reach, np.maximum(SMALLEST_RISE * level, SMALLEST_NATS))
    over = loss - level > bar
    rises: list[Rise] = []
    done = 2  # the first points have nothing to be compared with
    while done < len(loss) and over[first := done + int(over[done:].argmax())]:
        base = float(level[first])
        margin = max(2 * noise[first], bar[first] / 4)
        while first > done and loss[first - 1] > base + max(margin, 3 * noise[first]):
            first -= 1
        if height := _shift_height(curve, first, base, bar[first]):
            rises.append(Rise(first, first + 1, base, height, is_shift=True))
            base, done = base + height, first + 1
        else:
            done = _return_to(loss, first + 1, base + margin)
            rises.append(Rise(first, done, base, float(loss[first:done].max() - base)))
        after = slice(done, done + width)  # these windows still hold the rise
        level[after] = base if height else np.minimum(level[after], base)
        bar[after] = np.minimum(bar[after], 1.5 * bar[first])
        over[after] = loss[after] - level[after] > bar[after]
    return rises


def _return_to(loss: Floats, start: int, ceiling: float) -> int:
    reach = 64
    while not (below := loss[start : start + reach] <= ceiling).any():
        if start + reach >= len(loss):
            return len(loss)
        reach *= 8
    return start + int(below.argmax())


def _shift_height(curve: Series, first: int, level: float, bar: float) -> float:
    """How far the level moved for good, as it does with a new data mixture; 0 for a spike."""
    step, loss = curve.step, curve.value
    jump = float(np.median(loss[first : first + 5])) - level
    if len(loss) - first < 5 or jump < bar / 2:
        return 0.0
    lasting = step[first] + LASTING_SHARE * (step[-1] - step[0])
    stop = min(max(int(np.searchsorted(step, lasting)), first + FEWEST_POINTS), len(loss))
    middle = (first + stop) // 2
    # The run goes on improving at about the pace that it had.
    earlier = loss[max(first - 2 * (stop - first), first // 2) : first]
    older, newer = np.array_split(earlier, 2) if len(earlier) > 1 else (earlier, earlier)
    pace = max(float(np.median(older) - np.median(newer)), 0) / max(len(earlier) / 2, 1)
    credit = min(0.5 * pace * (stop - first), jump / 2)
    early, late = np.median(loss[first:middle]) - level, np.median(loss[middle:stop]) - level
    held = late + credit > 0.55 * max(jump, early) and early > 0.5 * jump
    return float(max(early, jump)) if held and max(early, jump) < LARGE_RISE * level else 0.0
