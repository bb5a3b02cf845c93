"""What repeated tokens and excess parameters are worth (Muennighoff et al. 2023)."""

from collections.abc import Mapping

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.forms import ALPHA, BETA, LN_A, LN_B, log_loss
from rungwise.fit.loss.solver import Problems, solve

SINGLE_EPOCH = 1.02
_DIFFERENCE_STEP = 1e-6
_LOG_DECAY_BOUNDS = np.log([0.1, 0.1]), np.log([1000.0, 1000.0])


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
    base = np.array([*scales, single_epoch["alpha"], single_epoch["beta"], 1])
    r_d, r_n = np.exp(fit_decay_constants(base, runs, np.ones((1, len(runs))))[0]).tolist()
    return {"R_D": r_d, "R_N": r_n}


def fit_decay_constants(base: Floats, runs: RunTable, weights: Floats) -> Floats:
    """(ln R_D, ln R_N) for each row of `weights`, with the single-epoch law `base` held fixed."""

    def model(decays: Floats) -> tuple[Floats, Floats]:
        shifts = _DIFFERENCE_STEP * np.array([[0, 0], [1, 0], [0, 1]])
        held = np.tile(base, (len(decays), 1))
        at, *moved = (log_loss_with_repeats(np.hstack([held, decays + s]), runs) for s in shifts)
        return at, np.stack([(shifted - at) / _DIFFERENCE_STEP for shifted in moved], axis=1)

    start = np.full((len(weights), 2), np.log(10.0))
    problems = Problems(
        observed=np.broadcast_to(np.log(runs.loss), weights.shape),
        weights=weights * 1e6,
        huber_delta=1e-3,
        centre=start,
        precision=np.broadcast_to(np.eye(2) / 4, (len(weights), 2, 2)),
        bounds=_LOG_DECAY_BOUNDS,
    )
    return solve(model, problems, start, tolerance=1e-9)[0]
