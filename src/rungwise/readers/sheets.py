"""Every table format, brought to one shape: named columns of text, with row numbers."""

import csv
import gc
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rungwise.core.errors import InputError, require_file_within
from rungwise.readers.columns import plain_name, recognise

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | Path | pd.DataFrame"
NumberedRows = Iterable[tuple[int, Sequence[str]]]

MAX_FILE_BYTES = 500_000_000
MAX_CELLS = 50_000_000
TAIL_CHARS = 10_000
_HEAD_CHARS = 2_000_000  # in which the separator is looked for
HEADER_SEARCH_ROWS = 50
_SHRINK = "Keep only the rows and the columns that you need."
FORMATS = "CSV, TSV, xlsx, JSON, JSON Lines or Parquet"


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, Sequence[str]]
    rows: NDArray[np.int64]  # as an editor or a spreadsheet numbers them
    ragged: tuple[int, ...] = ()  # rows left out because their cells do not line up
    from_study: bool = False

    def take(self, keep: NDArray[np.bool_]) -> Self:
        if keep.all():
            return self
        kept = np.flatnonzero(keep).tolist()
        columns: dict[str, Sequence[str]] = {
            name: [cells[row] for row in kept] for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, rows=self.rows[keep])


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of small rows hold no cycles, and scanning them would double the time to read."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def load_sheet(source: Source, expected: Collection[str] = ()) -> Sheet:
    """Read a file, a study folder or a DataFrame. `expected` names help to find the header."""
    if not isinstance(source, str | Path):
        named_index = any(name not in (None, *source.columns) for name in source.index.names)
        frame = source.reset_index() if named_index else source
        rows = frame.itertuples(index=False, name=None)
        return _from_values("the DataFrame", list(frame.columns), enumerate(rows, 1))
    path = Path(source)
    if path.is_dir():
        if not (path / "runs.csv").is_file():
            raise InputError(f"{path} holds no runs.csv. Give a study folder or a table of runs.")
        return replace(load_sheet(path / "runs.csv"), from_study=True)
    try:
        return _from_file(path, {plain_name(name) for name in expected})
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, KeyError, SyntaxError, RecursionError, csv.Error, zipfile.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as {FORMATS}.") from None


def _from_file(path: Path, expected: set[str]) -> Sheet:
    require_file_within(path, MAX_FILE_BYTES, _SHRINK)
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        import pyarrow.parquet

        stored = pyarrow.parquet.read_metadata(path)
        _require_few_cells(str(path), stored.num_rows, stored.num_columns)
        columns = pyarrow.parquet.read_table(path).flatten().to_pydict()
        rows = zip(*columns.values(), strict=True)
        return _from_values(str(path), list(columns), enumerate(rows, 1))
    if suffix in (".xlsx", ".xlsm"):
        return _from_workbook(path, expected)
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), "backslashreplace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as {FORMATS}, with that extension.")
    named_json = suffix in (".json", ".jsonl", ".ndjson") and text.strip()
    if named_json or text.lstrip().startswith(("{", "[{")):
        return _from_json(str(path), text)
    return _from_delimited(str(path), text, expected)


def _require_few_cells(name: str, rows: int, columns: int) -> None:
    """A small file can stand for a huge table, if it is compressed or mostly blank."""
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{name} has {rows:,} rows of {columns:,} columns, over {MAX_CELLS:,} cells. {_SHRINK}"
        )


def _from_delimited(name: str, text: str, expected: set[str]) -> Sheet:
    def split(delimiter: str, end: int | None = None) -> Iterator[tuple[int, list[str]]]:
        lines = io.StringIO(text[:end], newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, [*map(str.strip, row)]) for row in reader)

    delimiter = max(",;\t| ", key=lambda mark: _find_header(split(mark, _HEAD_CHARS), expected)[0])
    sheet = _below_header(name, list(split(delimiter)), expected)
    last_row = max([*sheet.rows[-1:], *sheet.ragged[-1:]], default=0)
    if ends_torn(text[-TAIL_CHARS:]) and last_row in sheet.rows[-1:]:
        return replace(sheet.take(sheet.rows != last_row), ragged=(*sheet.ragged, int(last_row)))
    return sheet


def ends_torn(tail: str) -> bool:
    r"""Whether the writer stopped inside the last cell: no line end, and its decimals are gone.

    >>> ends_torn("3.412\n3.398\n3.125\n3."), ends_torn("3.412\n3.398\n3.125\n3.101")
    (True, False)
    """
    *above, last = tail.splitlines()[-4:] or [""]
    if tail.endswith(("\n", "\r")) or not re.search(r'(^|[,;\t| "])\d+(\.\d?)?$', last):
        return False
    return len(above) == 3 and all(re.search(r'\.\d{3,}"?$', line) for line in above)


