"""The search: which runs most reduce the expected regret at the targets, per FLOP.

Near an optimum, the expected regret is half the curvature times the variance of the estimate. Each
candidate's effect on that variance is known in closed form once the valley is linearised. That is
done at several draws from the posterior, so that a wrong first guess cannot hide the optimum.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import (
    BATCH,
    LR,
    MAX_CELLS,
    NO_SPREAD,
    SAME_LINE,
    SAME_SETTING,
    Cells,
    Ints,
    Mask,
    features,
    group_cells,
    join_tables,
    off_span,
    thinned,
)
from rungwise.fit.cliff import cliff_risk, fit_cliff
from rungwise.fit.priors import require_prior
from rungwise.fit.surface import Surface, fit_surface, inverse, sibling_weights
from rungwise.fit.valley import OPTIMUM

DRAWS = 8
FIRST_RUN_HEIGHT = 0.005  # above its cell's floor
FALL_HEIGHT = 0.1
TRUSTED_DISTANCE = 1.4  # in ln settings: further from the optimum, the valley's shape is a guess
MAX_CANDIDATES = 1200  # rows; past this, the settings far from the optimum are thinned


def choose_runs(
    table: RunTable,
    targets: RunTable,
    candidates: RunTable,
    *,
    budget_flops: float,
    count: int | None = None,
    prior: str = "published",
    seed: int = 0,
) -> list[int]:
    """The trunk numbers of the candidates to run, best first, within `budget_flops`.

    Candidates that share a trunk are chosen together, and cost the sum of their `flops`. Every
    candidate is eligible: to repeat a run with another seed, offer it again.
    """
    search = Search.of(table, targets, candidates, prior=prior, seed=seed)
    return [trunk for trunk, _ in search.plan(budget_flops, count=count)] if search else []


@dataclass(frozen=True)
class Search:
    trunks: Ints  # per option: its trunk number. The next three too
    costs: Floats
    heights: Floats  # expected log loss above the floor
    home: Ints  # the cell of its last row
    option: Ints  # per candidate row
    effects: Floats  # per draw and row: the gradient of its loss, over its noise
    covariance: Floats  # of the unknowns
    aims: Floats  # the regret at the targets is the variance of these sums of the unknowns
    cells: Cells  # the table's runs, then the candidates
    rows: Ints  # per candidate row: its place in `cells`
    targets: Floats  # ln N, ln D

    @classmethod
    def of(
        cls, table: RunTable, targets: RunTable, candidates: RunTable, *, prior: str, seed: int
    ) -> Self | None:
        """None where there is nothing to choose between."""
        require_prior(prior)
        if not len(candidates):
            return None
        rng = np.random.default_rng(seed)
        cells = _cells_with_candidates(table, candidates)
        offered = cells.row >= len(table)
        if not any(cells.swept) or not offered.any():
            return None
        surface = fit_surface(cells, prior)
        risk = _risk(surface, prior, made=~offered)
        rows = _shortlist(surface, np.flatnonzero(offered), rng)
        cell, settings = cells.cell[rows], cells.settings[rows]
        trunks, option = np.unique(
            candidates.trunk[cells.row[rows] - len(table)], return_inverse=True
        )
        covariance = _covariance_with_floors(surface)
        effects, heights = _effects(surface, covariance, cell, settings, rng)
        effects *= np.sqrt(sibling_weights(option) * (1 - risk[rows]))[:, None]
        home = np.zeros(len(trunks), dtype=np.int64)
        home[option] = cell
        numbers, listed = np.unique(candidates.trunk, return_inverse=True)
        scales = np.log(np.column_stack([targets.params, targets.tokens]))
        return cls(
            trunks=trunks,
            costs=np.bincount(listed, candidates.flops).astype(float)[
                np.searchsorted(numbers, trunks)
            ],
            heights=np.bincount(option, heights + FALL_HEIGHT * risk[rows]) / np.bincount(option),
            home=home,
            option=option,
            effects=effects,
            covariance=covariance,
            aims=_aims(surface, scales),
            cells=cells,
            rows=rows,
            targets=scales,
        )

    def plan(
        self, budget_flops: float, *, count: int | None = None, overhead: float = 0.0
    ) -> list[tuple[int, float]]:
        """Greedy picks, each with its cost. `overhead` per run favours fewer, larger runs."""
        doubt, picks, left = _Doubt(self), list[int](), budget_flops
        free, made, reaches = np.ones(len(self.costs), dtype=bool), self.cells.finished, False
        while len(picks) != count and (free := free & (self.costs <= left)).any():
            fresh = np.bincount(self.cells.cell, made)[self.home] == 0
            worth = np.bincount(self.option, doubt.gains()) / (self.costs + overhead) / (1 + fresh)
            usable = free & (self.costs * (1 + fresh) <= left)
            needed = usable if reaches else self._needed(made, usable)
            reaches = not needed.any() or reaches
            pool = next(mask for mask in (needed, usable, free) if mask.any())
            best = int(np.argmax(np.where(pool, worth, -np.inf)))
            if fresh[best]:
                rivals = free & (self.home == self.home[best])
                best = int(np.argmin(np.where(rivals, self.heights, np.inf)))
            else:
                for row in np.flatnonzero(self.option == best):
                    doubt.observe(int(row))
            picks.append(best)
            free[best], left = False, left - self.costs[best]
            made[self.rows[self.option == best]] = True
        return [(int(self.trunks[pick]), float(self.costs[pick])) for pick in picks]

    def _needed(self, made: Mask, usable: Mask) -> Mask:
        """The options that vary a setting in a direction of N and D where no cell has yet.

        They come first, since a fit refuses a target in a direction that it has not seen.
        """
        cells, cell = self.cells, self.cells.cell[self.rows]
        low, varied = cells.ranges(made)[0], cells.varied(made)
        varies = ~(np.abs(cells.settings[self.rows] - low[cell]) <= 2 * SAME_SETTING)
        helps = np.zeros(len(self.rows))
        for axis in np.flatnonzero(cells.swept):
            seen = cells.scales[varied[:, axis]]
            if off_span(seen, self.targets).max() >= SAME_LINE:
                helps += (off_span(seen, cells.scales) > 1.5 * NO_SPREAD)[cell] & varies[:, axis]
        score = np.zeros(len(self.costs))
        np.maximum.at(score, self.option, helps * usable[self.option])
        return np.asarray(score >= max(score.max(), 1))


class _Doubt:
    """Per draw, the posterior covariance as planned runs are added to it one by one."""

    def __init__(self, search: Search) -> None:
        self.effects, self.aims = search.effects, search.aims
        self.covariance = np.repeat(search.covariance[None], len(self.effects), axis=0)
        spread = self.effects @ search.covariance
        self.surprise = 1 + np.einsum("drp,drp->dr", spread, self.effects)  # of each row's loss
        self.pull = spread @ self.aims.T  # the covariance of each row's loss with the aims

    def gains(self) -> Floats:
        """Per row, the fall in expected regret if it were run."""
        return np.asarray((np.einsum("dra,dra->dr", self.pull, self.pull) / self.surprise).mean(0))

    def observe(self, row: int) -> None:
        news = self.covariance @ self.effects[:, row, :, None]
        news /= np.sqrt(self.surprise[:, row])[:, None, None]
        shared = self.effects @ news
        self.covariance -= news * news.mT
        self.surprise -= shared[..., 0] ** 2
        self.pull -= shared * (self.aims @ news).mT


def _cells_with_candidates(table: RunTable, candidates: RunTable) -> Cells:
    """The candidates come after the table's rows, as runs without a loss."""
    unrun = replace(candidates, loss=np.full(len(candidates), np.nan))
    cells = group_cells(join_tables(table, unrun))
    cells = cells.runs(cells.known)
    cells = cells.only(np.bincount(cells.cell) > 1)
    return thinned(cells, max_cells=MAX_CELLS // 3, spared=cells.row >= len(table))


def _covariance_with_floors(surface: Surface) -> Floats:
    """A cell's first run only finds its floor. Plan as if it were made; `plan` charges for it."""
    precision, cells = surface.precision.copy(), surface.cells
    fresh = surface.floor_index[np.bincount(cells.cell, cells.finished) == 0]
    precision[fresh, fresh] += 1 / surface.variance(np.array(FIRST_RUN_HEIGHT))
    return inverse(precision)


def _risk(surface: Surface, prior: str, made: Mask) -> Floats:
    cells = surface.cells
    at = surface.at[cells.cell]
    offset = np.nan_to_num(cells.settings - surface.valley.optimum(at))[:, BATCH]
    rates = np.nan_to_num(cells.settings[:, LR])
    return cliff_risk(fit_cliff(surface, prior, made), at, offset, rates) * cells.swept[LR]


def _shortlist(surface: Surface, rows: Ints, rng: np.random.Generator) -> Ints:
    """Whole trunks, drawn with a leaning towards each cell's lower ground."""
    if len(rows) <= MAX_CANDIDATES:
        return rows
    cells = surface.cells
    height = surface.excess(cells.cell[rows], cells.settings[rows])
    trunk = np.unique(cells.trunk[rows], return_inverse=True)[1]
    relative = height / (np.bincount(cells.cell[rows], height) + 1e-9)[cells.cell[rows]]
    order = np.bincount(trunk, relative) / np.bincount(trunk) * rng.uniform(size=trunk.max() + 1)
    return np.asarray(rows[order[trunk] <= np.sort(order[trunk])[MAX_CANDIDATES]])


def _effects(
    surface: Surface, covariance: Floats, cell: Ints, settings: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    moves = rng.normal(size=(DRAWS // 2, len(covariance))) @ np.linalg.cholesky(covariance).T
    effects, heights = [], []
    for move in (*moves, *-moves):
        drawn = replace(surface, unknowns=surface.unknowns + move)
        heights.append(drawn.excess(cell, settings))
        distances = drawn.valley.distances(drawn.at[cell], settings, drawn.shifts[cell])
        remoteness = ((distances * surface.cells.swept / TRUSTED_DISTANCE) ** 2).sum(axis=1)
        variance = drawn.variance(heights[-1]) * (1 + remoteness**2)
        effects.append(drawn.jacobian(cell, settings) / np.sqrt(variance)[:, None])
    return np.array(effects), np.mean(heights, axis=0)


def _aims(surface: Surface, targets: Floats) -> Floats:
    at = features(targets, surface.reference)
    along_ridge = np.eye(3)
    along_ridge[LR, BATCH] = -surface.valley.slope
    curvatures = np.einsum("ka,tk,kb->tab", along_ridge, surface.valley.curvature(at), along_ridge)
    regret = np.einsum("tab,ti,tj->aibj", curvatures, at, at).reshape(9, 9) / (2 * len(at))
    values, vectors = np.linalg.eigh(regret)
    kept = values > 1e-6 * values.max()
    aims = np.zeros((kept.sum(), len(surface.unknowns)))
    aims[:, OPTIMUM] = (vectors[:, kept] * np.sqrt(values[kept])).T
    return aims
