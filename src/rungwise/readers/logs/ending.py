"""How a logged run ended: whether it diverged, and at what loss. `fit` and `doctor` share this."""

from dataclasses import dataclass

import numpy as np

from rungwise.core.runs import Floats
from rungwise.readers.logs.series import RunLog, Series

LARGE_RISE = 0.25  # of the loss: more than a change of data mixture explains
STEADY_RISE = 0.06  # enough, if the loss is still climbing when the log ends
LASTING_SHARE = 0.05  # of the run


@dataclass(frozen=True)
class Divergence:
    step: float  # where the trouble began
    evidence: str


def block_medians(series: Series, width: int) -> Series:
    """One point per `width` points, the last block ending where the series does."""
    whole = series.take(slice(len(series) % width, None))
    return Series(
        whole.step[width // 2 :: width], np.median(whole.value.reshape(-1, width), axis=1)
    )


def point_noise(values: Floats) -> float:
    """The standard deviation from point to point, whatever the trend and a few outliers do."""
    return float(np.median(np.abs(np.diff(values, 2))) / 1.652) if len(values) > 4 else 0.0


def find_divergence(log: RunLog) -> Divergence | None:
    death = _death(log)
    alive = log.curve.alive()
    rise = _rise(alive.take(alive.step < death.step) if death else alive, fatal=bool(death))
    if rise and death:
        return Divergence(rise.step, f"{rise.evidence} {death.evidence}")
    if log.ended == "diverged" and not (rise or death):
        return Divergence(log.last_step, "The trainer gave the run up.")
    return rise or death


def _death(log: RunLog) -> Divergence | None:
    curve, alive = log.curve, log.curve.alive()
    dead = curve.take(curve.step > alive.step[-1]) if len(alive) else curve
    rounded_away = len(alive) and alive.value[-1] < 0.01 and (dead.value == 0).all()
    if len(dead) and not rounded_away:
        how = "0.0, which is how NaN is often logged," if dead.value[-1] == 0 else "not finite"
        return Divergence(dead.step[0], f"The loss is {how} from {dead.step[0]:,.0f} on.")
    if norms := log.series.get("grad_norm"):
        finite = np.flatnonzero(np.isfinite(norms.value))
        if len(finite) and len(broken := norms.step[finite[-1] + 1 :]) >= 3:
            return Divergence(broken[0], f"No gradient is finite from {broken[0]:,.0f} on.")
    return None


def _rise(curve: Series, *, fatal: bool) -> Divergence | None:
    """A loss that ends far above its best and is not on its way back, or that climbs steadily."""
    if len(curve) < 3:
        return None
    blocks = block_medians(curve, max(len(curve) // 100, min(len(curve) // 10, 5), 1))
    lowest = int(blocks.value.argmin())
    best, since = blocks.value[lowest], curve.take(curve.step >= blocks.step[lowest])
    noise = point_noise(curve.value[curve.step <= blocks.step[lowest]][-500:])
    end = float(np.median(since.value[-(3 if fatal or len(curve) < 100 else 9) :]))
    large = end - best > max(LARGE_RISE * best, 0.2, 4 * noise)
    if not large and not _climbs(blocks.value, noise):
        return None
    onset = _onset(since, best, min(2 * noise + 0.01 * best, (end - best) / 4))
    trouble = since.take(slice(onset, None))
    brief = np.ptp(trouble.step) < LASTING_SHARE * np.ptp(curve.step)
    if brief and not fatal and end - best < 0.6 * (trouble.value.max() - best):
        return None  # a spike on its way down
    return Divergence(trouble.step[0], f"The loss rose from {best:.4g} to {end:.4g}.")


def _climbs(blocks: Floats, noise: float) -> bool:
    """Whether the loss has risen in each of its last stretches, which a single jump has not."""
    earlier, levels = np.split(blocks, [int(blocks.argmin())])
    if len(levels) < 6:
        return False
    marks = [float(np.median(part)) for part in np.array_split(levels, min(len(levels) // 2, 5))]
    rise = levels[-1] - levels[0]
    climbing = (np.diff(marks)[-2:] > max(rise / 10, 2 * point_noise(levels))).all()
    as_high = earlier - np.minimum.accumulate(earlier) > rise / 3
    cyclic = (as_high[1:] & ~as_high[:-1]).sum() >= 2  # it has come back from such a climb before
    return bool(climbing and not cyclic and rise > max(STEADY_RISE * levels[0], 0.1, noise))


def _onset(curve: Series, level: float, margin: float) -> int:
    """The point from which the loss stays above `level` + `margin`, single points aside."""
    above = np.where(curve.value > level + margin, 1, -1)
    return len(above) - 1 - int(np.cumsum(above[::-1]).argmax())


def final_validation_loss(log: RunLog) -> float | None:
    """The last validation loss, if it was taken at the end."""
    losses = log.series.get("val_loss")
    return float(losses.value[-1]) if losses and losses.step[-1] >= 0.99 * log.last_step else None


def final_training_loss(log: RunLog) -> float | None:
    """The mean over the last 1% of the run, without spikes, since one batch's loss is noisy."""
    if "loss" not in log.series or not len(losses := log.series["loss"].alive()):
        return None
    last = losses.value[losses.step >= 0.99 * losses.step[-1]]
    middle = np.median(last)
    return float(last[last <= middle + 6 * np.median(np.abs(last - middle))].mean())
