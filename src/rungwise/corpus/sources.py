"""Which files a path stands for, and the documents in them."""

import io
import json
import os
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from rungwise.core.errors import InputError
from rungwise.corpus.spec import STDLIB

COMPRESSED = {".gz", ".zst", ".bz2"}
TOKENS = {".bin"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
SHARDS = JSON_LINES | {".parquet"}
TEXT = {".txt", ".text"}
SOURCE_TEXT = {".md", ".rst", ".tex", ".py"}
READ_CHARS = 1 << 20


def kind_of(path: Path) -> str:
    """The suffix that tells the format.

    >>> kind_of(Path("c4-train.00.JSON.gz"))
    '.json'
    """
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSED else name.suffix


def find_files(paths: Sequence[str]) -> list[Path]:
    """Each file once, in an order that does not depend on the file system."""
    return list(dict.fromkeys(file for path in paths for file in _files_of(path)))


def _files_of(given: str) -> list[Path]:
    if given == STDLIB:
        root = Path(sysconfig.get_path("stdlib"))
        found = _walk(root, skip={"site-packages", "dist-packages", "__pycache__"})
        # A few test modules are in other encodings, or broken, on purpose.
        return [file for file in found if file.suffix == ".py" and _is_utf8(file)]
    path = Path(given).expanduser().absolute()
    if path.suffix == ".idx" or (not path.exists() and Path(f"{path}.idx").exists()):
        path = Path(f"{str(path).removesuffix('.idx')}.bin")  # Megatron names data by its prefix
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"There is no file or folder {given}. Check the data path.")
    if files := _data_among(_walk(path, skip=set())):
        return files
    raise InputError(
        f"The folder {given} has no .txt, .md, .jsonl, .parquet or .bin files. "
        "Name the files themselves if they have other endings."
    )


def _data_among(files: Sequence[Path]) -> list[Path]:
    """Leave out the source text beside token files, and the README and metadata beside shards."""
    # Shards in JSON Lines are often called .json.gz; a plain .json beside other data is metadata.
    others = [file for file in files if file.suffix.lower() != ".json"]
    present = set(map(kind_of, others))
    kinds = TOKENS if present & TOKENS else TEXT | (SHARDS if present & SHARDS else SOURCE_TEXT)
    data = [file for file in others if kind_of(file) in kinds]
    plain_json = [file for file in files if file.suffix.lower() == ".json"]
    only_readme = all(file.stem.lower() == "readme" for file in data)
    return plain_json if plain_json and only_readme else data


def _walk(root: Path, *, skip: set[str]) -> list[Path]:
    files: list[Path] = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in skip and not name.startswith(".")]
        files += (Path(folder, name) for name in names if not name.startswith("."))
    return sorted(files)


def _is_utf8(path: Path) -> bool:
    content = path.read_bytes()
    return content.decode(errors="ignore").encode() == content


def read_documents(
    files: Sequence[Path], text_field: str, *, longest: int, passage: int
) -> Iterator[tuple[bytes, bool]]:
    """Each document as UTF-8, and whether it ends there.

    One that is over `longest` characters comes as passages of at most `passage`.
    """
    for path in files:
        try:
            for blocks in _documents_in(path, text_field):
                for text, ends in _cut(blocks, longest, passage):
                    if text and not text.isspace():
                        yield text.encode(errors="replace"), ends
        except UnicodeDecodeError:
            raise InputError(
                f"{path} is not UTF-8 text. Save it as UTF-8; a file of token ids ends in .bin."
            ) from None
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}") from None


def _documents_in(path: Path, text_field: str) -> Iterator[Iterable[str]]:
    """A document is a series of blocks, so that a text file of any size can stream."""
    if kind_of(path) == ".parquet":
        yield from ([text] for text in _parquet_texts(path, text_field))
        return
    import pyarrow

    compression = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}.get(path.suffix.lower())
    with io.TextIOWrapper(pyarrow.input_stream(path, compression), "utf-8-sig") as stream:
        if kind_of(path) in JSON_LINES:
            yield from ([text] for text in _json_texts(stream, path, text_field))
        else:
            yield iter(lambda: stream.read(READ_CHARS), "")


def json_objects(lines: TextIO, path: Path, example: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, and its place for a message."""
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, line {number}: {line.strip()[:40]!r} is not one whole JSON object. "
                f"JSON Lines has one per line, like {example}."
            )
        yield f"{path}, line {number}", record


def _json_texts(lines: TextIO, path: Path, text_field: str) -> Iterator[str]:
    for place, record in json_objects(lines, path, f'{{"{text_field}": "..."}}'):
        if not isinstance(text := record.get(text_field, 0), str | None):
            raise _no_text(place, text_field, record)
        yield text or ""


def _parquet_texts(path: Path, text_field: str) -> Iterator[str]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=READ_CHARS, pre_buffer=False) as table:
        fields = table.schema_arrow.names
        if text_field not in fields:
            raise _no_text(str(path), text_field, fields)
        for batch in table.iter_batches(256, columns=[text_field]):
            for text in batch[0].to_pylist():
                if not isinstance(text, str | None):
                    raise _no_text(str(path), text_field, fields)
                yield text or ""


def _no_text(place: str, text_field: str, fields: Iterable[str]) -> InputError:
    return InputError(
        f"{place}: there is no text in a field {text_field!r}. The fields are "
        f"{', '.join(map(repr, fields)) or 'none'}. Set text_field to the one with the text."
    )


def _cut(blocks: Iterable[str], longest: int, passage: int) -> Iterator[tuple[str, bool]]:
    held = ""
    for block in blocks:
        held, start = held + block, 0
        if len(held) > longest:
            longest = passage
            while len(held) - start > passage:
                stop = _break_before(held, start + passage // 2, start + passage)
                yield held[start:stop], False
                start = stop
            held = held[start:]
    yield held, True


def _break_before(text: str, earliest: int, latest: int) -> int:
    for gap in ("\n\n", "\n", " "):
        if (found := text.rfind(gap, earliest, latest)) >= 0:
            return found
    return latest
