"""What a set of (N, D) cells can support, and which runs would extend it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.cells import cluster

FEWEST_CELLS = 3
FEWEST_CELLS_FOR_A_SURFACE = 5
FEWEST_LEVELS = 3  # sizes or lengths, to see a curve bend
_DISTINCT_LEVEL = 0.15
_LINE_WIDTH = 0.25  # in ln units, across the line
_LINE_WIDENING = 0.03  # per ln unit along the line, since its direction is measured too


def describe_run(params: float, tokens: float) -> str:
    return f"{format_count(params)} parameters on {format_count(tokens)} tokens"


@dataclass(frozen=True)
class Design:
    cells: RunTable

    @cached_property
    def points(self) -> Floats:
        return np.log([self.cells.params, self.cells.tokens]).T

    @cached_property
    def size_count(self) -> int:
        return int(cluster(self.cells.params, _DISTINCT_LEVEL).max()) + 1

    @cached_property
    def length_count(self) -> int:
        return int(cluster(self.cells.tokens, _DISTINCT_LEVEL).max()) + 1

    @cached_property
    def _axes(self) -> Floats:
        """Unit vectors along and across the cells' main direction."""
        return np.linalg.svd(self.points - self.points.mean(axis=0), full_matrices=False)[2]

    @cached_property
    def is_line(self) -> bool:
        return bool(np.ptp(self.points @ self._axes[1]) < _LINE_WIDTH)

    @property
    def largest(self) -> tuple[float, float]:
        row = int(self.points.sum(axis=1).argmax())
        return float(self.cells.params[row]), float(self.cells.tokens[row])

    def reach(self, runs: RunTable) -> Floats:
        """E-folds of N and D by which each run lies outside the cells; 0 among them."""
        offsets = np.log([runs.params, runs.tokens]).T[:, None] - self.points
        above = np.maximum(offsets, 0).sum(axis=2).min(axis=1)
        below = np.maximum(-offsets, 0).sum(axis=2).min(axis=1)
        return np.asarray(above + below)

    def gap(self) -> str | None:
        """Why size and data cannot both be extrapolated, with the runs to add."""
        params, tokens = self.largest
        if self.size_count == 1:
            more = f"{describe_run(params / 4, tokens)} and {describe_run(params / 2, tokens)}"
            return f"All runs have one model size, so the effect of size is unknown. Add {more}."
        if self.length_count == 1:
            more = f"{describe_run(params, tokens / 4)} and {describe_run(params, tokens / 2)}"
            return f"All runs have one length, so the effect of data is unknown. Add {more}."
        if self.is_line:
            return f"{self._describe_line()} cannot separate size from data. {self._off_line()}"
        if self.size_count < FEWEST_LEVELS:
            more = describe_run(2 * self.cells.params.max(), tokens)
            return f"Two model sizes cannot show how the gain from size fades. Add {more}."
        if self.length_count < FEWEST_LEVELS:
            more = describe_run(params, 2 * self.cells.tokens.max())
            return f"Two run lengths cannot show how the gain from data fades. Add {more}."
        if len(self.cells) < FEWEST_CELLS_FOR_A_SURFACE:
            return f"{len(self.cells)} runs are too few for a law in N and D. {self._off_line()}"
        return None

    def refusal(self, params: float, tokens: float) -> str | None:
        """Why the loss of this run cannot be predicted, if it cannot."""
        gap = self.gap()
        if gap is None:
            return None
        point = np.log([params, tokens])
        outside = np.maximum(self.points.min(axis=0) - point, point - self.points.max(axis=0))
        fixed = np.array([self.size_count, self.length_count]) < FEWEST_LEVELS
        supported = not (outside[fixed] > _DISTINCT_LEVEL).any()
        if self.is_line:
            along, across = np.abs(self._axes @ (point - self.points.mean(axis=0)))
            supported &= bool(across < _LINE_WIDTH + _LINE_WIDENING * along)
        elif len(self.cells) < FEWEST_CELLS_FOR_A_SURFACE:
            supported &= bool(outside.max() <= _DISTINCT_LEVEL)
        if not supported:
            return gap
        span = np.ptp(self.points, axis=0).sum()
        if len(self.cells) < FEWEST_CELLS_FOR_A_SURFACE and np.maximum(outside, 0).sum() > 2 * span:
            between = describe_run(*np.sqrt(np.multiply(self.largest, [params, tokens])))
            return f"{len(self.cells)} runs cannot be extrapolated this far. Add {between}."
        return None

    def _describe_line(self) -> str:
        ratios = self.cells.tokens / self.cells.params
        if ratios.max() < 1.5 * ratios.min():
            return f"Runs at one ratio, about {np.median(ratios):.3g} tokens per parameter,"
        return "Runs whose length follows from their size"

    def _off_line(self) -> str:
        row = np.argsort(self.points[:, 0])[(len(self.cells) - 1) // 2]
        params, tokens = self.cells.params[row], self.cells.tokens[row]
        return f"Add {describe_run(params, tokens / 3)} and {describe_run(params, tokens * 4)}."
