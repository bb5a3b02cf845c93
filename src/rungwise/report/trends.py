"""Figures of the fitted laws: from the measured cells out to the target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.critical_batch import CriticalBatch
from rungwise.fit.loss import LossFit
from rungwise.fit.loss.cells import SAME_SIZE, best_cells, cluster
from rungwise.fit.loss.frontier import SAME_BUDGET
from rungwise.fit.recommend import recommend
from rungwise.report import style
from rungwise.report.landscape import draw_transfer
from rungwise.report.scene import (
    MOST_SIZES,
    QUANTITIES,
    Scene,
    legend_below,
    spread,
)
from rungwise.report.style import Size, figure_style, log_axis, new_figure, plain_number

MOST_POINTS = 300
MOST_ERROR_BARS = 40
SIDE_BY_SIDE = 1.03  # keeps the bars of sizes that share a length apart
MOST_BUDGETS = 8
FEWEST_SIZES_PER_BUDGET = 4
REACH_WITHOUT_TARGET = 4.0  # in size and in tokens
_MARK: dict[str, Any] = {"ls": "", "mec": "white", "mew": 0.6, "zorder": 6}
_TARGET = {**_MARK, "marker": "D", "ms": 6.5, "color": style.ORANGE}
_MEASURED = {**_MARK, "marker": "*", "ms": 12, "color": style.INK}


def has_trend(scene: Scene, quantity: str) -> bool:
    return len(_measured(scene, quantity)) > 0


@figure_style()
def trend_figure(scene: Scene, quantity: str, size: Size = style.HALF) -> Figure:
    """One of `QUANTITIES` against tokens, with a band for the target's size."""
    figure, (axes,) = new_figure(size)
    _draw_trend(axes, scene, quantity)
    axes.set_title(QUANTITIES[quantity].title)
    legend_below(figure)
    return figure


@figure_style()
def overview_figure(scene: Scene) -> Figure:
    """A sweep in one picture: the best rate across sizes, and the loss out to the target.

    Needs runs that vary the rate, and a loss law.
    """
    figure, (left, right) = new_figure((style.WIDE[0], 3.7), columns=2)
    draw_transfer(left, scene, "lr")
    left.set_title("Small runs choose the rate")
    _draw_trend(right, scene, "loss")
    right.set_title("and predict the target's loss")
    legend_below(figure)
    return figure


@figure_style()
def critical_batch_figure(critical: CriticalBatch, furthest_tokens: float, size: Size) -> Figure:
    figure, (axes,) = new_figure(size)
    levels = spread(critical.measured, MOST_ERROR_BARS)
    tokens = np.array([level.least_tokens for level in levels])
    value, low, high = _columns([level.batch_tokens for level in levels])
    axes.vlines(tokens, low, high, color=style.BLUE, lw=0.9, alpha=0.4)
    axes.plot(tokens, value, "o", ms=4, mew=0, label="one size at one loss")
    lengths = np.geomspace(tokens.min() / 1.15, max(tokens.max() * 1.15, furthest_tokens), 16)
    _draw_estimates(axes, lengths, _columns(list(map(critical.predict, lengths))), "fitted")
    log_axis(axes, "x", "tokens needed at a small batch", format_count)
    log_axis(axes, "y", "batch in tokens", format_count, 2)
    axes.set_title("Critical batch")
    legend_below(figure)
    return figure


def _draw_estimates(axes: Axes, x: Floats, columns: Floats, label: str) -> None:
    value, low, high = columns
    if np.isfinite(value).any():
        axes.fill_between(x, low, high, color=style.ORANGE, alpha=0.13, lw=0)
        axes.plot(x, value, "--", lw=1.4, color=style.ORANGE, zorder=4, label=label)


def _loss_cells(scene: Scene, law: LossFit) -> RunTable:
    if law.frontier:  # its cells are the optima that it read off, and not runs
        return best_cells(scene.runs.take(np.isfinite(scene.runs.loss)))
    params, tokens, loss = np.array([(c.params, c.tokens, c.loss) for c in law.cells]).T
    return RunTable.of(params=params, tokens=tokens, loss=loss)


