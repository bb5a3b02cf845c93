"""The joint fit: one valley for all cells, each with its own floor and its own small shift.

The shifts are a Gaussian process around the power laws. With few runs per cell they stay near
zero and the cells pool their evidence. With full grids each cell finds its own optimum, and the
laws are a regression through those. The posterior is Laplace's approximation.
"""

from dataclasses import dataclass, replace

import numpy as np

from rungwise.core.runs import Floats
from rungwise.fit.cells import BATCH, LR, Cells, Ints, features
from rungwise.fit.priors import Belief, valley_belief
from rungwise.fit.valley import OPTIMUM, VALLEY_SIZE, Valley

# How far an optimum strays from its power law, in ln units, before the runs rescale it.
CELL_SCATTER = 0.08
DRIFT = 0.08  # a random walk: per square root of the ln distance from the largest N or D
BEND = 0.06  # a random walk of the exponent, in the same way

USUAL_NOISE = 0.002  # of the log loss
MISFIT = 0.35  # the valley's own error, as a share of the height on its wall
TAIL = 4.0  # degrees of freedom of Student's t: a run over the cliff loses its vote
SIBLING_CORRELATION = 0.5  # between the errors of branches or checkpoints of one run
FLOOR_DEVIATION = 1.0


@dataclass(frozen=True)
class Surface:
    """`unknowns` holds the valley's parameters, the shifts axis by axis, then the floors."""

    cells: Cells
    reference: Floats  # ln N, ln D of the largest size and the longest run
    unknowns: Floats
    precision: Floats
    noise: float
    scatter: Floats  # per axis: the multiple of the usual shifts that these cells show

    @property
    def valley(self) -> Valley:
        return Valley(self.unknowns[:VALLEY_SIZE], self.cells.swept)

    @property
    def at(self) -> Floats:
        return features(self.cells.scales, self.reference)

    @property
    def shift_index(self) -> Ints:
        """Per swept axis and cell, the place of its shift among the unknowns."""
        count = sum(self.cells.swept) * len(self.cells)
        return VALLEY_SIZE + np.arange(count).reshape(-1, len(self.cells))

    @property
    def floor_index(self) -> Ints:
        return np.arange(len(self.unknowns))[-len(self.cells) :]

    @property
    def shifts(self) -> Floats:
        shifts = np.zeros((len(self.cells), 3))
        shifts[:, self.cells.swept] = self.unknowns[self.shift_index].T
        return shifts

    def excess(self, cell: Ints, settings: Floats) -> Floats:
        return self.valley.excess(self.at[cell], settings, self.shifts[cell])

    def residuals(self, cell: Ints, settings: Floats, log_loss: Floats) -> Floats:
        return log_loss - self.unknowns[self.floor_index[cell]] - self.excess(cell, settings)

    def jacobian(self, cell: Ints, settings: Floats) -> Floats:
        by_valley, by_shift = self.valley.gradients(self.at[cell], settings, self.shifts[cell])
        jacobian, rows = np.zeros((len(cell), len(self.unknowns))), np.arange(len(cell))
        jacobian[:, :VALLEY_SIZE] = by_valley
        jacobian[rows, self.shift_index[:, cell]] = by_shift.T[list(self.cells.swept)]
        jacobian[rows, self.floor_index[cell]] = 1
        return jacobian

    def optimum_gradient(self, cell: int) -> Floats:
        """Of one cell's three optima, by the unknowns."""
        gradient = np.zeros((3, len(self.unknowns)))
        gradient[np.flatnonzero(self.cells.swept), self.shift_index[:, cell]] = 1
        gradient[LR] += self.valley.slope * gradient[BATCH]
        gradient[:, OPTIMUM] = np.kron(np.eye(3), self.at[cell])
        return gradient

    def variance(self, height: Floats) -> Floats:
        """Of a run's log loss, at this height above the floor."""
        return self.noise**2 + (MISFIT * height) ** 2


