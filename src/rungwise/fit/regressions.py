"""Estimators that assume no shape: regressions through the better runs of each cell."""

import numpy as np

from rungwise.core.runs import Floats
from rungwise.fit.cells import BATCH, Cells, features
from rungwise.fit.priors import Belief, least_squares
from rungwise.fit.valley import OPTIMUM

NEAR_BEST = np.log(1.0025)  # both papers keep the runs within 0.25% of their cell's best
FULL_GRID = 5  # values per setting, at which the better runs of a cell stand for its optimum
PICK_ERROR = 0.25  # how far, in ln units, the better runs of a grid lie from its optimum

# The directions in (1, ln N, ln D) that a law may use.
_SIZE_AND_LENGTH = np.eye(3)
_LENGTH = np.array([[1.0, 0, 0], [0, 0, 1]])
_COMPUTE = np.array([[1.0, 0, 0], [0, 1, 1]])

PUBLISHED_METHODS = ("step-law", "deepseek", "best-run")


def published_method(cells: Cells, reference: Floats, belief: Belief, method: str) -> Floats:
    """Plain least squares, as in the papers. Returns each axis's ln level and two exponents.

    DeepSeek LLM (arXiv:2401.02954) regresses on compute. Step Law (arXiv:2503.04715) regresses
    the rate on N and D, and the batch on D alone.
    """
    kept = cells.above_best <= (0 if method == "best-run" else NEAR_BEST)
    at = features(cells.scales, reference)[cells.cell[kept]]
    laws = belief.mean[OPTIMUM].reshape(3, 3).copy()
    for axis in np.flatnonzero(cells.swept):
        basis = _COMPUTE if method == "deepseek" else _SIZE_AND_LENGTH
        basis = _LENGTH if method == "step-law" and axis == BATCH else basis
        picked = np.maximum(cells.settings[kept, axis], at @ laws[axis] - 4)
        laws[axis] = least_squares(at @ basis.T, picked) @ basis
    return laws


def grid_fullness(cells: Cells) -> Floats:
    """Per cell, from 0 to 1. The best of a few scattered runs may be far from the optimum."""
    full = FULL_GRID ** min(sum(cells.swept), 2)
    return np.asarray(np.minimum(np.bincount(cells.cell) / full, 1.0))


def shrunk_regression(cells: Cells, reference: Floats, belief: Belief, tolerance: float) -> Floats:
    """One vote per full cell, shared among runs by their nearness to its best, and the prior."""
    done = cells.finished
    weight, cell = np.exp(-cells.above_best[done] / tolerance), cells.cell[done]
    weight *= (grid_fullness(cells) / np.bincount(cell, weight))[cell] / PICK_ERROR**2
    at = features(cells.scales, reference)[cell]
    mean = belief.mean[OPTIMUM]
    offsets = np.maximum(cells.settings[done] - at @ mean.reshape(3, 3).T, -4)
    offsets = np.where(cells.swept, offsets, 0)
    precision = np.kron(np.diag(cells.swept), (at.T * weight) @ at)
    precision += np.linalg.inv(belief.covariance[OPTIMUM, OPTIMUM])
    evidence = ((at.T * weight) @ offsets).T.ravel()
    return np.asarray(mean + np.linalg.solve(precision, evidence)).reshape(3, 3)