def _measured(scene: Scene, quantity: str) -> Floats:
    """A row per cell: N, D, the value, and the two ends of its interval."""
    if quantity == "loss":
        if not scene.fit.loss:
            return np.empty((0, 5))
        runs = _loss_cells(scene, scene.fit.loss)
        return np.column_stack([runs.params, runs.tokens, runs.loss, runs.loss, runs.loss])
    rows = [
        (cell.params, cell.tokens, found.value, found.low, found.high)
        for cell in (scene.fit.optima.cells if scene.fit.optima else ())
        if (found := getattr(cell, quantity))
    ]
    return np.reshape(rows, (-1, 5))


def _columns(estimates: Sequence[Estimate | None]) -> Floats:
    """Value, low and high; NaN where the fit gives no answer."""
    return np.array([(e.value, e.low, e.high) if e else (np.nan,) * 3 for e in estimates]).T


def _predicted(scene: Scene, quantity: str, params: float | Floats, tokens: Floats) -> Floats:
    scales = np.broadcast(params, tokens)
    if quantity == "loss" and scene.fit.loss:
        return _columns([scene.fit.loss.predict(*scale) for scale in scales])
    law = scene.fit.optima
    return _columns([getattr(recommend(law, *at), quantity) if law else None for at in scales])


def _draw_trend(axes: Axes, scene: Scene, quantity: str) -> None:
    measured = _measured(scene, quantity)
    params, tokens, value, low, high = np.array(spread(measured, MOST_POINTS)).T
    colours = scene.size_colours(params)
    if quantity != "loss" and len(params) <= MOST_ERROR_BARS:
        rank = cluster(params, SAME_SIZE)
        tokens = tokens * SIDE_BY_SIDE ** (rank - rank.max() / 2)
        axes.vlines(tokens, low, high, colors=list(colours), lw=0.9, alpha=0.55)
    _draw_points(axes, tokens, value, colours)
    size = cluster(measured[:, 0], SAME_SIZE)
    for picked in spread(range(size.max() + 1), MOST_SIZES):
        own_params, own_tokens = measured[size == picked, :2].T
        lengths = np.geomspace(
            own_tokens.min() / 1.15, own_tokens.max() * 1.15, 7 if quantity == "loss" else 2
        )
        line = _predicted(scene, quantity, own_params[0], lengths)[0]
        colour, name = scene.size_colours(own_params)[0], scene.size_name(own_params[0])
        axes.plot(lengths, line, lw=1.1, color=colour, label=name)
    _draw_band(axes, scene, quantity, measured)
    log_axis(axes, "x", "training tokens", format_count)
    if quantity == "loss":
        _frame_losses(axes, scene, value)
    else:
        scene.log_axis(axes, "y", quantity)
        middle = np.sqrt(axes.dataLim.y0 * axes.dataLim.y1)  # a flat law should look flat
        axes.update_datalim([(tokens[0], middle / 2), (tokens[0], middle * 2)])
        axes.autoscale_view()


def _frame_losses(axes: Axes, scene: Scene, losses: Floats) -> None:
    """A few very poor cells must not flatten the rest. The frame says how many it cuts off."""
    axes.set_ylabel(scene.label("loss"))
    bottom, usual = axes.dataLim.y0, np.quantile(losses, 0.9, method="higher")
    if cut := int((losses > (top := usual + 0.5 * (usual - bottom))).sum()):
        axes.set_ylim(bottom - 0.05 * (top - bottom), top)
        axes.set_title(f"{cut} more above", loc="right", size=8, weight="normal", color=style.MUTED)


def _draw_points(axes: Axes, x: Floats, y: Floats, colours: NDArray[np.str_]) -> None:
    for colour in np.unique(colours):
        own = np.equal(colours, colour)
        axes.plot(x[own], y[own], "o", ms=5 if len(x) < 60 else 3.2, mew=0, color=colour, zorder=3)


def _draw_band(axes: Axes, scene: Scene, quantity: str, measured: Floats) -> None:
    """For the target's size. Runs that cannot separate N from D get a band along their own line."""
    target, by_compute = scene.target, measured[np.argsort(measured[:, 0] * measured[:, 1]), :2]
    end = (target.params, target.tokens) if target else by_compute[-1] * REACH_WITHOUT_TARGET
    lengths = [measured[:, 1].min(), measured[:, 1].max(), end[1]]
    tokens = np.geomspace(min(lengths), max(lengths), 16 if quantity == "loss" else 6)
    band, label = _predicted(scene, quantity, end[0], tokens), f"N = {format_count(end[0])}"
    if np.isnan(band[0]).mean() > 0.5:
        params, tokens = np.geomspace(by_compute[0], end, 16).T
        band, label = _predicted(scene, quantity, params, tokens), "N growing with D"
    elif target:
        label = "target's size"
    _draw_estimates(axes, tokens, band, label)
    if target and (estimate := getattr(target.recipe, quantity)):
        axes.vlines(target.tokens, estimate.low, estimate.high, color=style.ORANGE, lw=1.3)
        label = "predicted" if quantity == "loss" else "recipe"
        axes.plot(target.tokens, estimate.value, label=label, **_TARGET)
    if target and target.measured_loss and quantity == "loss":
        axes.plot(target.tokens, target.measured_loss, label="measured", **_MEASURED)


