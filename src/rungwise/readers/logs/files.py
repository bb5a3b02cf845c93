"""From paths to runs: which reader takes a file, and what each run is called."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

import numpy as np

from rungwise.core.errors import InputError, require_file_within
from rungwise.readers.logs.events import is_event_file, read_events
from rungwise.readers.logs.series import LAST_STEP, Records, RunLog
from rungwise.readers.logs.states import read_outcome, read_trainer_state
from rungwise.readers.logs.stitch import stitch
from rungwise.readers.logs.tabular import read_table
from rungwise.readers.logs.text import read_text
from rungwise.readers.sheets import TAIL_CHARS, collector_paused, ends_torn

MAX_LOG_BYTES = 4_000_000_000
_EVENT_FILES = "*tfevents*"
_NAMED_BY_FOLDER = (_EVENT_FILES, "trainer_state.json", "result.json")
_IN_A_FOLDER = (_NAMED_BY_FOLDER, ("*.log", "*.out", "log*.txt"), ("*.csv", "*.jsonl"))


@collector_paused()
def read_logs(*paths: str | Path, loss: str | None = None, separate: bool = False) -> list[RunLog]:
    """The runs in these files and folders, with their restarts joined.

    `loss` names the column or key to judge. `separate` joins nothing across files or columns.
    """
    files = list({file.resolve(): file for path in paths for file in _files(Path(path))}.values())
    if not files:
        raise InputError("Give at least one log.")
    sources: list[tuple[str, Records]] = []
    lossless = []
    for file, name in zip(files, _names(files), strict=True):
        found = [records for records in _read_file(file, name, loss) if _has_loss(records)]
        lossless += [file] * (not found)
        for records in found:
            _require_steps(file, records)
            by_folder = records.about.format == "TensorBoard" and file.match(_EVENT_FILES)
            sources.append((str(file.parent) if by_folder else records.about.sources[0], records))
    # TensorBoard writers leave files without scalars behind.
    if faulty := [file for file in lossless if not sources or not file.match(_EVENT_FILES)]:
        raise InputError(
            f"{faulty[0]} holds no loss at any step. If a column or key of another name has it, "
            "name that with --loss."
            if loss is None
            else f"{faulty[0]} has no column or key {loss!r}. Check the spelling of --loss."
        )
    return _told_apart(stitch(sources, across=not separate))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for patterns in _IN_A_FOLDER:
        if found := sorted(file for pattern in patterns for file in path.rglob(pattern)):
            return found
    raise InputError(f"{path} holds no file that looks like a log. Name the files themselves.")


def _names(files: Sequence[Path]) -> list[str]:
    """Each path without what all of them share."""
    whole = [file.absolute() for file in files]
    paths = [
        path.parent if any(map(path.match, _NAMED_BY_FOLDER)) else path.with_suffix("")
        for path in whole
    ]
    shared = commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _read_file(path: Path, name: str, loss: str | None) -> Iterator[Records]:
    try:
        require_file_within(path, MAX_LOG_BYTES, "Keep only the lines that hold the loss.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if is_event_file(data) or path.match(_EVENT_FILES):
        yield read_events(data, name, str(path), loss)
        return
    if not data.strip():
        raise InputError(f"{path} is empty. Give it once the trainer has logged a step.")
    fields = None
    with suppress(ValueError, RecursionError):  # then it is text, or the table reader says why
        fields = json.loads(data) if b"{" in data[:64] else None
    if isinstance(fields, dict) and "log_history" in fields:
        yield read_trainer_state(fields, name, str(path), loss)
    elif isinstance(fields, dict) and {"curve", "status"} <= fields.keys():
        yield read_outcome(fields, name, str(path))
    elif records := read_text(data, name, str(path)):
        yield records
    else:
        yield from read_table(
            path, name, loss, torn=ends_torn(data[-TAIL_CHARS:].decode("latin-1"))
        )


def _require_steps(path: Path, records: Records) -> None:
    # Some trainers number the evaluation before training -1.
    steps = records.step[np.argmax(records.step >= 0) :]
    if len(odd := steps[(steps < 0) | (steps > LAST_STEP)]):
        raise InputError(f"{path} has a step of {odd[0]:g}. Mend or remove that line.")


def _has_loss(records: Records) -> bool:
    losses = (rows for metric, (rows, _) in records.metrics.items() if metric.endswith("loss"))
    return any(np.isfinite(records.step[rows]).any() for rows in losses if len(rows))


def _told_apart(runs: list[RunLog]) -> list[RunLog]:
    totals, seen = Counter(run.name for run in runs), Counter[str]()
    named = []
    for run in runs:
        seen[run.name] += 1
        name = f"{run.name} #{seen[run.name]}" if totals[run.name] > 1 else run.name
        named.append(replace(run, name=name))
    return named
