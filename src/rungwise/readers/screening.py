"""Which rows of a table are no usable run, and why."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rungwise.core.errors import InputError
from rungwise.core.runs import RunTable
from rungwise.readers import columns as names
from rungwise.readers.columns import Match
from rungwise.readers.filters import Filter
from rungwise.readers.numbers import is_blank, parse_numbers
from rungwise.readers.quantities import (
    SMALLEST_COUNT,
    Quantities,
    uses_decimal_comma,
)
from rungwise.readers.reading import TABLE_COLUMNS, SetAside, cell_labels
from rungwise.readers.sheets import Sheet

Mask = NDArray[np.bool_]
DIVERGED = frozenset({"diverged", "divergent", "nan", "unstable", "rescued"})
UNFINISHED = frozenset({
    "crashed", "failed", "failure", "fail", "error", "errored", "killed", "running", "pending",
    "queued", "scheduled", "preempted", "preempting", "cancelled", "canceled", "stopped", "aborted",
    "interrupted", "incomplete", "unfinished", "pruned", "timeout", "timed_out", "oom",
    "out_of_memory", "in_progress",
})  # fmt: skip
SUMMARY_ROWS = frozenset({"total", "totals", "sum", "average", "mean", "grand_total"})
ROWS_LISTED = 10


def _set_aside(sheet: Sheet, reason: str, rows: NDArray[np.int64]) -> list[SetAside]:
    listed = tuple(rows[:ROWS_LISTED].tolist())
    return [SetAside(source=sheet.name, reason=reason, count=len(rows), rows=listed)] * bool(listed)


def screen_text(
    sheet: Sheet, matches: Mapping[str, Match], filters: Sequence[Filter]
) -> tuple[Sheet, list[SetAside]]:
    """Drop rows that are not wanted before their cells have to be numbers."""
    reason = "it is cut short, its cells do not line up with the header, or it repeats the header"
    set_aside = _set_aside(sheet, reason, np.array(sheet.ragged))
    if sheet.ragged and len(sheet.ragged) > len(sheet.rows) + 1:
        raise InputError(
            f"{sheet.name}, row {sheet.ragged[0]}: most rows do not have the header's "
            f"{len(sheet.columns)} cells. Quote any cell that holds the separator."
        )
    faults = {"it is a note or a summary, not a run": _notes(sheet)}
    for test in filters:
        if test.column not in TABLE_COLUMNS and not _filtered_quantity(test, matches):
            header = list(sheet.columns)
            label = matches[test.column].column if test.column in matches else test.column
            if column := names.find_column(label, header):
                cells = typed_cells(sheet.columns[column], uses_decimal_comma(sheet, matches))
                faults[_unmatched(test, cells)] = ~test.keeps(cells)
            elif len(sheet.rows):
                hint = names.describe_header(test.column, header)
                raise InputError(f"{sheet.name} has no column for the filter {test.text!r}. {hint}")
    status = _status(sheet, matches)
    for word in sorted(UNFINISHED.intersection(status)):
        faults[f"the run did not finish ({word})"] = status == word
    keep, dropped = _without(sheet, faults)
    return sheet.take(keep), set_aside + dropped


def _without(sheet: Sheet, faults: Mapping[str, Mask]) -> tuple[Mask, list[SetAside]]:
    """The rows to keep. Each other row is set aside for the first of its faults."""
    keep, set_aside = np.ones(len(sheet.rows), dtype=bool), []
    for reason, faulty in faults.items():
        set_aside += _set_aside(sheet, reason, sheet.rows[keep & faulty])
        keep &= ~faulty
    return keep, set_aside


def says_diverged(found: Quantities) -> Mask:
    return np.isin(_status(found.sheet, found.matches), list(DIVERGED))


def _notes(sheet: Sheet) -> Mask:
    """Rows with a single cell filled, or headed "Total" and the like."""
    filled = sum(np.array([cell != "" for cell in cells]) for cells in sheet.columns.values())
    first = next(iter(sheet.columns.values()))
    summary = [len(c) < 15 and names.plain_name(c) in SUMMARY_ROWS for c in first]
    return np.asarray(np.array(summary, dtype=bool) | (filled < 2))


def _filtered_quantity(test: Filter, matches: Mapping[str, Match]) -> bool:
    """Whether a filter is on a number that the table holds under another name."""
    return test.column in matches and test.column not in names.LABELS


def _unmatched(test: Filter, cells: NDArray[Any]) -> str:
    if not len(cells) or test.keeps(cells).any():
        return f"it does not pass {test.text}"
    values = list(dict.fromkeys(cell_labels(cells)))
    return f"none passes {test.text} (the values include {', '.join(values[:8])})"


def _status(sheet: Sheet, matches: Mapping[str, Match]) -> NDArray[np.object_]:
    if "status" not in matches:
        return np.full(len(sheet.rows), "", dtype=object)
    cells = sheet.columns[matches["status"].column]
    words = {cell: names.plain_name(cell) for cell in set(cells)}
    return np.array([words[cell] for cell in cells], dtype=object)


def typed_cells(cells: Sequence[str], decimal_comma: bool) -> NDArray[Any]:
    """Numbers if every cell is one, else text."""
    try:
        return parse_numbers(cells, count=True, decimal_comma=decimal_comma)
    except ValueError:
        return np.array(cells, dtype=object)


def has_counts(found: Quantities) -> Mask:
    counts = np.array([found.values["params"], found.values["tokens"]])
    smallest = 1 if found.sheet.from_study else SMALLEST_COUNT
    return np.asarray(((counts >= smallest) & (counts < 1e20)).all(axis=0))


def screen_numbers(
    found: Quantities, table: RunTable, filters: Sequence[Filter], require_loss: bool
) -> tuple[Mask, list[SetAside]]:
    faults = {"its params or tokens is missing, or is no plain count": ~has_counts(found)}
    for test in filters:
        if test.column in TABLE_COLUMNS or _filtered_quantity(test, found.matches):
            cells = found.values.get(test.column, getattr(table, test.column, None))
            faults[_unmatched(test, np.asarray(cells))] = ~test.keeps(np.asarray(cells))
    for name in ("lr", "batch_tokens"):
        values = getattr(table, name)
        faults[f"its {name} is not a positive number"] = (values <= 0) | np.isinf(values)
    decay = table.weight_decay
    faults["its weight_decay is negative or infinite"] = (decay < 0) | np.isinf(decay)
    faults["its loss is not positive"] = table.loss <= 0
    if require_loss and found.has("loss") and "status" in found.matches:
        diverged = says_diverged(found)
        faults["it has no loss, and its status does not say diverged"] = no_loss(found) & ~diverged
    return _without(found.sheet, faults)


def no_loss(found: Quantities) -> Mask:
    cells = found.sheet.columns[found.matches["loss"].column]
    return np.array([is_blank(cell) for cell in cells], dtype=bool)
