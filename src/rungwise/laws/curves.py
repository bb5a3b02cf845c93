"""Published laws of the loss along a run, from the rates used so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


def tissue_areas(rates: Sequence[float], momentum: float = 0.999) -> tuple[float, float]:
    """S1 and S2 of L = L0 + A S1^-alpha - C S2. Pass warm-up steps at the peak rate."""
    drops = (before - after for before, after in pairwise(rates))
    return sum(rates), sum(accumulate(drops, lambda kept, drop: momentum * kept + drop))


@dataclass(frozen=True)
class MultiPowerLaw:
    l0: float
    a: float
    alpha: float
    b: float
    c: float
    beta: float
    gamma: float

    def __call__(self, rates: Sequence[float]) -> float:
        """The loss after the last of `rates`: the warm-up included, and only the first may be 0."""
        sums = list(accumulate(rates))
        change = 0.0
        for (before, rate), earlier in zip(pairwise(rates), sums, strict=False):
            elapsed = self.c * math.pow(rate, -self.gamma) * (sums[-1] - earlier)
            change += (rate - before) * (1 - math.pow(1 + elapsed, -self.beta))
        return self.l0 + self.a * math.pow(sums[-1], -self.alpha) + self.b * change


MULTI_POWER = {
    "25M": MultiPowerLaw(3.04045, 0.52469, 0.50787, 363.788, 2.06561, 0.58279, 0.64142),
    "100M": MultiPowerLaw(2.65145, 0.60115, 0.45296, 437.946, 2.13246, 0.59785, 0.65524),
    "400M": MultiPowerLaw(2.37474, 0.65421, 0.42879, 523.425, 2.02463, 0.59350, 0.63472),
}
