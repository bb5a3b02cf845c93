"""Logs that are tables: W&B exports, TensorBoard's CSV, and any table of step and loss."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats
from rungwise.readers.columns import describe_header, plain_name
from rungwise.readers.logs.series import (
    LAST_STEP,
    OPTIMIZER_STEPS,
    Indices,
    Records,
    RunLog,
    choose_metrics,
)
from rungwise.readers.numbers import is_blank, parse_numbers
from rungwise.readers.sheets import Sheet, load_sheet

# What an x axis may be called, the surest first, and what it counts.
_AXES = {
    **dict.fromkeys(
        (
            "train_global_step", "trainer_global_step", "global_step", "iteration", "iter",
            "iter_num", "train_step", "step", "steps",
        ),
        OPTIMIZER_STEPS,
    ),
    **dict.fromkeys(("tokens", "tokens_seen", "n_tokens_seen", "total_tokens"), "tokens"),
}  # fmt: skip
_RUN_COLUMNS = ("run", "run_name", "run_id", "name")
_WANDB_STEP = "W&B steps"


@dataclass(frozen=True)
class _Table:
    """Columns by name: numbers that Arrow has read, or a sheet's text."""

    source: str
    cells: Mapping[str, Any]
    sheet: Sheet | None = None

    def filled(self, name: str) -> Indices:
        if self.sheet is None:
            return np.flatnonzero(np.asarray(self.cells[name].is_valid()))
        return np.flatnonzero([not is_blank(cell) for cell in self.cells[name]])

    def numbers(self, name: str, *, count: bool = False) -> Floats:
        cells = self.cells[name]
        if self.sheet is None:
            return np.asarray(cells.cast(pa.float64(), safe=False))
        others = (other for key, other in self.cells.items() if _is_loss(key))
        comma = any("," in cell and "." not in cell for other in others for cell in other[:1000])
        try:
            return parse_numbers(cells, count=count, decimal_comma=comma)
        except ValueError as error:
            raise InputError(
                f"{self.source}, row {self.sheet.rows[cells.index(error.args[0])]}: {name} is "
                f"{error.args[0][:40]!r}, which is no number. Mend or remove the row."
            ) from None


def read_table(path: Path, name: str, loss: str | None, *, torn: bool) -> Iterator[Records]:
    """One `Records` per run that the table names."""
    table = (None if torn else _clean_table(path, loss)) or _any_table(path)
    header = list(table.cells)
    axis = _axis(header)
    if axis is None:
        raise InputError(
            f"{path} is no log that rungwise knows, and as a table it has no step column. "
            f"{describe_header('step', header)} Give a table of step and loss."
        )
    step = table.numbers(axis, count=True)
    if not np.isfinite(step).any():
        raise InputError(f"{path} has no row with a step. Give it once a step has been logged.")
    runs = _chart_columns(header)
    about = RunLog(name=name, sources=(str(path),), format="W&B chart" if runs else "table")
    about = _with_unit(about, axis, step)
    if len(runs) > 1:  # the only hint at how long a run was meant to be
        about = replace(about, longest_peer=float(np.nanmax(step, initial=0)))
    if ragged := table.sheet and table.sheet.ragged:
        note = (
            f"{path}: {len(ragged):,} rows from row {ragged[0]} on are cut short or do not fit "
            "the header."
        )
        about = replace(about, caveats=(*about.caveats, note))
    for run, columns in (runs or {name: {key: key for key in header}}).items():
        if "wall_time" in map(plain_name, header):  # TensorBoard's download: one tag, unnamed
            columns = {"loss" if plain_name(key) == "value" else key: key for key in columns}
        known = {
            key: table.filled(c) for key, c in columns.items() if choose_metrics({key: 1}, loss)
        }
        metrics = {
            metric: (known[key], table.numbers(columns[key], count=metric == "tokens")[known[key]])
            for metric, key in choose_metrics(
                {key: len(at) for key, at in known.items()}, loss
            ).items()
        }
        source = f"{path} ({run})" if runs else str(path)
        yield from _by_run(
            Records(replace(about, name=run, sources=(source,)), step, metrics), table
        )


def _is_loss(name: str) -> bool:
    return plain_name(name) == "value" or bool(
        {"loss", "val_loss"} & choose_metrics({name.rpartition(" - ")[2]: 1}).keys()
    )


def _axis(header: list[str]) -> str | None:
    names = {plain_name(name): name for name in header}
    return next((names[axis] for axis in _AXES if axis in names), None)


def _clean_table(path: Path, loss: str | None) -> _Table | None:
    """A file just as a program wrote it, read some ten times faster than a sheet."""
    with suppress(pa.ArrowException, UnicodeError):
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            table = pyarrow.json.read_json(path).flatten()
        else:
            options = pyarrow.csv.ConvertOptions(null_values=[""])
            table = pyarrow.csv.read_csv(path, convert_options=options)
        cells = dict(zip(table.column_names, table.columns, strict=True))
        axis = _axis(list(cells))
        used = [
            key
            for key in cells
            if key in (axis, loss) or " - " in key or _is_loss(key) or choose_metrics({key: 1})
        ]
        numeric = all(str(cells[key].type) in ("int64", "double", "null") for key in used)
        if axis and numeric and len(cells) == table.num_columns:
            return _Table(str(path), cells)
    return None


def _any_table(path: Path) -> _Table:
    sheet = load_sheet(path, [*_AXES, "value", "wall_time"])
    return _Table(sheet.name, sheet.columns, sheet)


def _chart_columns(header: list[str]) -> dict[str, dict[str, str]]:
    """Per run of a W&B chart, its columns by metric. They are called `<run> - <metric>`."""
    runs: dict[str, dict[str, str]] = {}
    for column in header:
        run, _, metric = column.rpartition(" - ")
        if run and not metric.upper().endswith(("__MIN", "__MAX")):
            runs.setdefault(run, {})[metric] = column
    return runs


def _with_unit(about: RunLog, axis: str, step: Floats) -> RunLog:
    unit = _AXES[plain_name(axis)]
    stride = int(np.gcd.reduce(step[np.abs(step) <= LAST_STEP].astype(np.int64)))
    if unit == "tokens":
        return replace(about, step_unit=unit, units_per_step=max(stride, 1))
    if axis != "_step" and (about.format == "table" or plain_name(axis) != "step"):
        return about
    note = f"W&B's {axis} counts calls of log(), which need not be optimizer steps."
    if stride < 256 or stride % 50 == 0:  # people log at round intervals
        return replace(about, step_unit=_WANDB_STEP, caveats=(note,))
    note = f"{axis} moves in multiples of {stride:,}, which is taken to be one optimizer step."
    return replace(about, step_unit=_WANDB_STEP, units_per_step=stride, caveats=(note,))


def _by_run(records: Records, table: _Table) -> Iterator[Records]:
    """A long table names each row's run."""
    column = next((name for name in table.cells if plain_name(name) in _RUN_COLUMNS), None)
    if column is None:
        yield records
        return
    cells = table.cells[column]
    labels = (pa.array(cells) if table.sheet else cells.combine_chunks()).dictionary_encode(
        "encode"
    )
    run_of_row = np.asarray(labels.indices)
    for run, label in enumerate(labels.dictionary.to_pylist()):
        metrics = {
            metric: (rows[own], values[own])
            for metric, (rows, values) in records.metrics.items()
            if (own := run_of_row[rows] == run).any()
        }
        about = replace(records.about, name=str(label), sources=(f"{table.source} ({label})",))
        yield Records(about, records.step, metrics)
