"""Numbers as people and spreadsheets spell them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rungwise.core.counts import SUFFIX_FACTORS
from rungwise.core.runs import Floats

BLANKS = frozenset({"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "none", "null", "<na>"})
_NOT_FINITE = frozenset({"diverged", "#num!", "\u221e"})
_SPACERS = re.compile(r"(?<=\d)[ _'\u2019](?=\d{3}(?!\d))")
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}


def is_blank(cell: str) -> bool:
    return cell.casefold() in BLANKS


def parse_number(cell: str, *, count: bool = True, decimal_comma: bool = False) -> float:
    """One cell's value, NaN if blank. Raises ValueError.

    A lone "1,024" is a thousand in a count, unless the file writes decimal commas. A rate or a
    loss is never in the thousands, so there the comma is always the decimal mark.

    >>> parse_number("1,024"), parse_number("3,125", count=False), parse_number("1,5 B")
    (1024.0, 3.125, 1500000000.0)
    >>> parse_number("2.048", decimal_comma=True), parse_number("1 234 567")
    (2048.0, 1234567.0)
    """
    if is_blank(cell) or cell.casefold() in _NOT_FINITE:
        return math.nan
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").lstrip("'").upper()
    text, factor = _SPACERS.sub("", text), 1
    if count and text[-1:] in SUFFIX_FACTORS:
        text, factor = text[:-1].strip(), SUFFIX_FACTORS[text[-1:]]
    grouping = "." if decimal_comma else ","
    if "," in text and "." in text:
        grouping = min(",.", key=text.rindex)
        whole = text[: max(map(text.rindex, ",."))]
    elif max(text.count(","), text.count(".")) > 1:
        grouping, whole = max(",.", key=text.count), text
    else:
        whole = text if count else ""
    if _GROUPED[grouping].fullmatch(whole):
        text = text.replace(grouping, "")
    return float(text.replace(",", ".")) * factor


def parse_numbers(cells: Sequence[str], *, count: bool, decimal_comma: bool) -> Floats:
    """A column's values. Raises ValueError whose argument is the first cell that is no number."""
    with suppress(ValueError):
        if not decimal_comma and np.isfinite(plain_column := np.array(cells, np.float64)).all():
            return plain_column
    values = {}
    for cell in dict.fromkeys(cells):
        try:
            plain = not decimal_comma and cell.replace(".", "", 1).isdecimal()
            values[cell] = (
                float(cell)
                if plain
                else parse_number(cell, count=count, decimal_comma=decimal_comma)
            )
        except ValueError:
            raise ValueError(cell) from None
    return np.array([values[cell] for cell in cells], dtype=np.float64)
