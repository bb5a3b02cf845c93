"""The figure of a sweep's training curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from rungwise.core.counts import format_count
from rungwise.core.runs import Floats
from rungwise.report import style
from rungwise.report.scene import legend_below
from rungwise.report.style import figure_style, log_axis, new_figure
from rungwise.report.training import TARGET, Curve

SMOOTHING = 0.05  # in ln tokens
SHOWN_FROM = 0.25  # of the shortest run: before that, the fall of the loss would hide the rest


@figure_style()
def curves_figure(curves: Sequence[Curve]) -> Figure:
    figure, (axes,) = new_figure((style.WIDE[0], 3.8))
    rungs = list(dict.fromkeys(curve.label for curve in curves if curve.label != TARGET))
    colours = {TARGET: style.ORANGE, **dict(zip(rungs, style.shades(len(rungs)), strict=True))}
    start = SHOWN_FROM * min(curve.tokens[-1] for curve in curves)
    for curve in curves:
        tokens, loss = _smoothed(curve, start)
        axes.plot(tokens, loss, lw=1.3, color=colours[curve.label], label=curve.label)
        axes.plot(tokens[-1:], loss[-1:], "o", ms=4, color=colours[curve.label])
    log_axis(axes, "x", "training tokens", format_count)
    axes.set_ylabel("training loss (nats per token)")
    legend_below(figure)
    return figure


def _smoothed(curve: Curve, start: float) -> tuple[Floats, Floats]:
    """Means over equal steps of the logarithmic axis, counted back from the curve's end."""
    tokens, loss = np.array([curve.tokens, curve.loss], dtype=float)
    shown = (tokens >= start) & (tokens > 0) & np.isfinite(loss)
    tokens, loss = tokens[shown], loss[shown]
    steps = np.ceil(np.log(tokens / curve.tokens[-1]) / SMOOTHING)
    _, pool, counts = np.unique(steps, return_inverse=True, return_counts=True)
    return np.bincount(pool, tokens) / counts, np.bincount(pool, loss) / counts
