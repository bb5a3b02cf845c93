"""The shape of the loss around its optimum, and how that optimum moves with size and length.

With u the distance of ln batch from its optimum, v that of ln rate from the best rate at that
batch, and w that of the log inverse timescale, the log loss above the cell's floor is

    k_lr wall(v) + k_batch wall(u) + k_decay wall(w),    wall(x) = x^2 / 2 exp(skew tanh(x / 2))

The optima and the three curvatures k are power laws in N and D.
"""

from dataclasses import dataclass

import numpy as np

from rungwise.core.runs import Floats
from rungwise.fit.cells import BATCH, DECAY, LR, Swept

# Where each group sits in the vector of a valley's parameters.
OPTIMUM = slice(0, 9)  # per axis: ln value at the reference scale, exponent in N, exponent in D
CURVATURE = slice(9, 18)  # the same for the curvatures
SKEW = slice(18, 21)
RIDGE = slice(21, 23)  # slope and bend of the best ln rate against ln batch
VALLEY_SIZE = 23

WEAK_DECAY = 0.25  # below this share of the best decay, less decay changes little


@dataclass(frozen=True)
class Valley:
    """Methods take `at`, the features of a scale, and `shift`, a cell's offset from the laws."""

    parameters: Floats
    swept: Swept

    def optimum(self, at: Floats, shift: Floats | None = None) -> Floats:
        centre = at @ self.parameters[OPTIMUM].reshape(3, 3).T
        if shift is None:
            return centre
        moved: Floats = centre + shift
        moved[..., LR] += self.ridge(shift[..., BATCH])
        return moved

    def curvature(self, at: Floats) -> Floats:
        exponent = at @ self.parameters[CURVATURE].reshape(3, 3).T
        return np.exp(np.minimum(exponent, 3)) * self.swept

    @property
    def slope(self) -> float:
        """Of the ridge, at the best batch."""
        return float(self.parameters[RIDGE][0])

    def ridge(self, batch_offset: Floats) -> Floats:
        """The move of the best ln rate with ln batch. A negative bend makes it saturate."""
        slope, bend = self.parameters[RIDGE]
        return np.asarray(slope * batch_offset + bend * (np.hypot(batch_offset, 2) - 2))

    def distances(self, at: Floats, settings: Floats, shift: Floats) -> Floats:
        """v, u and w. An unknown setting counts as the usual one."""
        offset = np.nan_to_num(settings - self.optimum(at))
        distance: Floats = offset - shift
        distance[..., LR] -= self.ridge(offset[..., BATCH])
        weakened = np.logaddexp(distance[..., DECAY], np.log(WEAK_DECAY))
        distance[..., DECAY] = weakened - np.log1p(WEAK_DECAY)
        return distance

    def walls(self, at: Floats, distance: Floats) -> Floats:
        """The log loss that each axis adds."""
        lean = np.exp(self.parameters[SKEW] * np.tanh(distance / 2))
        return np.asarray(self.curvature(at) * distance**2 / 2 * lean)

    def excess(self, at: Floats, settings: Floats, shift: Floats) -> Floats:
        return np.asarray(self.walls(at, self.distances(at, settings, shift)).sum(axis=-1))

    def gradients(self, at: Floats, settings: Floats, shift: Floats) -> tuple[Floats, Floats]:
        """Per run, the derivatives of `excess` by the parameters and by the shift."""
        distance = self.distances(at, settings, shift)
        walls, squashed = self.walls(at, distance), np.tanh(distance / 2)
        skew, (slope, bend) = self.parameters[SKEW], self.parameters[RIDGE]
        by_shift = -self.curvature(at) * distance * np.exp(skew * squashed)
        by_shift -= walls * skew * (1 - squashed**2) / 2
        by_shift[:, DECAY] *= 1 - WEAK_DECAY / (1 + WEAK_DECAY) * np.exp(-distance[:, DECAY])
        batch_offset = np.nan_to_num(settings - self.optimum(at))[:, BATCH]
        arc = np.hypot(batch_offset, 2)
        by_optimum = by_shift.copy()
        by_optimum[:, BATCH] -= by_shift[:, LR] * (slope + bend * batch_offset / arc)
        by_parameters = np.column_stack(
            [
                (by_optimum[:, :, None] * at[:, None, :]).reshape(-1, 9),
                (walls[:, :, None] * at[:, None, :]).reshape(-1, 9),
                walls * squashed,
                by_shift[:, LR] * batch_offset,
                by_shift[:, LR] * (arc - 2),
            ]
        )
        return by_parameters, by_shift
