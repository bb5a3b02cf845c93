"""The columns that a run table holds beside its usual ones."""

from collections.abc import Iterable

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.readers.columns import find_column
from rungwise.readers.numbers import parse_number
from rungwise.readers.reading import Reading
from rungwise.readers.tables import mixture_caveats


def numbers(table: RunTable, *names: str) -> Floats | None:
    """The first of these columns that the table has. A share may be written as 41.5%."""
    found = (find_column(name, list(table.extra)) for name in names)
    if (column := next(filter(None, found), None)) is None:
        return None
    cells = table.extra[column]
    if cells.dtype.kind != "O":
        return cells.astype(np.float64)
    return np.array([_number(column, cell) for cell in cells], dtype=np.float64)


def active_params(table: RunTable) -> Floats:
    """The parameters that a token passes through: all of them, unless the table says less."""
    active = numbers(table, "active_params")
    return table.params if active is None else np.where(active > 0, active, table.params)


def _number(column: str, cell: str) -> float:
    try:
        value = parse_number(cell.removesuffix("%").strip(), count=False)
    except ValueError:
        raise InputError(
            f"The column {column!r} holds {cell!r:.40}, which is not a number. Mend or empty it."
        ) from None
    return value / 100 if cell.endswith("%") else value


def remaining_caveats(reading: Reading, tables: Iterable[RunTable]) -> list[str]:
    """The reading's caveats, less those that splitting it, and counting active sizes, resolve."""
    remaining = [caveat for table in tables for caveat in mixture_caveats(table)]
    resolved = mixture_caveats(reading.table)
    own = [c for c in reading.caveats if c not in resolved and "counts all experts" not in c]
    return [*own, *remaining[:1]]
