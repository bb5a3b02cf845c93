"""The look that all figures share. Decorate a figure's function with `@figure_style()`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

INK = "#1c2430"
MUTED = "#667085"
FAINT = "#c9ced6"
BLUE = "#1f5fa8"  # what was measured or fitted
ORANGE = "#d9640a"  # what is recommended or predicted
GREEN = "#12805c"
RED = "#c0262d"  # what diverged
PALETTE = (BLUE, ORANGE, GREEN, "#8250b5", "#b58a00", "#0e8fa3", "#c2477f", MUTED)

Size = tuple[float, float]

# Sizes in inches at which text matches the page's: a full row, half of one, a third of one.
WIDE = (8.4, 3.4)
HALF = (4.2, 3.2)
THIRD = (3.0, 2.6)

_SETTINGS: dict[str, Any] = {
    "text.parse_math": False,  # a $ in a user's label is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "rungwise",  # the same input gives the same bytes
    "savefig.dpi": 200,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": INK,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": MUTED,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef2",
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.handlelength": 1.4,
    "legend.labelspacing": 0.3,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.5,
    **{f"{axis}tick.color": FAINT for axis in "xy"},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
    **{f"{axis}tick.labelsize": 8 for axis in "xy"},
}


@contextmanager
def figure_style() -> Iterator[None]:
    """The report's settings, whatever the user's matplotlibrc says. Also works as a decorator."""
    with matplotlib.style.context(_SETTINGS, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        yield


class _StyledFigure(Figure):
    def savefig(self, *args: Any, **options: Any) -> None:
        # Tick labels are made while drawing, so the style has to hold then too.
        with figure_style():
            super().savefig(*args, **options)


def new_figure(
    size: Size = HALF, *, rows: int = 1, columns: int = 1, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """A figure that needs no pyplot, and its axes row by row."""
    figure = _StyledFigure(figsize=size, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)


def panel_size(count: int) -> Size:
    """The size at which so many figures fill their rows best."""
    return HALF if count in (1, 2, 4) else THIRD


def shades(count: int) -> list[str]:
    """Colours for an ordered series, from light for the smallest to dark for the largest."""
    if count == 1:
        return [BLUE]
    return [colors.to_hex(rgba) for rgba in colormaps["viridis"](np.linspace(0.76, 0.06, count))]


def blues(count: int) -> list[str]:
    """The same in one hue, for a second kind of series on the same page."""
    levels = np.linspace(0.98, 0.42, count)[::-1]
    return [colors.to_hex(rgba) for rgba in colormaps["Blues"](levels)]


def plain_number(value: float) -> str:
    """Three significant digits, with a short exponent where that is easier to read.

    >>> plain_number(0.0156), plain_number(0.00025), plain_number(5.76e23), plain_number(1500)
    ('0.0156', '2.5e-4', '5.76e23', '1,500')
    """
    if value == 0 or 1e-3 <= abs(value) < 1e5 or not np.isfinite(value):
        return f"{float(f'{value:.3g}'):,g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def log_axis(
    axes: Axes, which: str, label: str, show: Callable[[float], str] = plain_number, base: int = 10
) -> None:
    """Make "x" or "y" logarithmic, with a few round ticks whatever its range."""
    axes.set(**{f"{which}scale": "log", f"{which}label": label})
    axis: Axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(_RoundTicks(base))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: show(value)))
    axis.set_minor_locator(ticker.NullLocator())


class _RoundTicks(ticker.LogLocator):
    def __init__(self, base: int) -> None:
        super().__init__(base)
        self._radix = base

    def tick_values(self, vmin: float, vmax: float) -> Any:
        # matplotlib counts room for short labels; these are longer, and unevenly spaced.
        most = int(np.clip(0.85 * self.axis.get_tick_space(), 3, 7)) if self.axis else 6
        low, high = np.log(sorted((vmin, vmax))) / np.log(self._radix)
        powers = float(self._radix) ** np.arange(np.floor(low), np.ceil(high) + 1)
        for multiples in ((1, 2, 5), (1, 3), (1,)) if self._radix == 10 else ((1,),):
            ticks = np.outer(powers, multiples).ravel()
            ticks = ticks[(ticks >= min(vmin, vmax)) & (ticks <= max(vmin, vmax))]
            if len(ticks) <= most:
                break
        if len(ticks) < min(3, most - 1) and high - low < (0.8 if self._radix == 10 else 2):
            return [
                tick
                for tick in ticker.MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(vmin, vmax)
                if tick > 0
            ]
        return ticks[:: -(-len(ticks) // most)]
