"""What is believed about the optima before any run is seen. A few cells outweigh it."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats
from rungwise.fit.cells import BATCH, LR, Cells, features
from rungwise.fit.valley import CURVATURE, OPTIMUM, RIDGE, SKEW, VALLEY_SIZE
from rungwise.laws.optimizer import (
    STEP_LAW_HIGHEST_BEST_LR,
    power_lines_timescale,
    step_law_batch,
    step_law_lr,
)

PriorName = Literal["published", "none", "mup"]
PRIORS: tuple[str, ...] = get_args(PriorName)

SQUARE_ROOT_RULE = 0.5  # Adam's rate against the batch (Malladi et al. 2022)

# Per axis, (mean, deviation) of the exponents in N and in D. The rate's are at a fixed batch.
_EXPONENTS = {
    # Arguments from scaling, with no fitted number. The rate goes as 1 / width, which is N^-1/3
    # to N^-1/2. Steps and batch share more tokens evenly. The timescale lies between a fixed
    # share of the run and a fixed number of steps per parameter.
    "none": (
        ((-0.4, 0.3), (0.0, 0.25)),
        ((0.0, 0.25), (0.5, 0.25)),
        ((-0.25, 0.4), (0.25, 0.4)),
    ),
    # The middle and the spread of Step Law, Bjorck et al., DeepSeek, Porian et al., Power Lines.
    "published": (
        ((-0.45, 0.25), (-0.15, 0.2)),
        ((0.0, 0.2), (0.47, 0.15)),
        ((-0.527, 0.25), (0.527, 0.25)),
    ),
    "mup": (
        ((0.0, 0.12), (-0.15, 0.2)),
        ((0.0, 0.2), (0.47, 0.2)),
        ((-0.25, 0.35), (0.4, 0.3)),
    ),
}


@dataclass(frozen=True)
class Belief:
    """A normal distribution of a valley's parameters."""

    mean: Floats
    covariance: Floats


def require_prior(name: str) -> None:
    if name not in PRIORS:
        raise InputError(f"The prior {name!r} is not known. Choose from {', '.join(PRIORS)}.")


def usual_settings(scale: Floats, prior: str) -> Floats:
    """Where to start looking, on the three axes, at (ln N, ln D)."""
    params, tokens = np.exp(scale)
    if prior == "published":  # Step Law's rate and batch, and Power Lines' timescale
        rate = min(step_law_lr(params, tokens), STEP_LAW_HIGHEST_BEST_LR)
        return np.log([rate, step_law_batch(tokens), 1 / power_lines_timescale(tokens / params)])
    rate = 0.01 if prior == "mup" else min(params ** (-1 / 3), 0.01)
    return np.log([rate, 2 * np.sqrt(tokens), 3.0])


def least_squares(at: Floats, values: Floats) -> Floats:
    """A level and slopes through the known values, with no slope where there is no spread."""
    if not (known := np.isfinite(values)).any():
        return np.zeros(at.shape[1])
    at, values = at[known, 1:], values[known]
    centred = at - at.mean(axis=0)
    normal = centred.T @ centred + 1e-7 * len(at) * np.eye(at.shape[1])
    slopes = np.linalg.solve(normal, centred.T @ (values - values.mean()))
    return np.append(values.mean() - at.mean(axis=0) @ slopes, slopes)


def valley_belief(cells: Cells, reference: Floats, prior: str) -> Belief:
    """An axis that is not swept is pinned to the rule that the table follows."""
    mean, deviation = np.zeros(VALLEY_SIZE), np.zeros(VALLEY_SIZE)
    optimum, doubt = mean[OPTIMUM].reshape(3, 3), deviation[OPTIMUM].reshape(3, 3)
    optimum[:, 1:], doubt[:, 1:] = np.moveaxis(np.array(_EXPONENTS[prior]), -1, 0)
    at = features(cells.scales, reference)[cells.cell]
    for axis in np.flatnonzero(np.logical_not(cells.swept)):
        optimum[axis], doubt[axis] = least_squares(at, cells.settings[:, axis]), 1e-4
    follows_batch = np.eye(VALLEY_SIZE)
    if cells.swept[LR]:
        follows_batch[[1, 2], [3 * BATCH + 1, 3 * BATCH + 2]] = SQUARE_ROOT_RULE
    mean[CURVATURE] = [np.log(0.02), 0, 0, np.log(0.02), 0, 0, np.log(0.01), 0, 0]
    deviation[CURVATURE] = [1.2, 0.3, 0.3] * 3
    mean[SKEW], deviation[SKEW] = (0.5, 0.0, 0.3), (0.5, 0.4, 0.4)  # too high a rate costs more
    mean[RIDGE], deviation[RIDGE] = (SQUARE_ROOT_RULE, -0.2), (0.25, 0.25)
    mean = follows_batch @ mean
    optimum = mean[OPTIMUM].reshape(3, 3)
    for axis in np.flatnonzero(cells.swept):
        # People centre a grid on their best guess, which says more than another laboratory's law.
        tried = np.nanmedian(cells.settings[:, axis] - at[:, 1:] @ optimum[axis, 1:])
        usual = usual_settings(reference, prior)[axis]
        near = np.clip(usual, tried - 2, tried + 2) if prior == "published" else tried
        optimum[axis, 0] = (tried + near) / 2 if tried > -10 or axis == LR else usual
        doubt[axis, 0] = 1.2
    return Belief(mean, (follows_batch * deviation**2) @ follows_batch.T)