@figure_style()
def frontier_figures(scene: Scene) -> list[Figure]:
    """Against compute: the least loss, and the best size. Empty where the runs cannot tell."""
    if not (law := scene.fit.loss):
        return []
    runs = _loss_cells(scene, law)
    runs = runs.take(np.array(spread(np.argsort(runs.params * runs.tokens), MOST_POINTS)))
    flops, target = 6 * runs.params * runs.tokens, scene.target
    furthest = 6 * target.params * target.tokens if target else flops[-1] * REACH_WITHOUT_TARGET**2
    budgets = np.geomspace(flops[0], max(furthest, flops[-1]), 20)
    splits = [law.compute_optimal(budget) for budget in budgets]
    if not any(splits):
        return []
    figures = []
    for name, title in (("loss", "Least loss for a budget"), ("params", "Best size for a budget")):
        figure, (axes,) = new_figure()
        _draw_points(axes, flops, getattr(runs, name), scene.size_colours(runs.params))
        for size in spread(np.unique(runs.params), 3):
            colour = scene.size_colours([size])[0]
            axes.plot([], [], "o", mew=0, color=colour, label=scene.size_name(size))
        best = _columns([getattr(split, name, None) for split in splits])
        _draw_estimates(axes, budgets, best, "compute-optimal")
        log_axis(axes, "x", "training FLOPs (6ND)")
        if target and target.recipe.loss:
            height = target.params if name == "params" else target.recipe.loss.value
            axes.plot(furthest, height, label="target", **_TARGET)
        if name == "loss":
            _frame_losses(axes, scene, runs.loss)
        else:
            log_axis(axes, "y", "size N", format_count)
        axes.set_title(title)
        legend_below(figure)
        figures.append(figure)
    return figures


@figure_style()
def isoflop_figure(scene: Scene) -> Figure | None:
    """Loss against size at equal compute. None unless runs of several sizes share budgets."""
    runs = best_cells(scene.runs.take(np.isfinite(scene.runs.loss) & (scene.runs.flops > 0)))
    budget = cluster(runs.flops, SAME_BUDGET)
    counts = np.bincount(budget)
    shared = np.flatnonzero(counts >= max(FEWEST_SIZES_PER_BUDGET, counts.max(initial=0) / 3))
    if not scene.fit.loss or len(shared) < 2:
        return None
    figure, (axes,) = new_figure()
    shown = spread(shared, MOST_BUDGETS)
    for picked, colour in zip(shown, style.blues(len(shown)), strict=True):
        own = runs.take(np.array(spread(np.flatnonzero(budget == picked), 30)))
        label = plain_number(float(f"{np.median(own.flops):.2g}"))
        axes.plot(own.params, own.loss, "o", ms=3.5, mew=0, color=colour, label=label)
        # The table's FLOPs may count more than 6ND, by a share that changes with size.
        own = own.take(np.argsort(own.params))
        counted = own.flops / (own.params * own.tokens)
        sizes = np.geomspace(own.params[0], own.params[-1], 40)
        factors = np.exp(np.interp(np.log(sizes), np.log(own.params), np.log(counted)))
        line = _predicted(scene, "loss", sizes, np.median(own.flops) / (factors * sizes))[0]
        axes.plot(sizes, line, lw=1.1, color=colour)
        if 0 < (best := int(np.argmin(line))) < len(sizes) - 1:
            axes.plot(sizes[best], line[best], "D", ms=4, color=style.ORANGE, zorder=4)
    log_axis(axes, "x", "size N", format_count)
    _frame_losses(axes, scene, runs.loss[np.isin(budget, shown)])
    axes.set_title("Loss at equal FLOPs")
    legend_below(figure)
    return figure
