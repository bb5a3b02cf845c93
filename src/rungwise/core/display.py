"""A result in sentences and tables, the same on a terminal and in a notebook."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

# Terminal escapes, line breaks, changes of direction, and halves of a character.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Part(NamedTuple):
    """A sentence or a title, and the table or the list that it introduces, if any."""

    text: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    items: Sequence[str] = ()


class Shown:
    """A result that `print` and a notebook show as the command line does."""

    def parts(self) -> list[Part]:
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self.parts())

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        # The classes keep Jupyter from setting what lies between two dollar signs as a formula.
        body = "".join(map(_html, self.parts()))
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def listed(title: str, sentences: Iterable[str]) -> list[Part]:
    """A list under its title, or nothing if it is empty."""
    items = tuple(sentences)
    return [Part(title, items=items)] if items else []


def printable(text: str) -> str:
    r"""A name from a user's file cannot move the cursor or start a line of its own.

    >>> print(printable("run\x1b[2J\n2"))
    run\x1b[2J\n2
    """
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def as_text(parts: Iterable[Part]) -> str:
    """Aligned plain text: a cell is never read as markup, wrapped or cut."""
    return "\n\n".join("\n".join(_lines(part)) for part in parts)


def _lines(part: Part) -> list[str]:
    table = [list(map(printable, row)) for row in (part.header, *part.rows) if row]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        *([printable(part.text)] if part.text else []),
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
        *(f"  - {printable(item)}" for item in part.items),
    ]


def _html(part: Part) -> str:
    def each(tag: str, texts: Iterable[str]) -> str:
        opening = f'<{tag} style="text-align: left">'
        return "".join(f"{opening}{escape(printable(text))}</{tag}>" for text in texts)

    rows = "".join(f"<tr>{each('td', row)}</tr>" for row in part.rows)
    table = f"<table><thead><tr>{each('th', part.header)}</tr></thead><tbody>{rows}</tbody></table>"
    items = f"<ul>{each('li', part.items)}</ul>"
    return each("p", filter(None, [part.text])) + table * bool(rows) + items * bool(part.items)
