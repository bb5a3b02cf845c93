"""Figures of the runs as measured: loss against one setting, and over rate and batch."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.ticker import MaxNLocator

from rungwise.core.counts import format_count
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import AXES, SAME_SETTING, Ints
from rungwise.fit.loss.cells import best_rows, cluster
from rungwise.report import style
from rungwise.report.scene import (
    MOST_SIZES,
    QUANTITIES,
    Scene,
    legend_below,
    spread,
)
from rungwise.report.style import Size, figure_style, new_figure

MOST_LENGTHS = 5
MOST_VALUES = 16  # of one setting; more are pooled
POOLED_RANGES = 9
MOST_FAINT_RUNS = 40
MOST_NUMBERED_TILES = 8  # along each side of a map
PERCENT_STEPS = (0, 0.25, 0.5, 1, 2, 4, 8)
_DIVERGED: dict[str, Any] = {
    "marker": "x",
    "ls": "",
    "ms": 5,
    "mew": 1.4,
    "color": style.RED,
    "label": "diverged",
}


def cells_varying(scene: Scene, *settings: str) -> list[list[int]]:
    """Per size, from short to long, some of the cells that vary these settings."""
    axes = [AXES.index(setting) for setting in settings]
    cells = scene.cells
    if not all(cells.swept[axis] for axis in axes):
        return []
    if settings == ("weight_decay",):
        varies = np.zeros(len(cells), bool)
        for cell in spread(np.flatnonzero(cells.spread()[:, axes[0]] > SAME_SETTING), 100):
            varies[cell] = len(np.unique(_decay_slice(scene.cell_runs(cell)).weight_decay)) > 1
    else:
        varies = np.all(cells.spread(with_diverged=True)[:, axes] > SAME_SETTING, axis=1)
    numbers = np.intersect1d(np.flatnonzero(varies), cells.cell[cells.finished])
    size = cells.scales[numbers, 0].round(6)
    return [
        spread(numbers[size == picked], MOST_LENGTHS)
        for picked in spread(np.unique(size), MOST_SIZES)
    ]


@figure_style()
def rung_figure(scene: Scene, cells: list[int], size: Size = style.HALF) -> Figure:
    """Loss against rate for one size, with a line per length."""
    figure, (axes,) = new_figure(size)
    series = [scene.cell_runs(cell) for cell in cells]
    for runs, colour in zip(series, style.blues(len(cells)), strict=True):
        _draw_profile(axes, runs, "lr", colour, format_count(runs.tokens.max()))
    _frame_profiles(axes, scene, series, "lr")
    rates = scene.runs.lr[scene.runs.lr > 0]
    axes.set_xlim(rates.min() / 1.2, rates.max() * 1.2)  # the same for every size
    axes.set_title(scene.size_name(series[0].params[0]).replace("width", "Width"))
    legend_below(figure)
    return figure


@figure_style()
def transfer_figure(scene: Scene, setting: str, size: Size = style.HALF) -> Figure:
    """Loss above the best against a setting, with a line per size at its longest length."""
    figure, (axes,) = new_figure(size)
    draw_transfer(axes, scene, setting)
    axes.set_title(f"{QUANTITIES[setting].title}, by size")
    legend_below(figure)
    return figure


def draw_transfer(axes: Axes, scene: Scene, setting: str) -> None:
    series = [scene.cell_runs(cells[-1]) for cells in cells_varying(scene, setting)]
    if setting == "weight_decay":
        series = list(map(_decay_slice, series))
    series = [replace(runs, loss=runs.loss / np.nanmin(runs.loss)) for runs in series]
    for runs in series:
        params = runs.params[0]
        _draw_profile(axes, runs, setting, scene.size_colours([params])[0], scene.size_name(params))
    if scene.target and (chosen := getattr(scene.target.recipe, setting)):
        axes.axvspan(chosen.low, chosen.high, color=style.ORANGE, alpha=0.1, lw=0)
        axes.axvline(chosen.value, color=style.ORANGE, lw=1.2, label="recommended")
    _frame_profiles(axes, scene, series, setting)
    axes.set_ylabel("loss above the size's best")
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda ratio, _: f"{round(100 * ratio - 100, 4) + 0:g}%")


def _pooled(values: Floats) -> Ints:
    """A grid's own values, or a few equal ranges for a random search."""
    pool = cluster(values, SAME_SETTING)
    if pool.max() < MOST_VALUES:
        return pool
    edges = np.geomspace(values.min(), values.max(), POOLED_RANGES + 1)[1:-1]
    return np.unique(np.digitize(values, edges), return_inverse=True)[1]


