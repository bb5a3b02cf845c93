"""Tables of runs, with an account of how each column was understood and each row was used."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rungwise.core.errors import InputError
from rungwise.core.records import Record
from rungwise.core.runs import ParamsConvention, RunTable
from rungwise.readers import columns as names
from rungwise.readers.columns import Match
from rungwise.readers.filters import Filter
from rungwise.readers.numbers import is_blank, parse_numbers
from rungwise.readers.quantities import (
    SMALLEST_COUNT,
    Quantities,
    read_quantities,
    require_plain_counts,
    uses_decimal_comma,
)
from rungwise.readers.sheets import Sheet, Source, load_sheet

Mask = NDArray[np.bool_]

TABLE_COLUMNS = ("params", "tokens", "flops", "lr", "batch_tokens", "weight_decay", "loss")
DIVERGED = frozenset({"diverged", "divergent", "nan", "unstable"})
UNFINISHED = frozenset({
    "crashed", "failed", "failure", "fail", "error", "errored", "killed", "running", "pending",
    "queued", "scheduled", "preempted", "preempting", "cancelled", "canceled", "stopped", "aborted",
    "interrupted", "incomplete", "unfinished", "pruned", "timeout", "timed_out", "oom",
    "out_of_memory", "in_progress",
})  # fmt: skip
SUMMARY_ROWS = frozenset({"total", "totals", "sum", "average", "mean", "grand_total"})
SEPARATE_EXPERIMENTS = ("dataset", "tokenizer", "optimizer", "experiment", "schedule")
LOG_COLUMNS = ("log", "log_file", "log_path", "log_dir")
ROWS_LISTED = 10
_BETTER_LOSS = re.compile(r"(smooth|e?val)[a-z]*.loss", re.IGNORECASE)


class ColumnUse(Record):
    source: str
    name: str  # rungwise's name for the quantity
    origin: str  # the table's column, or how the quantity was worked out

    def __str__(self) -> str:
        return f"{self.name} = {self.origin}"


class SetAside(Record):
    source: str
    reason: str
    count: int
    rows: tuple[int, ...]  # the first few, as an editor numbers them

    def __str__(self) -> str:
        rows = ", ".join(map(str, self.rows)) + (", ..." if self.count > len(self.rows) else "")
        counted = f"row {rows}" if self.count == 1 else f"{self.count:,} rows ({rows})"
        return f"{self.source}, {counted}: {self.reason}"


@dataclass(frozen=True)
class Reading:
    table: RunTable
    columns: tuple[ColumnUse, ...]
    set_aside: tuple[SetAside, ...]
    caveats: tuple[str, ...]

    def summary(self) -> dict[str, Any]:
        """All but the table itself, ready for JSON."""
        return {
            "runs": len(self.table),
            "params_convention": self.table.params_convention,
            "columns": [column.model_dump() for column in self.columns],
            "set_aside": [rows.model_dump() for rows in self.set_aside],
            "caveats": list(self.caveats),
        }


def read_runs(
    *sources: Source,
    columns: Mapping[str, str] | None = None,
    where: Sequence[str] = (),
    constants: Mapping[str, str] | None = None,
    require_loss: bool = True,
) -> Reading:
    """Read files, study folders and DataFrames into one table.

    `columns` maps rungwise's names to the table's, with a unit if need be: {"params": "size*1e6"}.
    `where` keeps the rows that pass every filter. `constants` fills columns that a table lacks.
    """
    if not sources:
        raise InputError("Give at least one table of runs.")
    mapping = {names.plain_name(key): name for key, name in (columns or {}).items()}
    wanted = {key: names.split_factor(name)[0] for key, name in mapping.items()}
    sheets = [_with_constants(load_sheet(s, wanted.values()), constants or {}) for s in sources]
    for quantity, name in wanted.items():
        names.require_quantity(quantity, "--column")
        present = any(names.find_column(name, list(sheet.columns)) for sheet in sheets)
        if not present and len(sheets[0].rows) and (require_loss or quantity != "loss"):
            hint = names.describe_header(name, list(sheets[0].columns))
            raise InputError(f"{sheets[0].name} has no column {name!r} for {quantity}. {hint}")
    filters = [Filter.parse(text) for text in where]
    reading = _join([_read_sheet(sheet, mapping, filters, require_loss) for sheet in sheets])
    if require_loss and not len(reading.table) and any(len(s.rows) for s in sheets) and where:
        reasons = "; ".join(map(str, reading.set_aside))
        raise InputError(f"No run is left. Loosen the filters. Set aside: {reasons}.")
    return replace(reading, caveats=reading.caveats + mixture_caveats(reading.table))


def read_targets(source: Source, convention: ParamsConvention = "params") -> RunTable:
    """The runs to predict, in order, with parameters counted by `convention`."""
    sheet = load_sheet(source)
    matches = _match(sheet, {})
    sizes = matches.get(convention) or matches.get("params")
    counts: dict[str, Match] = {
        name: matches[name] for name in ("tokens", "flops") if name in matches
    }
    found = read_quantities(sheet, {**counts, **({"params": sizes} if sizes else {})})
    require_plain_counts(found)
    params, tokens = found.values["params"], found.values["tokens"]
    if faulty := [*sheet.ragged, *sheet.rows[~_has_counts(found)]]:
        raise InputError(
            f"{sheet.name}, row {min(faulty)}: a target needs its params and tokens, "
            "like 7B,140B. Complete or remove the row."
        )
    if not len(params):
        raise InputError(f"{sheet.name} lists no target. Add a row like 7B,140B.")
    return RunTable.of(params=params, tokens=tokens, params_convention=convention)


def groups(table: RunTable, by: str | Sequence[str]) -> dict[str, RunTable]:
    """The table split by the values of one or more columns, in order of first appearance."""
    available = {**table.extra, **{name: getattr(table, name) for name in TABLE_COLUMNS}}
    labels = []
    for name in [by] if isinstance(by, str) else by:
        if not (column := names.find_column(name, list(available))):
            hint = names.describe_header(name, list(available))
            raise InputError(f"The table has no column {name!r} to group by. {hint}")
        labels.append([_label(value) for value in available[column]])
    rows: dict[str, list[int]] = {}
    for row, parts in enumerate(zip(*labels, strict=True)):
        rows.setdefault(", ".join(parts), []).append(row)
    return {label: table.take(np.array(members)) for label, members in rows.items()}


def _label(value: object) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.15g}"
    return str(value)


def _with_constants(sheet: Sheet, constants: Mapping[str, str]) -> Sheet:
    present = names.match_columns(list(sheet.columns), {})
    added = {
        name: [str(value)] * len(sheet.rows)
        for name, value in constants.items()
        if name not in sheet.columns and name not in present
    }
    return replace(sheet, columns={**sheet.columns, **added})


def _match(sheet: Sheet, mapping: Mapping[str, str]) -> dict[str, Match]:
    matches = names.match_columns(list(sheet.columns), mapping)
    if "batch_sequences" in mapping and "batch_tokens" not in mapping:
        matches.pop("batch_tokens", None)
    for quantity, (first, *others) in list(matches.items()):
        rivals = [m for m in others if sheet.columns[m.column] != sheet.columns[first.column]]
        if rivals and quantity in ("steps", "trunk"):
            del matches[quantity]  # only hints, and not worth a question
        elif rivals:
            raise InputError(
                f"{sheet.name}: both {first.column!r} and {rivals[0].column!r} could be "
                f'{quantity}. Choose one, as in --column "{quantity}={first.column}".'
            )
    return {quantity: tied[0] for quantity, tied in matches.items()}


def _read_sheet(
    sheet: Sheet, mapping: Mapping[str, str], filters: Sequence[Filter], require_loss: bool
) -> Reading:
    sheet, set_aside = _screen_text(sheet, _match(sheet, mapping), filters)
    sheet, log_caveats = _with_logs(sheet, mapping)
    matches = _match(sheet, mapping)
    if log_caveats is not None:  # the logs have said which runs never finished
        sheet, unfinished = _screen_text(replace(sheet, ragged=()), matches, ())
        set_aside += unfinished
    found = read_quantities(sheet, matches)
    if require_loss and not found.has("loss") and len(sheet.rows):
        raise found.refuse_missing("loss", "the final loss")
    require_plain_counts(found)
    table, caveats = _build_table(found)
    keep = np.ones(len(table), dtype=bool)
    for reason, faulty in _numeric_faults(found, table, filters, require_loss).items():
        set_aside += _set_aside(sheet, reason, sheet.rows[keep & faulty])
        keep &= ~faulty
    origins = {**found.origins, **{q: m.column for q, m in matches.items() if q in names.LABELS}}
    used = [
        ColumnUse(source=sheet.name, name=quantity, origin=origins[quantity])
        for quantity in names.ALIASES
        if quantity in origins and quantity != "batch"
    ]
    return Reading(table.take(keep), tuple(used), tuple(set_aside), caveats + (log_caveats or ()))


def _with_logs(sheet: Sheet, mapping: Mapping[str, str]) -> tuple[Sheet, tuple[str, ...] | None]:
    column = next((name for name in sheet.columns if names.plain_name(name) in LOG_COLUMNS), None)
    if column is None or not len(sheet.rows):
        return sheet, None
    from rungwise.readers.logs.runs import fill_from_logs  # loads Arrow, which few tables need

    return fill_from_logs(sheet, _match(sheet, mapping), column)


def _set_aside(sheet: Sheet, reason: str, rows: NDArray[np.int64]) -> list[SetAside]:
    listed = tuple(rows[:ROWS_LISTED].tolist())
    return [SetAside(source=sheet.name, reason=reason, count=len(rows), rows=listed)] * bool(listed)


def _screen_text(
    sheet: Sheet, matches: Mapping[str, Match], filters: Sequence[Filter]
) -> tuple[Sheet, list[SetAside]]:
    """Drop rows that are not wanted before their cells have to be numbers."""
    reason = "its cells do not line up with the header, or it repeats the header"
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
            if column := names.find_column(test.column, header):
                cells = _typed(sheet.columns[column], uses_decimal_comma(sheet, matches))
                faults[_unmatched(test, cells)] = ~test.keeps(cells)
            elif len(sheet.rows):
                hint = names.describe_header(test.column, header)
                raise InputError(f"{sheet.name} has no column for the filter {test.text!r}. {hint}")
    status = _status(sheet, matches)
    for word in sorted(UNFINISHED.intersection(status)):
        faults[f"the run did not finish ({word})"] = status == word
    keep = np.ones(len(sheet.rows), dtype=bool)
    for reason, faulty in faults.items():
        set_aside += _set_aside(sheet, reason, sheet.rows[keep & faulty])
        keep &= ~faulty
    return sheet.take(keep), set_aside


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
    values = list(dict.fromkeys(map(_label, cells)))
    return f"none passes {test.text} (the values include {', '.join(values[:8])})"


def _status(sheet: Sheet, matches: Mapping[str, Match]) -> NDArray[np.object_]:
    if "status" not in matches:
        return np.full(len(sheet.rows), "", dtype=object)
    cells = sheet.columns[matches["status"].column]
    words = {cell: names.plain_name(cell) for cell in set(cells)}
    return np.array([words[cell] for cell in cells], dtype=object)


def _typed(cells: Sequence[str], decimal_comma: bool) -> NDArray[Any]:
    """Numbers if every cell is one, else text."""
    try:
        return parse_numbers(cells, count=True, decimal_comma=decimal_comma)
    except ValueError:
        return np.array(cells, dtype=object)


def _has_counts(found: Quantities) -> Mask:
    counts = np.array([found.values["params"], found.values["tokens"]])
    smallest = 1 if found.sheet.from_study else SMALLEST_COUNT
    return np.asarray(((counts >= smallest) & (counts < 1e20)).all(axis=0))


def _numeric_faults(
    found: Quantities, table: RunTable, filters: Sequence[Filter], require_loss: bool
) -> dict[str, Mask]:
    faults = {"its params or tokens is missing, or is no plain count": ~_has_counts(found)}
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
        diverged = np.isin(_status(found.sheet, found.matches), list(DIVERGED))
        faults["it has no loss, and its status does not say diverged"] = _no_loss(found) & ~diverged
    return faults


def _no_loss(found: Quantities) -> Mask:
    cells = found.sheet.columns[found.matches["loss"].column]
    return np.array([is_blank(cell) for cell in cells], dtype=bool)


def _build_table(found: Quantities) -> tuple[RunTable, tuple[str, ...]]:
    sheet, matches = found.sheet, found.matches
    unknown = np.full(len(sheet.rows), np.nan)
    numbers = {name: found.values.get(name, unknown) for name in TABLE_COLUMNS}
    six_nd = 6 * numbers["params"] * numbers["tokens"]
    numbers["flops"] = np.where(numbers["flops"] > 0, numbers["flops"], six_nd)
    diverged = np.isin(_status(sheet, matches), list(DIVERGED))
    numbers["loss"] = np.where(diverged, np.nan, numbers["loss"])
    used = {match.column for name, match in matches.items() if name in TABLE_COLUMNS}
    comma = uses_decimal_comma(sheet, matches)
    extra = {n: _typed(cells, comma) for n, cells in sheet.columns.items() if n not in used}
    extra |= {n: v for n, v in found.values.items() if n not in (*TABLE_COLUMNS, "batch")}
    table = RunTable(
        **numbers, trunk=_trunks(found), params_convention=found.convention, extra=extra
    )
    return table, _choice_caveats(found)


def _trunks(found: Quantities) -> NDArray[np.int64]:
    """Rows with one name and one size are branches or checkpoints of one run."""
    if "trunk" not in found.matches:
        return np.arange(len(found.sheet.rows))
    labels = found.sheet.columns[found.matches["trunk"].column]
    numbers: dict[object, int] = {}
    keys = [
        row if is_blank(label) or label == "nan" else (label, size)
        for row, (label, size) in enumerate(zip(labels, found.values["params"], strict=True))
    ]
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)


def _choice_caveats(found: Quantities) -> tuple[str, ...]:
    if not found.has("loss"):
        return ()
    caveats, column = [], found.matches["loss"].column
    if "status" not in found.matches and (empty := int(_no_loss(found).sum())):
        caveats.append(
            f"{found.sheet.name}: runs with an empty loss ({empty:,}) count as diverged. If they "
            "never finished, remove them or add a status column."
        )
    better = [name for name in found.sheet.columns if _BETTER_LOSS.fullmatch(name)]
    if better and column not in better and found.matches["loss"].rank >= 0:
        caveats.append(
            f"{found.sheet.name}: the loss is read from {column!r}. If {better[0]!r} is the less "
            f'noisy one, pass --column "loss={better[0]}".'
        )
    active = found.values.get("active_params", found.values["params"])
    if (active < 0.9 * found.values["params"]).any():
        caveats.append(
            f"{found.sheet.name}: N counts all experts. To count the active parameters, pass "
            f'--column "params={found.matches["active_params"].column}".'
        )
    return tuple(caveats)


def mixture_caveats(table: RunTable) -> tuple[str, ...]:
    """One for each column, such as the optimizer, that shows separate experiments."""
    caveats = []
    for name, cells in table.extra.items():
        if names.plain_name(name) in SEPARATE_EXPERIMENTS:
            values = [label for label in dict.fromkeys(map(_label, cells)) if label]
            if len(values) > 1:
                caveats.append(
                    f"The runs mix {len(values)} values of {name}, and one law cannot describe "
                    f'them all. Choose one, as in --where "{name}={values[0]}".'
                )
    return tuple(caveats)


def _join(readings: Sequence[Reading]) -> Reading:
    filled = [reading for reading in readings if len(reading.table)] or readings[:1]
    tables = [reading.table for reading in filled]
    conventions = {r.table.params_convention: r.columns[0].source for r in filled}
    if len(conventions) > 1:
        counted = ", and ".join(f"{source} has {name}" for name, source in conventions.items())
        raise InputError(
            f"The tables count parameters differently: {counted}. Use a count that all of them "
            "have, as in --column params=params_non_embedding."
        )
    offsets = np.cumsum([0] + [int(table.trunk.max(initial=0)) + 1 for table in tables[:-1]])
    table = RunTable(
        **{name: np.concatenate([getattr(t, name) for t in tables]) for name in TABLE_COLUMNS},
        trunk=np.concatenate([t.trunk + offset for t, offset in zip(tables, offsets, strict=True)]),
        params_convention=tables[0].params_convention,
        extra={name: _join_extra(name, tables) for t in tables for name in t.extra},
    )
    return Reading(
        table,
        tuple(column for reading in readings for column in reading.columns),
        tuple(rows for reading in readings for rows in reading.set_aside),
        tuple(caveat for reading in readings for caveat in reading.caveats),
    )


def _join_extra(name: str, tables: Sequence[RunTable]) -> NDArray[Any]:
    parts = [table.extra.get(name, np.full(len(table), np.nan)) for table in tables]
    if len({part.dtype.kind for part in parts}) > 1:
        parts = [np.array([_label(value) for value in part], dtype=object) for part in parts]
    return np.concatenate(parts)
