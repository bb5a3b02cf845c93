"""What repeated tokens and excess parameters are worth (Muennighoff et al. 2023)."""

from collections.abc import Mapping

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.forms import ALPHA, BETA, LN_A, LN_B, log_loss
from rungwise.fit.loss.solver import Problems, solve

SINGLE_EPOCH = 1.02
_DIFFERENCE_STEP = 1e-6
USUAL_LOG_DECAYS = np.log([10.0, 10.0])

# The directions in which a fit may move a row of coefficients. alpha and beta move together.
_AXES = np.eye(8)
DECAYS_ONLY = _AXES[6:]
ALL_COEFFICIENTS = np.vstack([_AXES[:3], _AXES[ALPHA] + _AXES[BETA], DECAYS_ONLY])
_FARTHEST_MOVE = np.array([5, 10, 10, 0.25, 0.25, 0, 4.6, 4.6])


def unique_tokens(table: RunTable) -> Floats:
    """Each run's unique tokens: all of its tokens, unless the table says otherwise."""
    return np.fmin(table.tokens, table.extra.get("unique_tokens", np.nan))


def log_loss_with_repeats(theta: Floats, runs: RunTable) -> Floats:
    """ln L as [row of theta, run]. Each row ends with ln R_D and ln R_N."""
    ln_a, ln_b, alpha, beta = theta.T[[LN_A, LN_B, ALPHA, BETA], :, None]
    data_decay, size_decay = np.exp(theta.T[6:, :, None])
    unique = unique_tokens(runs)
    matched = np.exp((ln_a - ln_b + np.log(alpha / beta) + beta * np.log(unique)) / alpha)
    params = _effective(runs.params, np.minimum(runs.params, matched), size_decay)
    tokens = _effective(runs.tokens, unique, data_decay)
    return log_loss(theta, np.log(params), np.log(tokens))[0]


def _effective(total: Floats, fresh: Floats, decay: Floats) -> Floats:
    return fresh * (1 + decay * -np.expm1(-(total / fresh - 1) / decay))


def fit_repetition(table: RunTable, single_epoch: Mapping[str, float]) -> dict[str, float]:
    """R_D and R_N for a known single-epoch law, given as E, A, B, alpha and beta."""
    runs = table.take(np.isfinite(table.loss))
    if not (runs.tokens > SINGLE_EPOCH * unique_tokens(runs)).any():
        raise InputError("No run repeats its data. Add a unique_tokens column, and such runs.")
    scales = np.log([single_epoch[name] for name in ("E", "A", "B")])
    start = np.array([*scales, single_epoch["alpha"], single_epoch["beta"], 1, *USUAL_LOG_DECAYS])
    fitted = refine(start, DECAYS_ONLY, runs, np.ones((1, len(runs))), huber_delta=1e-3)
    r_d, r_n = np.exp(fitted[0, 6:]).tolist()
    return {"R_D": r_d, "R_N": r_n}


def refine(
    start: Floats, directions: Floats, runs: RunTable, weights: Floats, *, huber_delta: float
) -> Floats:
    """One fit per row of `weights`, each moving from `start` along `directions` only."""

    def model(moves: Floats) -> tuple[Floats, Floats]:
        theta = start + moves @ directions
        at = log_loss_with_repeats(theta, runs)
        moved = [log_loss_with_repeats(theta + _DIFFERENCE_STEP * d, runs) for d in directions]
        return at, (np.stack(moved, axis=1) - at[:, None]) / _DIFFERENCE_STEP

    farthest = (directions * _FARTHEST_MOVE).max(axis=1)
    nearest = np.where(directions[:, ALPHA] > 0, -start[ALPHA] / 2, -farthest)
    unmoved = np.zeros((len(weights), len(directions)))
    problems = Problems(
        observed=np.broadcast_to(np.log(runs.loss), weights.shape),
        weights=weights * 1e6,
        huber_delta=huber_delta,
        centre=unmoved,
        precision=np.tile(np.diag(farthest**-2), (len(weights), 1, 1)),
        bounds=(nearest, farthest),
    )
    tolerance = 1e-9 if len(weights) == 1 else 1e-4
    return np.asarray(start + solve(model, problems, unmoved, tolerance=tolerance)[0] @ directions)
