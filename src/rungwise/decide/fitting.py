"""Small nonlinear laws, fitted under a prior, with draws that show what the data leave open."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rungwise.core.estimates import LEVEL, Estimate
from rungwise.core.runs import Floats
from rungwise.fit.loss.solver import Problems, solve

_NUDGE = 1e-6
_HUBER_SIGMAS = 2.0
_STARTS = 4


@dataclass(frozen=True)
class Problem:
    law: Callable[[Floats], Floats]  # coefficients [row, p] -> values [row, point]
    observed: Floats
    sigma: Floats  # of each point
    prior: Floats  # per coefficient: centre, spread, lowest, highest

    def fit(self, start: Floats | None = None) -> Floats:
        """The likeliest coefficients, from `start` or else from several places in the prior."""
        centre, spread = self.prior.T[:2]
        scatter = np.random.default_rng(0).normal(0, 0.5, (_STARTS, len(centre)))
        scatter[0] = 0
        starts = centre + spread * scatter if start is None else start[None]
        theta, cost = solve(self._model, self._copies(len(starts)), starts, tolerance=1e-5)
        return np.asarray(theta[np.nanargmin(cost)])

    def draws(self, theta: Floats, count: int, rng: np.random.Generator) -> Floats:
        """`theta`, then refits to its own values plus fresh noise, each under a fresh prior."""
        noise = rng.standard_normal((count, len(self.observed)))
        problems = replace(
            self._copies(count),
            observed=self.law(theta[None]) / self.sigma + noise,
            centre=theta + self.prior[:, 1] * rng.standard_normal((count, len(theta))),
        )
        refits = solve(self._model, problems, np.tile(theta, (count, 1)), tolerance=1e-3)[0]
        return np.vstack([theta, refits])

    def covariance(self, theta: Floats) -> Floats:
        """Of the coefficients, where the law is close to linear in them."""
        slopes = self._model(theta[None])[1][0]
        return np.asarray(np.linalg.inv(slopes @ slopes.T + np.diag(self.prior[:, 1] ** -2)))

    def residuals(self, theta: Floats) -> Floats:
        return np.asarray(self.observed - self.law(theta[None])[0])

    def _model(self, theta: Floats) -> tuple[Floats, Floats]:
        values, slopes = with_slopes(self.law, theta)
        return values / self.sigma, slopes / self.sigma

    def _copies(self, count: int) -> Problems:
        centre, spread, low, high = self.prior.T
        return Problems(
            observed=np.tile(self.observed / self.sigma, (count, 1)),
            weights=np.ones((count, len(self.observed))),
            huber_delta=_HUBER_SIGMAS,
            centre=np.tile(centre, (count, 1)),
            precision=np.tile(np.diag(spread**-2), (count, 1, 1)),
            bounds=(low, high),
        )


def with_slopes(law: Callable[[Floats], Floats], theta: Floats) -> tuple[Floats, Floats]:
    """A law's values [row, point] and its Jacobian [row, p, point], from one batched call."""
    rows, count = theta.shape
    nudged = theta[:, None] + _NUDGE * np.eye(count + 1, count, -1)
    values = law(nudged.reshape(-1, count)).reshape(rows, count + 1, -1)
    return values[:, 0], (values[:, 1:] - values[:, :1]) / _NUDGE


def from_draws(draws: Floats, value: float | None = None) -> Estimate:
    """The draws' central range around `value`, or around their median."""
    low, median, high = np.quantile(draws, [(1 - LEVEL) / 2, 0.5, (1 + LEVEL) / 2]).tolist()
    value = median if value is None else float(value)
    return Estimate(value=value, low=min(low, value), high=max(high, value))
