"""Ladders with a known answer, to check how often a comparison errs."""

from itertools import product

import numpy as np

from rungwise.core.runs import RunTable


def simulated_ladder(
    rng: np.random.Generator,
    *,
    multiplier: float = 1.0,
    noise: float = 0.003,
    shared: float = 0.5,
    best_lr: float = 0.004,
    rates: tuple[float, ...] = (0.001, 0.002, 0.004, 0.008, 0.016),
    seeds: int = 2,
) -> RunTable:
    """Three sizes and three lengths of a variant that is worth `multiplier` times its compute.

    A `shared` part of the noise's variance is common to the runs of one size and seed. The extra
    seeds repeat the smallest size at its best rate.
    """
    sizes, lengths = (1e5, 4e5, 1.6e6), (2e6, 4e6, 8e6)
    runs = [*product(sizes, lengths, rates, [0])]
    runs += product(sizes[:1], lengths, [best_lr], range(1, seeds))
    params, tokens, lr, seed = np.array(runs).T
    worth = np.sqrt(multiplier)
    tuned = 1.8 + 30 * (worth * params) ** -0.3 + 90 * (worth * tokens) ** -0.3
    model = np.unique(params + seed, return_inverse=True)[1]
    luck = np.sqrt(shared) * rng.standard_normal(model.max() + 1)[model]
    luck += np.sqrt(1 - shared) * rng.standard_normal(len(runs))
    loss = tuned * np.exp(0.015 * np.log(lr / best_lr) ** 2 + noise * luck)
    return RunTable.of(params=params, tokens=tokens, lr=lr, loss=loss, extra={"seed": seed})
