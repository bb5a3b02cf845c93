"""The rate above which runs diverge or end far worse, as a power law in N, D and the batch."""

import numpy as np

from rungwise.core.runs import Floats
from rungwise.fit.cells import BATCH, LR, Mask
from rungwise.fit.priors import Belief
from rungwise.fit.surface import Surface
from rungwise.fit.valley import OPTIMUM

WIDTH = 0.15  # of the logistic edge, in ln rate: near the cliff, the seed decides
FALL = 0.05  # a run this far above the valley's wall, and twice as high, went over the cliff
HOPELESS = 0.15
STRAY_FAILURES = 0.01  # the share of runs that fail at any rate
LOGISTIC_DEVIATION = 1.7  # the normal curve nearest to a logistic one

# Where no run has fallen, the cliff is still expected this far above the best ln rate. Under
# muP the best rate holds as models widen, while the cliff closes in on it.
_GAPS = {"mup": (1.2, 0.5)}
_USUAL_GAP = (1.6, 0.6)


def fallen(surface: Surface) -> Mask:
    cells = surface.cells
    at, shifts = surface.at[cells.cell], surface.shifts[cells.cell]
    too_fast = surface.valley.distances(at, cells.settings, shifts)[:, LR] > 0
    residuals = surface.residuals(cells.cell, cells.settings, cells.log_loss)
    far_above = residuals > np.maximum(FALL, surface.excess(cells.cell, cells.settings))
    return np.asarray(~cells.finished | (far_above & too_fast))


def cliff_features(at: Floats, batch_offset: Floats) -> Floats:
    """1, ln N, ln D, and ln batch above its law."""
    return np.column_stack([np.broadcast_to(at, (len(batch_offset), 3)), batch_offset])


def fit_cliff(surface: Surface, prior: str, made: Mask | bool = True) -> Belief:
    """Logistic regression, under the prior that the cliff runs parallel to the best rate."""
    cells, (gap, doubt) = surface.cells, _GAPS.get(prior, _USUAL_GAP)
    expected = np.append(surface.unknowns[OPTIMUM][:3] + np.array([gap, 0, 0]), 0.25)
    prior_precision = np.diag(np.array([doubt, 0.15, 0.15, 0.25]) ** -2.0)
    if not cells.swept[LR]:
        return Belief(expected, np.linalg.inv(prior_precision))
    at = surface.at[cells.cell]
    offsets = np.nan_to_num(cells.settings - surface.valley.optimum(at))
    distances = surface.valley.distances(at, cells.settings, surface.shifts[cells.cell])
    # A run that is bad at a low rate, or with a hopeless batch, says nothing about the cliff.
    hopeless = surface.valley.walls(at, distances)[:, BATCH] > HOPELESS
    told = made & (distances[:, LR] > -1) & ~hopeless
    design = cliff_features(at, offsets[:, BATCH])[told] / WIDTH
    rate, fell = cells.settings[told, LR] / WIDTH, fallen(surface)[told]
    mean = expected
    for stray in (1e-12, STRAY_FAILURES):  # the first pass finds the edge for the second
        for _ in range(40):
            risk = (1 + np.tanh((rate - design @ mean) / 2)) / 2
            over = fell * risk / (risk + stray * (1 - risk))
            precision = (design.T * risk * (1 - risk)) @ design + prior_precision
            pull = design.T @ (risk - over) - prior_precision @ (mean - expected)
            step = np.linalg.solve(precision, pull)
            mean = mean + step / max(1, np.abs(step).max() / WIDTH)
            if np.abs(step).max() < 1e-3:
                break
    return Belief(mean, np.linalg.inv(precision))


def cliff_risk(cliff: Belief, at: Floats, batch_offset: Floats, log_lr: Floats) -> Floats:
    """The chance that a run goes over, given the doubt about where the cliff is."""
    design = cliff_features(at, batch_offset)
    doubt = ((design @ cliff.covariance) * design).sum(axis=1)
    z = (log_lr - design @ cliff.mean) / np.sqrt(doubt + (LOGISTIC_DEVIATION * WIDTH) ** 2)
    return np.asarray((1 + np.tanh(0.7979 * (z + 0.044715 * z**3))) / 2)  # the normal's integral