def shift_covariance(offsets: Floats) -> Floats:
    """Between cells at these (ln N, ln D) from the reference, where the laws are anchored."""
    one, other = offsets[:, None], offsets[None]
    shared = np.minimum(np.abs(one), np.abs(other)) * (one * other > 0)
    paths = DRIFT**2 * shared + BEND**2 * shared**2 * (np.abs(one + other) / 2 - shared * 2 / 3)
    return np.asarray(CELL_SCATTER**2 * np.eye(len(offsets)) + paths.sum(axis=-1))


def form_variance(offsets: Floats) -> Floats:
    """The diagonal of `shift_covariance`: it grows with the reach."""
    paths = DRIFT**2 * np.abs(offsets) + BEND**2 * np.abs(offsets) ** 3 / 3
    return np.asarray(CELL_SCATTER**2 + paths.sum(axis=-1))


def inverse(matrix: Floats) -> Floats:
    """Scaled first, since pinned and free unknowns differ by many orders of magnitude."""
    scale = np.outer(*[np.diag(matrix) ** -0.5] * 2)
    inverted = np.linalg.inv(matrix * scale) * scale
    return np.asarray((inverted + inverted.T) / 2)


def sibling_weights(trunk: Ints) -> Floats:
    """Rows of one run share their luck, so together they count for little more than one."""
    _, run, rows = np.unique(trunk, return_inverse=True, return_counts=True)
    return 1 / (1 + (rows[run] - 1) * SIBLING_CORRELATION)


def fit_surface(cells: Cells, prior: str) -> Surface:
    """Cells without a finished run are allowed: they keep what the laws say of them."""
    problem = _Problem.of(cells, prior)
    fits = [problem.solve(start) for start in problem.starts()]
    noise = min(fit.noise for fit in fits)
    return min(fits, key=lambda fit: problem.surprise(replace(fit, noise=noise)))


