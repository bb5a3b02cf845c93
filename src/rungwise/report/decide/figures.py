"""The figures of the four questions."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import PurePath

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate
from rungwise.decide.comparison import Comparison
from rungwise.decide.curve import CurveFit, PredictedCurve
from rungwise.decide.decay import SHAPES, DecayAdvice
from rungwise.decide.downstream import TaskForecast
from rungwise.decide.sparsity import SparsityAdvice
from rungwise.decide.sparsity_law import SparsityLaw
from rungwise.fit.loss.cells import cluster
from rungwise.report import style
from rungwise.report.style import BLUE, MUTED, ORANGE, figure_style, log_axis, new_figure

_MOST_LABELS = 8


@figure_style()
def ladders(found: Comparison) -> Figure:
    figure, (axes,) = new_figure(style.THIRD)
    for variant, colour in zip(found.variants, cycle(style.PALETTE)):
        _, _, flops, loss = np.array(variant.cells).T
        axes.plot(flops, loss, "o", color=colour, markersize=3, label=variant.name[:20])
    axes.set(title="The ladders", ylabel="loss")
    log_axis(axes, "x", "FLOPs")
    _legend(axes)
    return figure


@figure_style()
def multipliers(found: Comparison) -> list[Figure]:
    figures = []
    for field, label in (
        ("by_size", "parameters"),
        ("by_tokens_per_param", "tokens per parameter"),
    ):
        figure, (axes,) = new_figure(style.THIRD)
        for variant, colour in list(zip(found.variants, cycle(style.PALETTE)))[1:]:
            levels = getattr(variant, field)
            _bars(axes, [one.at for one in levels], [one.multiplier for one in levels], colour)
        axes.axhline(1, color=BLUE, linewidth=1)
        axes.set(title=f"By {label}")
        log_axis(axes, "x", label, format_count if field == "by_size" else style.plain_number)
        log_axis(axes, "y", "compute multiplier")
        figures.append(figure)
    return figures


@figure_style()
def curves(fit: CurveFit, predicted: PredictedCurve | None) -> Figure:
    figure, (axes,) = new_figure()
    for curve, colour in zip(fit.curves, style.shades(len(fit.curves)), strict=True):
        axes.plot(curve.steps, curve.loss, ".", color=colour, markersize=2, alpha=0.6)
        fitted, name = fit.loss_and_slopes(curve)[0], PurePath(curve.name).name[:30]
        axes.plot(curve.steps, fitted, color=colour, linewidth=1, label=name)
    if predicted:
        rows = np.argsort(predicted.step)[:: len(predicted.step) // 500 + 1]
        step, loss, low, high = np.array(
            [predicted.step, predicted.loss, predicted.low, predicted.high]
        )[:, rows]
        axes.plot(step, loss, color=ORANGE, label="predicted")
        axes.fill_between(step, low, high, color=ORANGE, alpha=0.2, linewidth=0)
    top = max(np.quantile(curve.loss, 0.9) for curve in fit.curves)
    bottom = min(np.min(line.get_ydata()) for line in axes.lines)
    axes.set(title="Loss curves", xlabel="step", ylabel="loss")
    axes.set_ylim(bottom - 0.05 * (top - bottom), top)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: format_count(step)))
    _legend(axes)
    return figure


@figure_style()
def decays(advice: DecayAdvice) -> Figure:
    figure, (axes,) = new_figure()
    for shape, colour in zip(SHAPES, style.shades(len(SHAPES)), strict=True):
        points = [
            (o.steps / advice.steps, o.final_loss.value) for o in advice.options if o.shape == shape
        ]
        axes.plot(*zip(*points, strict=True), color=colour, label=shape)
    best = advice.recommended
    _bars(axes, [best.steps / advice.steps], [best.final_loss], ORANGE)
    axes.set(title="Decays", xlabel=f"share of {advice.steps:,} steps", ylabel="final loss")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)
    return figure


@figure_style()
def sparse_runs(law: SparsityLaw) -> Figure:
    figure, (axes,) = new_figure()
    size = cluster(law.cells.params, 0.1)
    for number, colour in enumerate(style.shades(size.max() + 1)):
        runs = law.cells.take(size == number)
        runs = runs.take(runs.tokens > runs.tokens.max() / 1.1)
        sparsity = np.geomspace(1, law.cells.extra["sparsity"].max(), 30)
        line = np.exp(law.log_loss(runs.params[:1], runs.tokens[:1], sparsity)[0])
        axes.plot(sparsity, line, color=colour, label=format_count(runs.params[0]))
        axes.plot(runs.extra["sparsity"], runs.loss, "o", color=colour, markersize=3)
    axes.set(title="Loss by active size", ylabel="loss")
    log_axis(axes, "x", "experts per active one", base=2)
    _legend(axes)
    return figure


@figure_style()
def sparse_options(advice: SparsityAdvice) -> Figure:
    figure, (axes,) = new_figure()
    _bars(axes, [o.sparsity for o in advice.options], [o.loss for o in advice.options], BLUE)
    _bars(axes, [advice.sparsity.value], [advice.loss], ORANGE)
    axes.set(title="The best model at each sparsity", ylabel="loss")
    log_axis(axes, "x", "experts per active one", base=2)
    return figure


@figure_style()
def task_sigmoid(task: TaskForecast, panels: int) -> Figure:
    figure, (axes,) = new_figure(style.panel_size(panels))
    axes.plot(*np.array(task.runs).T, "o", color=BLUE, markersize=3)
    if task.sigmoid:
        axes.plot(*np.array(task.sigmoid).T, color=BLUE, linewidth=1)
    if task.chance is not None:
        axes.axhline(task.chance, color=MUTED, linestyle="--", linewidth=1)
    if loss := task.task_loss:
        axes.axvspan(loss.low, loss.high, color=ORANGE, alpha=0.12, linewidth=0)
        if task.accuracy:
            _bars(axes, [loss.value], [task.accuracy], ORANGE)
    axes.set(title=task.task[:30], xlabel=task.metric[:30], ylabel="accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_xaxis()
    return figure


def _bars(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], colour: str) -> None:
    value, low, high = np.array([(one.value, one.low, one.high) for one in estimates]).T
    axes.errorbar(x, value, [value - low, high - value], fmt="o-", color=colour, elinewidth=0.8)


def _legend(axes: Axes) -> None:
    """With explicit labels: a name that starts with _ would otherwise be dropped."""
    lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    lines = [line for line in lines if line.get_label() != "_nolegend_"][-2 * _MOST_LABELS :]
    axes.legend(lines, [str(line.get_label()) for line in lines], ncols=1 + (len(lines) > 5))
