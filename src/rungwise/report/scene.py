"""What the figures of a table of runs share: its cells, names and colours, and the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimates
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import Cells, group_cells
from rungwise.fit.loss.cells import SAME_SIZE, cluster
from rungwise.fit.result import Fit
from rungwise.report.style import log_axis, plain_number, shades

MOST_SIZES = 6
LEGEND_ROW_INCHES = 0.15
PARAMS_WORDS = {
    "params": "parameters",
    "params_non_embedding": "non-embedding parameters",
    "active_params": "active parameters",
}


@dataclass(frozen=True)
class Quantity:
    title: str
    show: Callable[[float], str]
    tick: Callable[[float], str] = plain_number
    tick_base: int = 10


QUANTITIES = {
    "lr": Quantity("Learning rate", "{:.3g}".format),
    "batch_tokens": Quantity("Batch", format_count, format_count, 2),
    "weight_decay": Quantity("Weight decay", "{:.3g}".format),
    "loss": Quantity("Loss", "{:#.4g}".format),
}


@dataclass(frozen=True)
class Target:
    params: float
    tokens: float
    recipe: Estimates
    measured_loss: float | None = None


@dataclass(frozen=True)
class Scene:
    fit: Fit
    table: RunTable
    target: Target | None = None
    axis_labels: dict[str, str] = field(default_factory=dict)  # where more is known of a unit

    @cached_property
    def cells(self) -> Cells:
        return group_cells(self.table)

    @cached_property
    def runs(self) -> RunTable:
        """The table, with NaN as the loss of every run that the fit counts as diverged."""
        runs = self.table.take(self.cells.row)
        runs.loss[~self.cells.finished] = np.nan
        return runs

    @cached_property
    def sizes(self) -> Floats:
        distinct = np.unique(self.table.params)
        return distinct[np.unique(cluster(distinct, SAME_SIZE), return_index=True)[1]]

    def cell_runs(self, cell: int) -> RunTable:
        return self.runs.take(self.cells.cell == cell)

    def label(self, quantity: str) -> str:
        usual = QUANTITIES[quantity].title.lower() + " in tokens" * (quantity == "batch_tokens")
        return self.axis_labels.get(quantity, usual)

    def log_axis(self, axes: Axes, which: str, setting: str) -> None:
        quantity = QUANTITIES[setting]
        log_axis(axes, which, self.label(setting), quantity.tick, quantity.tick_base)

    def size_name(self, params: float) -> str:
        """The width where that tells the sizes apart, and otherwise the count."""
        widths = self.table.extra.get("width")
        if widths is not None and widths.dtype.kind in "iuf":
            distinct = np.unique(widths)
            if len(distinct) == len(self.sizes) and np.isfinite(distinct).all():
                return f"width {widths[np.abs(self.table.params - params).argmin()]:g}"
        return f"N = {format_count(params)}"

    def size_colours(self, params: ArrayLike) -> NDArray[np.str_]:
        """One size has one colour in every figure."""
        palette = np.array(shades(min(len(self.sizes), 24)))
        places = np.linspace(0, len(palette) - 1, len(self.sizes))
        picked = np.interp(np.log(params), np.log(self.sizes), places).round().astype(int)
        return np.asarray(palette[picked])


def spread(items: Sequence[Any] | NDArray[Any], most: int) -> list[Any]:
    """At most so many, evenly picked, with the first and the last.

    >>> spread(range(10), 4)
    [0, 3, 6, 9]
    """
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def legend_below(figure: Figure) -> None:
    """Each label once. The figure grows to hold it, so that neighbours keep equal plots."""
    entries = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    if not (once := {label: handle for handle, label in chain.from_iterable(entries)}):
        return
    entry_inches = 0.36 + 0.062 * np.quantile(list(map(len, once)), 0.75)
    rows = -(-len(once) // max(1, int(figure.get_figwidth() / entry_inches)))
    figure.legend(once.values(), once, loc="outside lower center", ncols=-(-len(once) // rows))
    figure.set_figheight(figure.get_figheight() + rows * LEGEND_ROW_INCHES)