@dataclass(frozen=True)
class _Problem:
    blank: Surface  # the prior's mean
    belief: Belief
    shift_precision: Floats
    cell: Ints  # of the finished runs, like the next four
    settings: Floats
    log_loss: Floats
    above_best: Floats
    votes: Floats

    @classmethod
    def of(cls, cells: Cells, prior: str) -> "_Problem":
        reference, done = cells.scales.max(axis=0), cells.finished
        belief = valley_belief(cells, reference, prior)
        floors = np.zeros(len(cells))
        floors[cells.cell[done]] = (cells.log_loss - cells.above_best)[done]
        mean = np.concatenate([belief.mean, np.zeros(sum(cells.swept) * len(cells)), floors])
        return cls(
            Surface(cells, reference, mean, np.empty(0), USUAL_NOISE, np.ones(3)),
            belief,
            inverse(shift_covariance(cells.scales - reference)),
            cells.cell[done],
            cells.settings[done],
            cells.log_loss[done],
            cells.above_best[done],
            sibling_weights(cells.trunk[done]),
        )

    def starts(self) -> list[Surface]:
        """The prior's laws, and laws through the better runs."""
        unknowns, at = self.blank.unknowns.copy(), self.blank.at[self.cell]
        weight = np.exp(-self.above_best / (0.3 * np.median(np.append(self.above_best, 0)) + 1e-3))
        weight /= np.bincount(self.cell, weight)[self.cell]
        optimum = unknowns[OPTIMUM].reshape(3, 3)
        for axis in np.flatnonzero(self.blank.cells.swept):
            offset = np.maximum(self.settings[:, axis] - at @ optimum[axis], -4)
            normal = (at.T * weight) @ at + np.diag([0.01, 2.0, 2.0])
            optimum[axis] += np.linalg.solve(normal, (at.T * weight) @ offset)
        informed = replace(self.blank, unknowns=unknowns)
        return [informed] if len(self.cell) > 20 * len(self.blank.cells) else [informed, self.blank]

    def prior_precision(self, surface: Surface) -> Floats:
        precision = np.eye(len(surface.unknowns)) / FLOOR_DEVIATION**2
        precision[:VALLEY_SIZE, :VALLEY_SIZE] = np.linalg.inv(self.belief.covariance)
        scatters = surface.scatter[list(surface.cells.swept)]
        for index, scatter in zip(surface.shift_index, scatters, strict=True):
            precision[np.ix_(index, index)] = self.shift_precision / scatter**2
        return precision

    def variances(self, surface: Surface) -> Floats:
        return surface.variance((surface.excess(self.cell, self.settings) + self.above_best) / 2)

    def cost(self, surface: Surface, variance: Floats, prior_precision: Floats) -> float:
        residuals = surface.residuals(self.cell, self.settings, self.log_loss)
        misfit = (TAIL + 1) * self.votes @ np.log1p(residuals**2 / (TAIL * variance))
        moved = surface.unknowns - self.blank.unknowns
        return float(misfit + moved @ prior_precision @ moved)

    def surprise(self, surface: Surface) -> float:
        """A cost that can be compared between two solutions."""
        variance = surface.variance(self.above_best)
        return self.cost(surface, variance, self.prior_precision(self.blank))

    def solve(self, surface: Surface) -> Surface:
        """Reweighted Gauss-Newton. The noise starts high, so that no run is dismissed early."""
        surface = replace(surface, noise=USUAL_NOISE + np.median(np.append(self.above_best, 0)) / 2)
        for _ in range(40):
            variance, prior_precision = self.variances(surface), self.prior_precision(surface)
            residuals = surface.residuals(self.cell, self.settings, self.log_loss)
            trust = (TAIL + 1) / (TAIL + residuals**2 / variance)
            jacobian = surface.jacobian(self.cell, self.settings)
            weighted = jacobian.T * (self.votes * trust / variance)
            precision = weighted @ jacobian + prior_precision
            covariance = inverse(precision)
            pull = prior_precision @ (surface.unknowns - self.blank.unknowns)
            step = covariance @ (weighted @ residuals - pull)
            before, step = surface, step / max(1, np.abs(step).max())
            cost = self.cost(before, variance, prior_precision)
            for share in (1, 0.5, 0.2, 0.05, 0):
                surface = replace(before, unknowns=before.unknowns + share * step)
                if self.cost(surface, variance, prior_precision) <= cost:
                    break
            leverage = np.einsum("ij,ji->i", jacobian @ covariance, weighted)
            surface = replace(
                surface,
                precision=precision,
                noise=self.noise(surface, trust * residuals**2 / variance, leverage, variance),
                scatter=self.scatter(surface, covariance),
            )
            if share * np.abs(step).max() < 3e-3 and abs(surface.noise / before.noise - 1) < 0.02:
                break
        return surface

    def noise(self, surface: Surface, squares: Floats, leverage: Floats, variance: Floats) -> float:
        """Judged by the runs near the floor, with two imagined runs of the usual noise."""
        share = self.votes * (surface.noise**2 / variance) ** 2
        seen = surface.noise**2 * (share @ squares) + 2 * USUAL_NOISE**2
        return float(np.sqrt(seen / (share @ np.maximum(1 - leverage, 0) + 2)))

    def scatter(self, surface: Surface, covariance: Floats) -> Floats:
        """MacKay's update, with four imagined cells of the usual scatter."""
        scatter = surface.scatter.copy()
        for axis, index in zip(
            np.flatnonzero(surface.cells.swept), surface.shift_index, strict=True
        ):
            shifts = surface.unknowns[index]
            unsure = np.sum(self.shift_precision * covariance[np.ix_(index, index)])
            measured = len(index) - unsure / scatter[axis] ** 2
            scatter[axis] = np.sqrt((shifts @ self.shift_precision @ shifts + 4) / (measured + 4))
        return scatter
