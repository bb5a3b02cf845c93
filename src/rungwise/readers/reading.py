"""A table of runs with the account of how it was read, and several of them as one."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rungwise.core.display import Part, Shown, listed
from rungwise.core.errors import InputError
from rungwise.core.records import Record
from rungwise.core.runs import RunTable

TABLE_COLUMNS = ("params", "tokens", "flops", "lr", "batch_tokens", "weight_decay", "loss")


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
class Reading(Shown):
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

    def parts(self) -> list[Part]:
        columns = "; ".join(dict.fromkeys(map(str, self.columns)))
        read = f"Read {len(self.table):,} runs: {columns}".removesuffix(": ")
        return [
            Part(read),
            *listed("Set aside", map(str, self.set_aside)),
            *listed("Caveats", self.caveats),
        ]


def cell_labels(cells: Iterable[object]) -> list[str]:
    """Names that differ only in letter case are one name, spelled as it first was."""
    labels = [_label(cell) for cell in cells]
    first: dict[str, str] = {}
    spelled = {
        label: first.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
        for label in dict.fromkeys(labels)
    }
    return [spelled[label] for label in labels]


def _label(value: object) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.15g}"
    return str(value)


def join_readings(readings: Sequence[Reading]) -> Reading:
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
        parts = [np.array(cell_labels(part), dtype=object) for part in parts]
    return np.concatenate(parts)
