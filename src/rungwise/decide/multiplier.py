"""How much further the baseline must go along its own law to match a variant's losses.

The two ladders are fitted together. Whatever the law gets wrong is a Gaussian process that both
share, so it cancels where they have runs of the same size and length. The noise is not known
either, so the draws mix over its plausible sizes. The runs of one size share a seed and often a
trunk: a smooth ladder is no evidence that their common luck is small, but a rough one raises it.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.cells import cluster
from rungwise.fit.loss.forms import log_loss

DRAWS = 4000
LARGEST = np.log(1000.0)  # of ln multiplier
_NOISE_STEPS = np.linspace(-2.0, 2.0, 5)  # in standard deviations of the prior
_SCATTERS = np.geomspace(3e-4, 0.04, 9)  # of ln L, from cell to cell
_CELL_MISFITS = (0.001, 0.01)  # of ln L
_SMOOTH_MISFIT, _SMOOTH_LENGTH, _CELL_LENGTH = 0.02, 2.0, 0.1
_SHAPE_MISFIT, _SAME_SIZE = 0.05, 0.2
_NEWTON_STEPS = 5


def log_scales(cells: RunTable) -> Floats:
    """Per cell, ln(FLOPs per token / 6) and ln tokens: equal scales cost equal compute."""
    return np.column_stack([np.log(cells.flops / (6 * cells.tokens)), np.log(cells.tokens)])


@dataclass(frozen=True, kw_only=True)
class Pair:
    baseline: RunTable
    variant: RunTable
    law: Floats  # the baseline's coefficients, then their draws
    noise: float  # of ln L: the prior's centre
    noise_doubt: float  # and its spread, in e-folds

    def draws(
        self, design: Floats, spread: Floats, growth: Floats, rng: np.random.Generator
    ) -> Floats:
        """Coefficients [draw, p] of ln multiplier = design @ coefficients, for the variant's cells.

        `growth` splits extra compute between size and tokens, and `spread` is the prior's.
        """
        own, theirs = log_scales(self.variant), log_scales(self.baseline)
        misfit = np.log(self.baseline.loss) - log_loss(self.law[:1], *theirs.T)[0][0]
        covariances, log_prior = self._covariances()
        inverses = np.linalg.inv(covariances)
        log_prior = log_prior - np.linalg.slogdet(covariances)[1] / 2
        estimate = np.zeros(design.shape[1])
        for _ in range(_NEWTON_STEPS):
            shift = np.clip(design @ estimate, -LARGEST, LARGEST)
            reached, slope = _along(self.law[:1], own + shift[:, None] * growth, growth)
            gap = np.append(misfit, np.log(self.variant.loss) - reached[0] + slope[0] * shift)
            effects = np.vstack([np.zeros((len(misfit), len(spread))), slope[0, :, None] * design])
            weighted = effects.T @ inverses
            precision, pull = weighted @ effects + np.diag(spread**-2), weighted @ gap
            means = np.linalg.solve(precision, pull[..., None])[..., 0]
            unexplained = inverses @ gap @ gap - (means * pull).sum(axis=1)
            evidence = log_prior - (unexplained + np.linalg.slogdet(precision)[1]) / 2
            weights = np.exp(evidence - evidence.max())
            estimate = weights @ means / weights.sum()
        chosen = rng.choice(len(weights), DRAWS, p=weights / weights.sum())
        roots = np.linalg.cholesky(np.linalg.inv(precision))[chosen]
        noise = (roots @ rng.standard_normal((DRAWS, len(spread), 1)))[..., 0]
        # A gap in loss is worth more compute where the law is flatter, and its slope is in doubt.
        slopes = _along(self.law, own + shift[:, None] * growth / 2, growth)[1].mean(axis=1)
        doubt = np.clip(rng.choice(slopes[0] / slopes[1:], DRAWS), 0.2, 5)
        return np.asarray((means[chosen] + noise) * (doubt / np.median(doubt))[:, None])

    def _covariances(self) -> tuple[Floats, Floats]:
        """Of all cells' ln L about the law, under each account of the noise, with its log prior."""
        scales = np.vstack([log_scales(self.baseline), log_scales(self.variant)])
        squares = ((scales[:, None] - scales) ** 2).sum(axis=2)
        smooth = _SMOOTH_MISFIT**2 * np.exp(-squares / (2 * _SMOOTH_LENGTH**2))
        same_cell = np.exp(-squares / (2 * _CELL_LENGTH**2))
        model = np.append(self.baseline.params, -self.variant.params)
        # A deep or a wide rung is off trend in every variant, so a shared size is its own control.
        size = cluster(np.abs(model), _SAME_SIZE)
        paired = np.isin(size, size[model > 0]) & np.isin(size, size[model < 0])
        smooth += _SHAPE_MISFIT**2 * paired * (size[:, None] == size)
        same_model, alone = model[:, None] == model, np.eye(len(model))
        grid = list(product(_NOISE_STEPS, _SCATTERS, _CELL_MISFITS))
        covariances = [
            smooth
            + misfit**2 * same_cell
            + (self.noise * np.exp(step * self.noise_doubt)) ** 2 * same_model
            + scatter**2 * (same_model + alone)
            for step, scatter, misfit in grid
        ]
        return np.array(covariances), -(np.array(grid)[:, 0] ** 2) / 2


def _along(law: Floats, scales: Floats, growth: Floats) -> tuple[Floats, Floats]:
    """ln L and its slope in ln compute, as [row of the law, cell]."""
    here, further = (log_loss(law, *(scales + step * growth).T)[0] for step in (0, 1e-3))
    return here, np.minimum((further - here) / 1e-3, -1e-6)
