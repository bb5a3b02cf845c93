"""The loss along a run, from the rates used so far.

Each law is a power of the summed rate, less what each fall of the rate has gained since. They
differ in how that gain arrives: Luo et al. 2025 (arXiv:2503.12811) take a power of the rate summed
since the fall, and Tissue et al. 2024 (arXiv:2408.11029) an exponential in steps. The default is
the first, with a gain that is a power of the rate and may shrink or grow as the run goes on.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rungwise.core.runs import Floats

Steps = NDArray[np.int64]

_BINS_BY_RATE, _BINS_BY_STEP = 48, 24
_LEAST_RATE = 1e-3  # of the peak: the multi-power law has a pole at 0
_LEAST_AREA = 0.05
_FIXED = 1e-5

# Centre, spread and bounds, with the last loss, the peak rate and the summed rate all 1.
_SHARED = {
    "floor": (0.85, 0.3, 0.0, 1.5),
    "ln_a": (-2.0, 1.5, -8.0, 3.0),
    "alpha": (0.45, 0.2, 0.02, 2.0),
    "ln_offset": (-4.0, 2.0, -12.0, 2.0),
    "ln_b": (-3.0, 1.0, -9.0, 1.0),
    "kappa": (0.0, _FIXED, -1.0, 1.0),
    "ln_delay": (3.0, 1.5, -3.0, 12.0),
    "beta": (0.5, 0.3, 0.03, 3.0),
    "gamma": (0.0, _FIXED, -1.0, 1.2),
    "power": (1.0, _FIXED, 0.2, 1.5),
}
PRIORS = {
    "default": _SHARED | {"kappa": (0.0, 0.15, -1.0, 1.0), "power": (0.9, 0.2, 0.2, 1.5)},
    "multi-power": _SHARED | {"gamma": (0.6, 0.25, 0.0, 1.2)},
    "annealing": _SHARED | {"ln_delay": (5.7, 1.5, -3.0, 12.0), "beta": (1.0, _FIXED, 0.0, 3.0)},
}
LAWS = tuple(PRIORS)


@dataclass(frozen=True)
class History:
    """What the laws need of a schedule at some of its steps. Nearby falls are pooled in bins."""

    area: Floats  # per step: the summed rate, over that of the longest fitted run
    before: Floats  # per bin: the rate on entering it, over the peak
    after: Floats
    area_since: Floats  # [bin, step], in steps at the peak rate
    steps_since: Floats

    @classmethod
    def of(cls, rates: Floats, steps: Steps, unit_area: float) -> "History":
        """`rates` holds every step's rate, over the peak."""
        area = np.cumsum(rates)
        rising = np.diff(rates) > 0
        warm = len(rising) if rising.all() else int(rising.argmin())
        changes = warm + 1 + np.flatnonzero(np.diff(rates[warm:]))
        size = np.abs(np.sqrt(rates[changes]) - np.sqrt(rates[changes - 1]))
        by_rate = np.floor(np.cumsum(size) * _BINS_BY_RATE / max(size.sum(), 1.0))
        bins = by_rate + changes * _BINS_BY_STEP // len(rates)
        _, first, counts = np.unique(bins, return_index=True, return_counts=True)
        member = np.repeat(np.arange(len(first)), counts)
        weights = (size + 1e-30) / np.bincount(member, size + 1e-30)[member]

        def since(clock: Floats) -> Floats:
            start = np.bincount(member, weights * clock[changes])
            return np.asarray(np.maximum(clock[steps] - start[:, None], 0), dtype=np.float64)

        return cls(
            area=area[steps] / unit_area,
            before=rates[changes[first] - 1],
            after=rates[changes[first + counts - 1]],
            area_since=since(area),
            steps_since=since(np.arange(len(rates), dtype=np.float64)),
        )

    def loss(self, law: str, theta: Floats) -> Floats:
        """[row of theta, step]"""
        floor, ln_a, alpha, ln_offset, ln_b, kappa = theta.T[:6, :, None]
        trend = floor + np.exp(ln_a) * (self.area + np.exp(ln_offset)) ** -alpha
        # Most rows of a Jacobian differ only in the cheap coefficients.
        shapes, row = np.unique(theta[:, 6:], axis=0, return_inverse=True)
        gains = np.array([self._gain(law, *shape) for shape in shapes])
        worth = np.exp(ln_b) * (self.area + _LEAST_AREA) ** kappa
        return np.asarray(trend - worth * gains[row.ravel()])

    def _gain(self, law: str, ln_delay: float, beta: float, gamma: float, power: float) -> Floats:
        if law == "annealing":
            pending = np.exp(-self.steps_since / np.exp(ln_delay))
        else:
            pace = np.maximum(self.after, _LEAST_RATE) ** -gamma / np.exp(ln_delay)
            pending = (1 + pace[:, None] * self.area_since) ** -beta
        return np.asarray((self.before**power - self.after**power) @ (1 - pending))