def _from_workbook(path: Path, expected: set[str]) -> Sheet:
    import openpyxl

    with path.open("rb") as file:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{path} unpacks to over {MAX_FILE_BYTES / 1e6:.0f} MB. {_SHRINK}")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        tabs = {}
        for tab in book.worksheets:
            tab.reset_dimensions()  # some writers record them wrongly
            rows = [[_text(value) for value in row] for row in tab.values]
            width = max(map(len, rows), default=0)
            filled = [(n, row) for n, row in enumerate(rows, 1) if any(row)]
            _require_few_cells(str(path), len(filled), width)
            tabs[tab.title] = [(n, row + [""] * (width - len(row))) for n, row in filled]
    scores = {title: _find_header(rows, expected)[0] for title, rows in tabs.items()}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and scores[best[0]] > 1:
        raise InputError(
            f"{path} has tables of runs on several sheets ({', '.join(best)}). "
            "Save the one to use as a file of its own."
        )
    name = f"{path} (sheet {best[0]})" if len(tabs) > 1 else str(path)
    return _below_header(name, tabs[best[0]], expected)


def _find_header(rows: NumberedRows, expected: set[str]) -> tuple[int, int]:
    """How many quantities the likeliest header names, and its position."""
    scores = [
        len({_quantity(cell, expected) for cell in cells if cell} - {None})
        for _, cells in islice(rows, HEADER_SEARCH_ROWS)
    ]
    return (max(scores), scores.index(max(scores))) if scores else (0, 0)


def _quantity(cell: str, expected: set[str]) -> str | None:
    if plain_name(cell) in expected:
        return cell
    match = recognise(cell)
    return match.quantity if match else None


def _below_header(name: str, rows: NumberedRows, expected: set[str]) -> Sheet:
    filled = [(number, cells) for number, cells in rows if any(cells)]
    if not filled:
        raise InputError(f"{name} is empty. It needs a header such as params,tokens,loss.")
    start = _find_header(filled, expected)[1]
    header = list(filled[start][1])
    while not header[-1]:
        header.pop()
    lined_up, ragged = [], []
    spill = len(filled[start][1])
    for number, cells in filled[start + 1 :]:
        if len(cells) < len(header) or any(cells[spill:]) or cells[: len(header)] == header:
            if any("\n" in cell for cell in cells):
                raise InputError(
                    f"{name}: a quote opened above row {number} never closes. Mend it."
                )
            ragged.append(number)
        else:
            lined_up.append((number, cells))
    return replace(_from_text(name, header, lined_up), ragged=tuple(ragged))


def _from_json(name: str, text: str) -> Sheet:
    torn: tuple[int, ...] = ()
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and not name.lower().endswith((".jsonl", ".ndjson")):
            raise _invalid_json(name, error.lineno, error) from None
        lines = [*enumerate(io.StringIO(text, newline=None), 1)]
        if len(lines) > 1 and not lines[-1][1].endswith(("\n", "}")) and lines[-1][1].strip():
            torn = (lines.pop()[0],)
        records = {row: _json_line(name, row, line) for row, line in lines if line.strip()}
    else:
        records = dict(enumerate(_records(content), 1))
    if not all(isinstance(record, dict) for record in records.values()):
        raise InputError(f'{name} must hold one object per run, like {{"params": 1e8, ...}}.')
    flat = {number: dict(_flatten(record)) for number, record in records.items()}
    header = list({key: None for record in flat.values() for key in record})
    rows = ((number, [record.get(key) for key in header]) for number, record in flat.items())
    _require_few_cells(name, len(flat), len(header))
    return replace(_from_values(name, header or ["params", "tokens", "loss"], rows), ragged=torn)


def _json_line(name: str, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise _invalid_json(name, number, error) from None


def _invalid_json(name: str, line: int, error: json.JSONDecodeError) -> InputError:
    return InputError(f"{name}, line {line} is not valid JSON ({error.msg}). Mend or remove it.")


def _records(content: Any) -> list[Any]:
    """The runs of a JSON document, in each layout that pandas and scripts write."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    values = list(content.values())
    if "columns" in content and "data" in content:
        return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if all(isinstance(value, list) for value in values):
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [content]
    if sum(recognise(key) is not None for key in content) < 2:
        return values  # keyed by run
    return [{key: content[key].get(row) for key in content} for row in values[0]]


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _from_values(name: str, header: list[Any], rows: Iterable[tuple[int, Any]]) -> Sheet:
    texts = [(number, [_text(value) for value in row]) for number, row in rows]
    return _from_text(name, [str(key).strip() for key in header], texts)


def _from_text(name: str, header: list[str], rows: Sequence[tuple[int, Sequence[str]]]) -> Sheet:
    columns: dict[str, Sequence[str]] = {}
    for position, key in enumerate(header):
        cells = [row[position] for _, row in rows]
        if columns.setdefault(key, cells) != cells and recognise(key):
            raise InputError(f"{name} has two different columns named {key!r}. Rename one.")
    columns.pop("", None)
    return Sheet(name, columns, np.array([number for number, _ in rows], dtype=np.int64))