def _known(runs: RunTable, *settings: str) -> RunTable:
    return runs.take(np.all([getattr(runs, setting) > 0 for setting in settings], axis=0))


def _decay_slice(runs: RunTable) -> RunTable:
    """The runs at the rate and batch where the most decays were tried."""
    runs = _known(runs, "weight_decay")
    if not np.isfinite(runs.loss).any():
        return runs.take(np.zeros(len(runs), bool))
    rate, batch = (_pooled(np.nan_to_num(held, nan=1)) for held in (runs.lr, runs.batch_tokens))
    place = rate * (batch.max() + 1) + batch
    tried = np.bincount(place[best_rows([place, _pooled(runs.weight_decay)], runs.loss)])
    best = np.lexsort((runs.loss, -tried[place], np.isnan(runs.loss)))[0]
    return runs.take(place == place[best])


def _draw_profile(axes: Axes, runs: RunTable, setting: str, colour: str, label: str) -> None:
    runs = _known(runs, setting)
    if not np.isfinite(runs.loss).any():
        return
    values = getattr(runs, setting)
    best = best_rows([_pooled(values)], runs.loss)
    if len(runs) <= MOST_FAINT_RUNS:
        axes.plot(values, runs.loss, "o", ms=3, mew=0, color=colour, alpha=0.3)
    axes.plot(values[best], runs.loss[best], "o-", ms=3.5, lw=1.4, color=colour, label=label)
    lowest = np.nanargmin(runs.loss)
    axes.plot(values[lowest], runs.loss[lowest], "o", ms=8, mfc="none", mew=1, color=colour)


def _frame_profiles(axes: Axes, scene: Scene, series: list[RunTable], setting: str) -> None:
    """Show the valleys and cut off the walls. Diverged runs sit along the top."""
    floors = [np.nanmin(runs.loss) for runs in series]
    bottom, highest = min(floors), max(floors)
    tallest = max(np.nanmax(runs.loss) for runs in series)
    top = min(tallest, highest + max(0.5 * (highest - bottom), 0.04 * highest))
    margin = 0.07 * (top - bottom) or 0.01 * top
    if len(fallen := _diverged_values(series, setting)):
        axes.plot(fallen, np.full(len(fallen), top + margin), **_DIVERGED)
        top += margin
    scene.log_axis(axes, "x", setting)
    axes.set(ylim=(bottom - margin, top + margin), ylabel=scene.label("loss"))


def _diverged_values(series: list[RunTable], setting: str) -> Floats:
    """Rates at which any run diverged. Another setting is blamed only where every run did."""
    known = [_known(runs, setting) for runs in series]
    values = np.concatenate([getattr(runs, setting) for runs in known])
    fell = np.isnan(np.concatenate([runs.loss for runs in known]))
    if not fell.any():
        return np.empty(0)
    pool = _pooled(values)
    if setting != "lr":
        fell &= ~np.isin(pool, pool[~fell])
    return np.asarray(values[fell][np.unique(pool[fell], return_index=True)[1]])


