"""Whether a cell's best run has a neighbour on both sides."""

from collections.abc import Mapping

import numpy as np

from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import AXES, SAME_SETTING

_FARTHEST = 2.0  # in ln units, for a loss that shows no sign of levelling off


class Neighbour(Record):
    """A run that is still needed: the best one, with one setting moved."""

    setting: str  # "lr", "batch_tokens" or "weight_decay"
    direction: int  # +1: the best run is the highest tried, and this one is higher
    lr: float | None
    batch_tokens: float | None
    weight_decay: float | None
    gain: float | None = None  # in ln loss, of the best run over the best on its other side


def missing_neighbours(
    cell: RunTable, steps: Mapping[str, float], *, aligned: bool = False
) -> list[Neighbour]:
    """The runs that would bracket the best run of one size and length.

    `steps` names the settings to check, each with the factor to its neighbours. A diverged run
    brackets like any other. With `aligned`, a neighbour counts only if the other checked
    settings equal the best run's. Repeated seeds are averaged.

    >>> cell = RunTable.of(params=1e6, tokens=2e7, lr=[0.001, 0.002], loss=[4.1, 4.0])
    >>> [(run.setting, run.lr) for run in missing_neighbours(cell, {"lr": 2})]
    [('lr', 0.004)]
    """
    if not np.isfinite(cell.loss).any():
        return []
    values = np.column_stack([getattr(cell, name) for name in AXES])
    logs = np.log(np.maximum(np.nan_to_num(values), 1e-30))
    recipe = np.unique(logs, axis=0, return_inverse=True)[1].ravel()
    loss = np.where(np.isfinite(cell.loss), cell.loss, 1e30)
    best = np.argmin((np.bincount(recipe, loss) / np.bincount(recipe))[recipe])
    side = np.sign(logs - logs[best]) * (np.abs(logs - logs[best]) > SAME_SETTING)
    checked = [AXES.index(name) for name in steps]
    counted = np.abs(side[:, checked]).sum(axis=1) == 1 if aligned else slice(None)
    side, above = side[counted], np.log(loss[counted] / loss[best])
    known = {n: None if np.isnan(v) else float(v) for n, v in zip(AXES, values[best], strict=True)}
    needed = []
    for axis, (name, factor) in zip(checked, steps.items(), strict=True):
        for direction in (-1, 1):
            if direction in side[:, axis] or (value := known[name]) is None:
                continue
            if value > 0:  # nothing lies below a decay of zero
                moved = {**known, name: value * factor**direction}
                inner = above[side[:, axis] == -direction]
                gain = float(inner.min()) if len(inner) else None
                needed.append(Neighbour(setting=name, direction=direction, gain=gain, **moved))
    return needed


def fall_past_edge(outward: Floats, loss: Floats, noise: float) -> float | None:
    """How far past the last of a setting's ln values a parabola through the last three falls.

    None with fewer than three values, and 0 if the last step gains no more than noise.

    >>> round(fall_past_edge(np.array([0.0, 1, 2]), np.exp([0.09, 0.04, 0.01]), 0.001), 3)
    1.0
    """
    finished = np.isfinite(outward) & np.isfinite(loss)
    outward, loss = outward[finished], np.log(loss[finished])
    levels = np.unique(outward)
    levels = levels[np.diff(levels, append=np.inf) > SAME_SETTING][-3:]
    if len(levels) < 3:
        return None
    best = [loss[np.abs(outward - level) <= SAME_SETTING].min() for level in levels]
    if best[1] - best[2] < 2 * noise:
        return 0.0
    curvature, slope, _ = np.polyfit(levels - levels[-1], best, 2)
    return float(np.clip(-slope / (2 * curvature), 0, _FARTHEST)) if curvature > 0 else _FARTHEST
