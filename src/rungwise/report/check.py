"""The picture and the page of a coordinate check."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rungwise.core.check import QUANTITIES, CheckResult, Trend
from rungwise.report.page import Bullets, Figures, Highlight, Highlights, Section, Table, write_page
from rungwise.report.schedule import save_figure
from rungwise.report.style import BLUE, MUTED, RED, WIDE, figure_style, log_axis, new_figure


@figure_style()
def check_figure(result: CheckResult) -> Figure:
    """A line per layer, relative to the smallest model: a row per quantity, a column per size."""
    panels = result.panels()
    axes_shown = list(dict.fromkeys(axis for axis, _ in panels))
    figure, grid = new_figure((WIDE[0], 5.4), rows=2, columns=len(axes_shown))
    for (axis, quantity), trends in panels.items():
        axes = grid[len(axes_shown) * (quantity == "update") + axes_shown.index(axis)]
        _draw(axes, [trend for trend in trends if trend.slope is not None])
        log_axis(axes, "x", axis.replace("_", " "), base=2)
        log_axis(axes, "y", "relative to the smallest" * (axis == axes_shown[0]), base=2)
        axes.set_title(QUANTITIES[quantity])
    keys = [Line2D([], [], color=color) for color in (BLUE, RED)]
    figure.legend(keys, ("a layer in range", "at fault"), loc="outside lower center", ncols=2)
    figure.suptitle(f"{result.verdict.upper()}: {result.parametrization}", fontweight="bold")
    return figure


def _draw(axes: Axes, trends: list[Trend]) -> None:
    axes.axhline(1, color=MUTED, linewidth=0.8, linestyle=":")
    shown = [0.25, 4.0]
    for trend in trends:
        values = [value for value in trend.values if value]
        relative = [value / values[0] for value in values]
        color = RED if trend.cause else BLUE
        axes.plot(trend.sizes, relative, color=color, alpha=0.55, linewidth=1.1, marker=".")
        shown += relative
    axes.set_ylim(min(shown) / 1.2, max(shown) * 1.2)


def save_check(result: CheckResult, path: str | Path) -> None:
    """A page for .html; else the picture alone."""
    figure = check_figure(result)
    if Path(path).suffix.lower() != ".html":
        save_figure(figure, path)
        return
    setting = f"{result.parametrization}, {result.optimizer}"
    verdict = Highlight("Verdict", result.verdict, setting, "good" if result.passed else "bad")
    rows = [
        (
            trend.layer,
            trend.axis.replace("_", " "),
            QUANTITIES[trend.quantity],
            "none" if trend.slope is None else f"{trend.slope:+.2f}",
            "{:+.2f} to {:+.2f}".format(*trend.allowed),
            "fault" if trend.cause else "",
        )
        for trend in sorted(result.trends, key=lambda trend: trend.cause is None)
    ]
    header = "Layer", "Over", "Measured", "Slope", "Allowed", ""
    caption = "Logits, attention logits and residual branches rightly start smaller as they grow."
    sections = [
        Section("Result", [Highlights([verdict]), Figures([figure], caption)]),
        Section("Faults", [Bullets(result.faults)] if result.faults else []),
        Section("Caveats", [Bullets(result.caveats)]),
        Section("Slopes", [Table(header, rows, "Of log value on log size.", numeric=(3, 4))]),
    ]
    write_page(path, "Coordinate check", result.model, sections)
