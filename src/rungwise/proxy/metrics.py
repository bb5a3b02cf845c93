"""metrics.jsonl: a line per batch, with more on the last line of each window."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from rungwise.core.files import write_whole

FORMAT_VERSION = 1


def cut_back(path: Path, batches: int) -> None:
    """Drop a torn line, and what was logged after the checkpoint that a run resumes from."""

    def is_kept(line: bytes) -> bool:
        with suppress(ValueError, KeyError, TypeError):
            return line.endswith(b"\n") and bool(json.loads(line)["batch_number"] <= batches)
        return False

    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    kept = list(takewhile(is_kept, lines))
    write_whole(path, b"".join(kept))


def append(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    lines = (json.dumps(_strict({"format_version": FORMAT_VERSION} | row)) + "\n" for row in rows)
    with path.open("a") as log:
        log.write("".join(lines))


def _strict(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, and null would pass for a value that was not logged."""
    return {
        key: (float(f"{value:.6g}") if math.isfinite(value) else str(value))
        if isinstance(value, float)
        else value
        for key, value in row.items()
    }
