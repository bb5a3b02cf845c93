"""Fitting one form to the cells, with bootstrap draws of its coefficients."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss import forms
from rungwise.fit.loss.forms import ALPHA, BETA, LN_A, LN_B, LN_E, Form
from rungwise.fit.loss.repetition import (
    ALL_COEFFICIENTS,
    SINGLE_EPOCH,
    USUAL_LOG_DECAYS,
    log_loss_with_repeats,
    refine,
    unique_tokens,
)
from rungwise.fit.loss.solver import Problems, solve

DRAWS = 200

USUAL_NOISE = 0.003  # of ln L between seeds; counts as one residual
OUTLIER_RESIDUAL = 0.03
UNDERTRAINED_TOKENS_PER_PARAM = 3.0  # a run this short has half the weight
_TRUSTING_SCALE = 1e-3
_MISFIT_INFLATION = 15.0
_SMOOTH_CORRELATION = 0.4
_LARGEST_INFLATED_SCALE = 0.03


@dataclass(frozen=True)
class Surface:
    theta: Floats  # the fit, then its bootstrap draws
    noise: float  # standard deviation of ln L about the fit

    def log_loss(self, runs: RunTable) -> Floats:
        """ln L as [fit or draw, run]."""
        if self.theta.shape[1] > len(forms.BOUNDS[0]):
            return log_loss_with_repeats(self.theta, runs)
        return forms.log_loss(self.theta, np.log(runs.params), np.log(runs.tokens))[0]


def relevance(cells: RunTable) -> Floats:
    """How much each cell says about a large, well-trained model, from 0 to 1."""
    undertrained = UNDERTRAINED_TOKENS_PER_PARAM * cells.params / cells.tokens
    weights = np.sqrt(cells.params * cells.tokens) / (1 + undertrained**2)
    return np.asarray(weights / weights.max())


def fit_surface(cells: RunTable, form: Form, rng: np.random.Generator) -> Surface:
    weights = relevance(cells) if form.for_extrapolation else np.ones(len(cells))
    weights = weights * weights.sum() / (weights**2).sum()  # sums to the effective number of cells
    logs = np.log([cells.params, cells.tokens, cells.loss])
    origin = np.average(logs, axis=1, weights=weights)
    scaled = _ScaledCells(form, *(logs - origin[:, None]))

    theta = scaled.best_fit(weights / _TRUSTING_SCALE**2, _starts(form))
    residuals = scaled.residuals(theta)
    spare = max(weights.sum() - form.free_count, 0.0)
    squares = (weights * np.minimum(residuals**2, OUTLIER_RESIDUAL**2)).sum()
    noise = float(np.sqrt((squares + USUAL_NOISE**2) / (spare + 1)))
    scale = noise
    if form.for_extrapolation:
        # Residuals that neighbours share are the form's error, which more cells do not average out.
        inflation = 1 + (_MISFIT_INFLATION - 1) * scaled.smoothness(residuals, weights)
        scale = max(noise, min(noise * inflation, _LARGEST_INFLATED_SCALE))
        theta = scaled.best_fit(weights / scale**2, theta[None])

    trunk_offsets = _trunk_offsets(cells, noise, rng)
    rows = np.vstack([theta, scaled.draws(theta, weights / scale**2, trunk_offsets, rng)])
    rows[:, [LN_E, LN_A, LN_B]] += origin[2]
    rows[:, [LN_A, LN_B]] += rows[:, [ALPHA, BETA]] * origin[:2]
    return Surface(rows, noise)


def fit_with_repeats(cells: RunTable, form: Form, rng: np.random.Generator) -> Surface:
    """Start from the single-epoch law, then fit it and the decay constants to every run."""
    base = fit_surface(cells.take(is_single_epoch(cells)), form, rng).theta[0]
    once = np.ones((1, len(cells)))
    resampled = rng.exponential(size=(DRAWS, cells.trunk.max() + 1))[:, cells.trunk]
    fit = partial(refine, directions=ALL_COEFFICIENTS, runs=cells, huber_delta=OUTLIER_RESIDUAL)
    theta = fit(np.append(base, USUAL_LOG_DECAYS), weights=once)
    residuals = log_loss_with_repeats(theta, cells)[0] - np.log(cells.loss)
    noise = max(USUAL_NOISE, 1.48 * float(np.median(np.abs(residuals))))
    return Surface(np.vstack([theta, fit(theta[0], weights=resampled)]), noise)


def is_single_epoch(cells: RunTable) -> NDArray[np.bool_]:
    return cells.tokens <= SINGLE_EPOCH * unique_tokens(cells)


def _starts(form: Form) -> Floats:
    """The prior's centre, and the corners of a box around it."""
    free = np.array(form.spread) > 0
    corners = product([-1.0, 0.4], [0.5, 2.0], [0.5, 2.0])
    starts = np.tile(form.centre, (9, 1))
    for start, (floor, size_factor, data_factor) in zip(starts[1:], corners, strict=True):
        start[LN_E] += floor * free[LN_E]
        start[[ALPHA, BETA]] *= size_factor, data_factor
    return starts


