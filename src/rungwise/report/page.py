"""The shell that every report shares: plain data in, one offline HTML file out.

A section holds paragraphs (strings) and the blocks below. All text is escaped, and the page has
no script and loads nothing. Figures come from `rungwise.report.style.new_figure`.
"""

import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from rungwise.core.files import write_whole


@dataclass(frozen=True)
class Highlight:
    label: str
    value: str
    detail: str = ""
    tone: Literal["plain", "good", "bad"] = "plain"


@dataclass(frozen=True)
class Highlights:
    """A row of cards for the few numbers that matter most."""

    items: Sequence[Highlight]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    numeric: Sequence[int] = ()  # the columns that align right and never wrap


@dataclass(frozen=True)
class Figures:
    """Side by side as far as their sizes allow; on a phone, one above the other."""

    figures: Sequence[Figure]
    caption: str = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    text: str


Block = str | Highlights | Table | Figures | Bullets | Code


@dataclass(frozen=True)
class Section:
    """Left out of the page if it has no blocks."""

    title: str
    blocks: Sequence[Block]


def write_page(path: str | Path, title: str, subtitle: str, sections: Sequence[Section]) -> None:
    write_whole(Path(path), render_page(title, subtitle, sections).encode(errors="replace"))


def render_page(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rungwise.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    numbers = itertools.count(1)
    return environment.get_template("page.html").render(
        title=title,
        subtitle=subtitle,
        sections=[section for section in sections if section.blocks],
        kind=lambda block: type(block).__name__,
        svg=lambda figure: _inline_svg(figure, prefix=f"f{next(numbers)}-"),
        version=version("rungwise"),
    )


def _inline_svg(figure: Figure, *, prefix: str) -> Markup:
    """Ids get a prefix, since all the figures of a page share one namespace."""
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    drawing = buffer.getvalue().partition("<svg ")[2].partition(">")[2].strip()

    def compact(tag: re.Match[str]) -> str:
        text = re.sub(r'^<g id="[^"]*"', "<g", " ".join(tag[0].split()))
        text = re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}", text)
        return re.sub(r"(\d\.\d\d)\d+(?![^(]*\))", r"\1", text)  # transforms keep their digits

    # Only tags are touched: what lies between them is the user's text, already escaped.
    drawing = re.sub(r"(?<=>)\s+(?=<)", "", re.sub(r"<[^>]*>", compact, drawing))
    width, height = figure.get_size_inches() * 72
    names = (f"{ax.get_title('left')} {ax.get_ylabel()}, {ax.get_xlabel()}" for ax in figure.axes)
    label = escape(next(names, "").strip(" ,"))
    return Markup(
        f'<svg viewBox="0 0 {width:g} {height:g}" role="img" aria-label="{label}">{drawing}'
    )
