"""Robust least squares for many small problems at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rungwise.core.runs import Floats

# Coefficients [problem, p] -> values [problem, point] and their Jacobian [problem, p, point].
Model = Callable[[Floats], tuple[Floats, Floats]]

MAX_STEPS = 300


@dataclass(frozen=True, kw_only=True)
class Problems:
    """Each minimises sum(weights * huber(model - observed)) plus a quadratic penalty."""

    observed: Floats  # [problem, point]
    weights: Floats  # [problem, point]; zero leaves a point out
    huber_delta: float
    centre: Floats  # [problem, p], where the penalty is least
    precision: Floats  # [problem, p, p]
    bounds: tuple[Floats, Floats]  # [p] each


def solve(
    model: Model, problems: Problems, start: Floats, *, tolerance: float = 1e-7
) -> tuple[Floats, Floats]:
    """Levenberg-Marquardt with reweighting. Returns each problem's coefficients and cost."""
    theta = np.clip(start, *problems.bounds)
    active = np.arange(len(theta))
    cost, gradient, curvature = _linearise(model, problems, theta, active)
    damping = np.full(len(theta), 1e-3)
    for _ in range(MAX_STEPS):
        step = _step(theta[active], gradient[active], curvature[active], damping[active], problems)
        trial = np.clip(theta[active] + step, *problems.bounds)
        new_cost, new_gradient, new_curvature = _linearise(model, problems, trial, active)
        gain = cost[active] - new_cost
        better = gain > 0
        moved = active[better]
        theta[moved], cost[moved] = trial[better], new_cost[better]
        gradient[moved], curvature[moved] = new_gradient[better], new_curvature[better]
        damping[active] = np.maximum(damping[active] * np.where(better, 0.2, 8), 1e-10)
        settled = (np.abs(gain) <= tolerance * cost[active]) | (damping[active] > 1e6)
        active = active[~settled]
        if not active.size:
            break
    return theta, cost


def _step(
    theta: Floats, gradient: Floats, curvature: Floats, damping: Floats, problems: Problems
) -> Floats:
    low, high = problems.bounds
    free = ~(((theta <= low) & (gradient > 0)) | ((theta >= high) & (gradient < 0)))
    # The smallest scale of the data's curvature, not the largest, which a constraint may set.
    ridge = damping * np.maximum(np.median(np.einsum("spp->sp", curvature), axis=1), 1e-12)
    system = curvature * (free[:, :, None] & free[:, None, :])
    system += (ridge[:, None] + ~free)[:, :, None] * np.eye(theta.shape[1])
    return np.asarray(-np.linalg.solve(system, (gradient * free)[..., None])[..., 0], np.float64)


def _linearise(
    model: Model, problems: Problems, theta: Floats, rows: NDArray[np.int64]
) -> tuple[Floats, Floats, Floats]:
    values, jacobian = model(theta)
    residuals = values - problems.observed[rows]
    size = np.abs(residuals)
    inside = np.minimum(size, problems.huber_delta)
    weights = problems.weights[rows]
    offset = theta - problems.centre[rows]
    pull = (problems.precision[rows] @ offset[..., None])[..., 0]
    cost = (weights * inside * (size - inside / 2)).sum(axis=1) + (pull * offset).sum(axis=1) / 2
    reweighted = weights * problems.huber_delta / np.maximum(size, problems.huber_delta)
    weighted = jacobian * reweighted[:, None, :]
    gradient = (weighted @ residuals[..., None])[..., 0] + pull
    curvature = weighted @ jacobian.transpose(0, 2, 1) + problems.precision[rows]
    return cost, gradient, curvature
