"""Backtests on the largest runs, and the intervals that they calibrate."""

from collections.abc import Callable, Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from rungwise.core.estimates import LEVEL, Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.design import FEWEST_CELLS, FEWEST_CELLS_FOR_A_SURFACE, Design
from rungwise.fit.loss.surface import Surface, relevance

Mask = NDArray[np.bool_]

NORMAL_QUANTILE = NormalDist().inv_cdf((1 + LEVEL) / 2)
HELD_OUT_COMPUTE_RATIOS = (4.0, 16.0)
HELD_OUT_SHOWN = 12
_USUAL_DRIFT_WEIGHT = 2.0  # in backtests


class HeldOut(Record):
    """A run, and its loss as predicted by a fit that never saw it."""

    params: float
    tokens: float
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def draw_variance(values: Floats) -> Floats:
    """The variance that gives the draws' central range. The first row is the fit itself."""
    low, high = np.quantile(values[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    return np.asarray(((high - low) / (2 * NORMAL_QUANTILE)) ** 2)


def log_normal(log_value: float, variance: float) -> Estimate:
    margin = min(NORMAL_QUANTILE * np.sqrt(variance), 100.0)
    low, value, high = np.exp(log_value + np.array([-margin, 0, margin])).tolist()
    return Estimate(value=value, low=low, high=high)


def backtest(
    cells: RunTable, fit: Callable[[RunTable], Surface | None], usual_drift: float
) -> tuple[tuple[HeldOut, ...], float]:
    """Refit without the largest runs. Returns those runs' predictions and the form's drift.

    The drift is the error of ln L per e-fold of reach that noise and the bootstrap do not explain.
    """
    shown: tuple[HeldOut, ...] = ()
    squared_drifts = []
    for held in _folds(cells):
        kept, tested = cells.take(~held), cells.take(held)
        if (surface := fit(kept)) is None:
            continue
        predicted = surface.log_loss(tested)
        errors = predicted[0] - np.log(tested.loss)
        excess = errors**2 - draw_variance(predicted) - surface.noise**2
        reach = np.maximum(Design(kept).reach(tested), 1.0)
        weights = relevance(tested)
        squared_drifts.append(max(weights @ excess, 0) / (weights @ reach**2))
        shown = shown or _largest(tested, np.exp(predicted[0]))
    pooled = _USUAL_DRIFT_WEIGHT * usual_drift**2 + sum(squared_drifts)
    drift = np.sqrt(pooled / (_USUAL_DRIFT_WEIGHT + len(squared_drifts)))
    # A form can follow every run so far and still bend beyond them.
    return shown, float(max(drift, usual_drift))


def _folds(cells: RunTable) -> Iterator[Mask]:
    """Sets of largest runs whose removal leaves a law that can still be fitted."""
    design, compute = Design(cells), cells.params * cells.tokens
    candidates = [
        [compute > compute.max() / ratio * 1.02, compute > compute.max() / 1.02]
        for ratio in HELD_OUT_COMPUTE_RATIOS
    ]
    candidates.insert(1, [cells.params > design.largest[0] / 1.2])
    seen = set()
    for choices in candidates:
        whole_trunks = np.isin(cells.trunk, cells.trunk[choices[0]])
        usable = (held for held in (whole_trunks, *choices) if _can_fit(cells.take(~held), design))
        if (held := next(usable, None)) is not None and held.tobytes() not in seen:
            seen.add(held.tobytes())
            yield held


def _can_fit(kept: RunTable, whole: Design) -> bool:
    if whole.is_line:
        return len(kept) >= FEWEST_CELLS
    return len(kept) >= FEWEST_CELLS_FOR_A_SURFACE and not Design(kept).is_line


def _largest(tested: RunTable, predicted: Floats) -> tuple[HeldOut, ...]:
    rows = np.argsort(tested.params * tested.tokens, kind="stable")[-HELD_OUT_SHOWN:]
    return tuple(
        HeldOut(
            params=tested.params[row],
            tokens=tested.tokens[row],
            predicted=predicted[row],
            measured=tested.loss[row],
        )
        for row in rows
    )
