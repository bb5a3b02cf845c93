"""A table of runs whose `log` column names each run's log, completed from those logs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rungwise.core.errors import InputError
from rungwise.readers.columns import Match
from rungwise.readers.logs.ending import final_training_loss, final_validation_loss, find_divergence
from rungwise.readers.logs.files import read_logs
from rungwise.readers.logs.series import OPTIMIZER_STEPS, RunLog
from rungwise.readers.numbers import is_blank, parse_number
from rungwise.readers.quantities import STEP_TOLERANCE
from rungwise.readers.sheets import Sheet

# A quantity comes from the logs only if the table gives it in no other way.
_GIVEN_BY = {"tokens": {"flops"}, "batch_tokens": {"batch", "batch_sequences"}}


def fill_from_logs(
    sheet: Sheet, matches: Mapping[str, Match], column: str
) -> tuple[Sheet, tuple[str, ...]]:
    """The sheet with its blanks filled, and caveats. A row that has its loss keeps it."""
    cells = {name: sheet.columns[match.column] for name, match in matches.items()}
    logs = {
        row: _read(sheet, row, path)
        for row, path in enumerate(sheet.columns[column])
        if not is_blank(path) and ("loss" not in cells or is_blank(cells["loss"][row]))
    }
    if not logs:
        return sheet, ()
    found = {row: _settings(log) for row, log in logs.items()}
    status = {row: _status(log, _counts(sheet, matches, row)) for row, log in logs.items()}
    usable = {row: logs[row] for row in logs if status[row] in ("finished", "unknown")}
    losses, caveats = _final_losses(sheet, usable)
    for row in logs:
        found[row]["loss"] = losses.get(row, math.nan)
    columns = dict(sheet.columns)
    for name in ("loss", "lr", "tokens", "batch_tokens"):
        values = {row: own[name] for row, own in found.items() if name in own}
        if values and (name in matches or not _GIVEN_BY.get(name, set()) & matches.keys()):
            match = matches.get(name, Match(name, name))
            columns[match.column] = [
                f"{values[row] / match.factor:.10g}" if row in values and is_blank(cell) else cell
                for row, cell in enumerate(cells.get(name, [""] * len(sheet.rows)))
            ]
    columns[matches["status"].column if "status" in matches else "status"] = [
        status[row] if status.get(row) in ("diverged", "unfinished") else cell
        for row, cell in enumerate(cells.get("status", [""] * len(sheet.rows)))
    ]
    if unknown := list(status.values()).count("unknown"):
        caveats.append(
            f"{sheet.name}: {unknown} of the logs do not say whether their run finished, and are "
            "taken as finished. Add a steps column to have that checked."
        )
    return replace(sheet, columns=columns), tuple(caveats)


def _read(sheet: Sheet, row: int, cell: str) -> RunLog:
    place, path = f"{sheet.name}, row {sheet.rows[row]}", Path(sheet.name).parent / cell
    matching = [] if path.exists() else sorted(path.parent.glob(path.name))
    try:
        runs = read_logs(*matching or [path])
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if len(runs) > 1:
        raise InputError(f"{place}: {cell} holds {len(runs)} runs. Name the log of just one.")
    return runs[0]


def _settings(log: RunLog) -> dict[str, float]:
    found = {}
    # A log that starts late, or that ends in the warm-up, has missed the peak.
    if (rates := log.series.get("lr")) and rates.step[0] <= max(rates.interval, 1):
        logged = rates.alive().value
        if len(logged) and logged.argmax() < len(logged) - 1:
            found["lr"] = float(logged.max())
    if log.batch_tokens:
        found["batch_tokens"] = log.batch_tokens
    if log.batch_tokens and log.planned_steps:
        found["tokens"] = log.batch_tokens * log.planned_steps
    elif log.batch_tokens and log.step_unit == OPTIMIZER_STEPS:
        found["tokens"] = log.batch_tokens * log.last_step
    if "tokens" in log.series and (log.finished or "tokens" not in found):
        found["tokens"] = float(log.series["tokens"].value[-1])
    return found


def _counts(sheet: Sheet, matches: Mapping[str, Match], row: int) -> dict[str, float]:
    """The row's own word on its length. A cell that is no number is refused later."""
    counts = {}
    for name in {"steps", "tokens", "batch_tokens"} & matches.keys():
        try:
            value = parse_number(sheet.columns[matches[name].column][row]) * matches[name].factor
        except ValueError:
            continue
        if value > 0:
            counts[name] = value
    return counts


def _status(log: RunLog, counts: Mapping[str, float]) -> str:
    if find_divergence(log):
        return "diverged"
    finished, batch = log.finished, counts.get("batch_tokens", log.batch_tokens)
    steps = counts.get("steps") or (counts.get("tokens", 0) / batch if batch else 0)
    if finished is None and "tokens" in counts and "tokens" in log.series:
        finished = log.series["tokens"].value[-1] >= (1 - STEP_TOLERANCE) * counts["tokens"]
    elif finished is None and steps and log.step_unit == OPTIMIZER_STEPS:
        finished = log.reaches((1 - STEP_TOLERANCE) * steps)
    return "unknown" if finished is None else "finished" if finished else "unfinished"


def _final_losses(sheet: Sheet, logs: Mapping[int, RunLog]) -> tuple[dict[int, float], list[str]]:
    """One kind of loss for all, since the gap between the kinds would pass for an effect."""
    lacking = []
    for final, kind in (
        (final_validation_loss, "its final validation loss"),
        (final_training_loss, "its mean training loss over the last 1% of the run"),
    ):
        losses = {row: loss for row, log in logs.items() if (loss := final(log)) is not None}
        if len(losses) == len(logs):
            return losses, [f"{sheet.name}: a log gives {kind}."] * bool(logs)
        lacking.append(sheet.rows[min(logs.keys() - losses.keys())])
    raise InputError(
        f"{sheet.name}: the log of row {lacking[0]} has no final validation loss, and that of row "
        f"{lacking[1]} no training loss. Evaluate those runs and fill in their loss."
    )