def _trunk_offsets(cells: RunTable, noise: float, rng: np.random.Generator) -> Floats:
    """Per draw, one shift of ln L shared by all branches and checkpoints of a run."""
    _, trunk, counts = np.unique(cells.trunk, return_inverse=True, return_counts=True)
    # The law absorbs the shifts of about three trunks, so that the residuals cannot show them.
    spread = np.sqrt(noise**2 + USUAL_NOISE**2 / max(len(counts) - 2, 1))
    return np.asarray((spread * rng.standard_normal((DRAWS, len(counts))) * (counts > 1))[:, trunk])


@dataclass(frozen=True)
class _ScaledCells:
    """Logarithms of N, D and loss, each less its weighted mean."""

    form: Form
    x: Floats
    y: Floats
    observed: Floats

    def model(self, theta: Floats) -> tuple[Floats, Floats]:
        return forms.log_loss(theta, self.x, self.y)

    def residuals(self, theta: Floats) -> Floats:
        return np.asarray(self.model(theta[None])[0][0] - self.observed)

    def problems(self, weights: Floats, count: int) -> Problems:
        return Problems(
            observed=np.tile(self.observed, (count, 1)),
            weights=np.tile(weights, (count, 1)),
            huber_delta=self.form.huber_delta,
            centre=np.tile(self.form.centre, (count, 1)),
            precision=np.tile(self.form.precision(), (count, 1, 1)),
            bounds=forms.BOUNDS,
        )

    def best_fit(self, weights: Floats, starts: Floats) -> Floats:
        theta, cost = solve(self.model, self.problems(weights, len(starts)), starts)
        return np.asarray(theta[cost.argmin()])

    def smoothness(self, residuals: Floats, weights: Floats) -> float:
        """0 where residuals are independent noise, up to 1 where neighbouring cells share them."""
        clipped = np.clip(residuals, -OUTLIER_RESIDUAL, OUTLIER_RESIDUAL)
        distances = np.hypot(self.x - self.x[:, None], self.y - self.y[:, None])
        neighbours = np.argsort(distances, axis=1, kind="stable")[:, 1:3]
        shared = (weights * clipped * clipped[neighbours].mean(axis=1)).sum()
        correlation = shared / max((weights * clipped**2).sum(), 1e-30)
        return float(np.clip(correlation / _SMOOTH_CORRELATION, 0, 1))

    def draws(
        self, theta: Floats, weights: Floats, shifts: Floats, rng: np.random.Generator
    ) -> Floats:
        """Refits to the fitted surface plus fresh noise, each with a prior drawn afresh."""
        residuals = self.residuals(theta)
        weights = weights * OUTLIER_RESIDUAL / np.maximum(np.abs(residuals), OUTLIER_RESIDUAL)
        noise = shifts + rng.standard_normal(shifts.shape) / np.sqrt(weights)
        prior_noise = rng.standard_normal((DRAWS, len(theta))) * self.form.spread
        problems = replace(
            self.problems(weights, DRAWS),
            observed=self.observed + residuals + self.form.draw_spread * noise,
            huber_delta=1e3,
            centre=theta + self.form.draw_spread * prior_noise,
        )
        if self.form.tied:
            problems.centre[:, self.form.tied[1]] = problems.centre[:, self.form.tied[0]]
        return solve(self.model, problems, np.tile(theta, (DRAWS, 1)), tolerance=1e-4)[0]