@figure_style()
def map_figures(scene: Scene, cells: list[int]) -> list[Figure]:
    """Per cell, the loss above its best, as a tile for each rate and batch that was tried."""
    if not cells:
        return []
    mapped = _known(scene.runs.take(np.isin(scene.cells.cell, cells)), "lr", "batch_tokens")
    numbered = (
        max(_pooled(mapped.lr).max(), _pooled(mapped.batch_tokens).max()) < MOST_NUMBERED_TILES
    )
    panels = [new_figure(style.panel_size(len(cells))) for _ in cells]
    for cell, (_, (axes,)) in zip(cells, panels, strict=True):
        _draw_map(
            axes, scene, _known(scene.cell_runs(cell), "lr", "batch_tokens"), numbered=numbered
        )
    # One frame for all, so that the eye can follow the best run from map to map.
    frames = np.array([[axes.get_xlim(), axes.get_ylim()] for _, (axes,) in panels])
    lows, highs = frames.min(axis=(0, 2)), frames.max(axis=(0, 2))
    for _, (axes,) in panels:
        axes.set(xlim=(lows[0], highs[0]), ylim=(lows[1], highs[1]))
    return [figure for figure, _ in panels]


def _draw_map(axes: Axes, scene: Scene, runs: RunTable, *, numbered: bool) -> None:
    column, row = _pooled(runs.lr), _pooled(runs.batch_tokens)
    best = best_rows([column, row], runs.loss)
    (left, right), (low, high) = _tile_edges(runs.lr, column), _tile_edges(runs.batch_tokens, row)
    corners = np.transpose([[left, right, right, left], [low, low, high, high]])[best]
    x, y = np.sqrt(corners[:, 0] * corners[:, 2]).T
    percent = 100 * (runs.loss[best] / np.fmin.reduce(runs.loss) - 1)
    tiles = _draw_tiles(axes, corners, percent)
    axes.plot(x[np.isnan(percent)], y[np.isnan(percent)], **_DIVERGED)
    if numbered:
        for at_x, at_y, above in np.column_stack([x, y, percent])[np.isfinite(percent)]:
            ink = "white" if above < 1 else style.INK
            text = f"{above:.{int(above < 9.95)}f}" if above else "best"
            axes.text(at_x, at_y, text, ha="center", va="center", size=7.5, color=ink)
    else:
        axes.figure.colorbar(tiles, format="%g%%", aspect=25, pad=0.02).outline.set_visible(False)
    scene.log_axis(axes, "x", "lr")
    scene.log_axis(axes, "y", "batch_tokens")
    axes.set(xlim=(left.min(), right.max()), ylim=(low.min(), high.max()))
    axes.grid(visible=False)
    name = scene.size_name(runs.params[0]).replace("width", "Width")
    axes.set_title(f"{name}, {format_count(runs.tokens.max())} tokens")


def _draw_tiles(axes: Axes, corners: Floats, percent: Floats) -> PolyCollection:
    colours = ListedColormap(colormaps["Blues_r"](np.linspace(0.08, 0.88, len(PERCENT_STEPS))))
    tiles = PolyCollection(
        list(corners),
        array=percent,
        cmap=colours.with_extremes(bad="#fcecec"),
        norm=BoundaryNorm(PERCENT_STEPS, colours.N, extend="max"),
        edgecolors="white",
        linewidths=0.6,
    )
    axes.add_collection(tiles)
    outline = corners[np.argsort(percent)[0]]
    axes.add_patch(Polygon(outline, fill=False, ec=style.ORANGE, lw=2, zorder=3, clip_on=False))
    return tiles


def _tile_edges(values: Floats, pool: Ints) -> tuple[Floats, Floats]:
    """Per run. Tiles meet halfway, but leave a gap where a step of the grid was skipped."""
    centres = np.bincount(pool, np.log(values)) / np.bincount(pool)
    gaps = np.diff(centres)
    usual = np.median(gaps) if len(gaps) else np.log(2)
    reach = np.minimum([usual, *gaps, usual], max(usual, np.log(2))) / 2
    return np.exp(centres - reach[:-1])[pool], np.exp(centres + reach[1:])[pool]
