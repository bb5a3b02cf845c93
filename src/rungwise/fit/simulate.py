"""Made-up laboratories whose true optima are known, for rehearsing a budget and testing intervals.

A laboratory's loss is deliberately not the form that rungwise fits: its laws bend, its walls have
other powers, its best rate saturates in the batch, and it has a cliff.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import BATCH, DECAY, LR, settings_of
from rungwise.fit.priors import usual_settings


@dataclass(frozen=True)
class Laboratory:
    """Arrays run over the three axes: rate, batch and inverse timescale."""

    origin: Floats  # ln N, ln D
    levels: Floats  # the optima at the origin
    exponents: Floats  # per axis: in N, in D
    bends: Floats  # per axis: of the law in ln N, in ln D
    heights: Floats  # per axis: of the wall at a factor e below the optimum, and above it
    powers: Floats  # of the walls
    flattening: float  # exponent of the heights in D
    saturation: float  # ln batch, above the best one, where the best rate stops growing
    cliff: float  # ln rate, above the best one, where runs diverge
    noise: float  # of the log loss

    @classmethod
    def random(cls, seed: int, *, params: float, tokens: float, prior: str = "none") -> Self:
        """A laboratory whose optima at this scale are within a factor 3 of the usual settings."""
        rng, origin = np.random.default_rng(seed), np.log([params, tokens])
        rate_in_size = (-0.15, 0.1) if prior == "mup" else (-0.8, -0.1)
        low, high = np.array(
            [rate_in_size, (-0.2, 0.4), (-0.2, 0.2), (0.25, 0.7), (-0.6, -0.1), (0.1, 0.6)]
        ).T
        # Tiny models are both noisier and more sensitive to their settings.
        roughness = np.clip((params / 1e8) ** -0.2, 1, 4)
        heights = roughness * np.exp(rng.uniform(np.log(0.003), np.log(0.015), 3)) * (1, 1, 0.5)
        lopsided = np.exp(rng.uniform((0.0, -0.5, 0.0), (1.2, 0.7, 1.0)))
        return cls(
            origin=origin,
            levels=usual_settings(origin, prior) + rng.uniform(-1.1, 1.1, 3),
            exponents=rng.uniform(low, high, 6).reshape(3, 2),
            bends=rng.normal(0, 0.02, (3, 2)),
            heights=np.column_stack([heights, heights * lopsided]),
            powers=rng.uniform(1.6, 2.2, 3),
            flattening=rng.uniform(-0.25, 0),
            saturation=rng.uniform(-0.5, 2.5),
            cliff=rng.uniform(0.8, 2.5),
            noise=roughness * rng.uniform(0.0004, 0.0015),
        )

    def optimum(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        offset = np.log(np.column_stack([params, tokens])) - self.origin
        return np.asarray(self.levels + offset @ self.exponents.T + offset**2 @ self.bends.T)

    def regret(self, runs: RunTable) -> Floats:
        """Each run's true loss above the best at its scale, as a share. Infinite over the cliff."""
        distance = settings_of(runs) - self.optimum(runs.params, runs.tokens)
        distance[:, DECAY] = np.maximum(distance[:, DECAY], -2.5)
        distance = np.nan_to_num(distance)
        growth = np.logaddexp(0, self.saturation - distance[:, BATCH])
        distance[:, LR] -= 0.7 * (np.logaddexp(0, self.saturation) - growth)
        heights = np.where(distance < 0, *self.heights.T)
        flatness = np.exp(self.flattening * (np.log(runs.tokens) - self.origin[1]))
        excess = flatness * (heights * np.abs(distance) ** self.powers).sum(axis=1)
        return np.where(distance[:, LR] > self.cliff, np.inf, excess)

    def train(self, runs: RunTable, rng: np.random.Generator) -> RunTable:
        """The same runs with their losses. Rows of one trunk share half of their noise."""
        floor = 1.8 + 480 / runs.params**0.35 + 2100 / runs.tokens**0.37
        shared = rng.normal(size=runs.trunk.max(initial=0) + 1)[runs.trunk]
        noise = self.noise * (shared + rng.normal(size=len(runs))) / np.sqrt(2)
        loss = floor * (1 + self.regret(runs)) * np.exp(noise)
        return replace(runs, loss=np.where(np.isfinite(loss), loss, np.nan))


def grid(
    *,
    params: Sequence[float],
    tokens: Sequence[float],
    lr: Sequence[float],
    batch_tokens: Sequence[float],
    weight_decay: Sequence[float] = (np.nan,),
) -> RunTable:
    """Every combination, without losses."""
    n, d, rate, batch, decay = np.array(
        list(product(params, tokens, lr, batch_tokens, weight_decay))
    ).T
    return RunTable.of(params=n, tokens=d, lr=rate, batch_tokens=batch, weight_decay=decay)
