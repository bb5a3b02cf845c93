"""Tables of runs and of targets, from files, study folders and DataFrames."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rungwise.core.errors import InputError
from rungwise.core.plan import Plan
from rungwise.core.runs import ParamsConvention, RunTable
from rungwise.readers import columns as names
from rungwise.readers.columns import Match
from rungwise.readers.filters import Filter
from rungwise.readers.numbers import is_blank
from rungwise.readers.quantities import (
    Quantities,
    read_quantities,
    require_plain_counts,
    uses_decimal_comma,
)
from rungwise.readers.reading import (
    TABLE_COLUMNS,
    ColumnUse,
    Reading,
    cell_labels,
    join_readings,
)
from rungwise.readers.screening import (
    Mask,
    has_counts,
    no_loss,
    says_diverged,
    screen_numbers,
    screen_text,
    typed_cells,
)
from rungwise.readers.sheets import Sheet, Source, load_sheet

SEPARATE_EXPERIMENTS = ("dataset", "tokenizer", "optimizer", "experiment", "schedule")
LOG_COLUMNS = ("log", "log_file", "log_path", "log_dir")
_BETTER_LOSS = re.compile(r"(smooth|e?val)[a-z]*.loss", re.IGNORECASE)


@np.errstate(over="ignore", invalid="ignore")  # a row with absurd counts is set aside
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
    reading = join_readings(
        [_read_sheet(sheet, mapping, filters, require_loss) for sheet in sheets]
    )
    if require_loss and not len(reading.table) and any(len(s.rows) for s in sheets) and where:
        reasons = "; ".join(map(str, reading.set_aside))
        raise InputError(f"No run is left. Loosen the filters. Set aside: {reasons}.")
    return replace(reading, caveats=reading.caveats + mixture_caveats(reading.table))


@np.errstate(over="ignore", invalid="ignore")
def read_targets(source: "Source | Plan", convention: ParamsConvention = "params") -> RunTable:
    """The runs to predict, in order, with parameters counted by `convention`. A plan is one."""
    if isinstance(source, Plan):
        return _planned_target(source, convention)
    sheet = load_sheet(source)
    if "settings.lr" in sheet.columns and isinstance(source, str | Path):
        return _planned_target(Plan.load(source), convention)
    matches = _match(sheet, {})
    sizes = matches.get(convention) or matches.get("params")
    counts: dict[str, Match] = {
        name: matches[name] for name in ("tokens", "flops") if name in matches
    }
    if len(counts) + bool(sizes) < 2:
        raise InputError(
            f"{sheet.name} needs the columns params and tokens. "
            + names.describe_header("tokens" if sizes else "params", list(sheet.columns))
        )
    found = read_quantities(sheet, {**counts, **({"params": sizes} if sizes else {})})
    require_plain_counts(found)
    params, tokens = found.values["params"], found.values["tokens"]
    if faulty := [*sheet.ragged, *sheet.rows[~has_counts(found)]]:
        raise InputError(
            f"{sheet.name}, row {min(faulty)}: a target needs its params and tokens, "
            "like 7B,140B. Complete or remove the row."
        )
    if not len(params):
        raise InputError(f"{sheet.name} lists no target. Add a row like 7B,140B.")
    return RunTable.of(params=params, tokens=tokens, params_convention=convention)


def _planned_target(plan: Plan, convention: ParamsConvention) -> RunTable:
    target = plan.target
    dense = target.params if convention == "active_params" else None
    if not (params := getattr(target, convention) or dense):
        raise InputError(
            f"The runs count {convention}, which the plan does not give. Plan with --model, or "
            "name the target with --params and --tokens."
        )
    return RunTable.of(
        params=float(params), tokens=float(target.tokens), params_convention=convention
    )


def groups(table: RunTable, by: str | Sequence[str]) -> dict[str, RunTable]:
    """The table split by the values of one or more columns, in order of first appearance."""
    available = {**table.extra, **{name: getattr(table, name) for name in TABLE_COLUMNS}}
    labels = []
    for name in [by] if isinstance(by, str) else by:
        if not (column := names.find_column(name, list(available))):
            hint = names.describe_header(name, list(available))
            raise InputError(f"The table has no column {name!r} to group by. {hint}")
        labels.append(cell_labels(available[column]))
    rows: dict[str, list[int]] = {}
    for row, parts in enumerate(zip(*labels, strict=True)):
        rows.setdefault(", ".join(parts), []).append(row)
    return {label: table.take(np.array(members)) for label, members in rows.items()}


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
    sheet, set_aside = screen_text(sheet, _match(sheet, mapping), filters)
    sheet, log_caveats = _with_logs(sheet, mapping)
    matches = _match(sheet, mapping)
    if log_caveats is not None:  # the logs have said which runs never finished
        sheet, unfinished = screen_text(replace(sheet, ragged=()), matches, ())
        set_aside += unfinished
    found = read_quantities(sheet, matches)
    if require_loss and not found.has("loss") and len(sheet.rows):
        raise found.refuse_missing("loss", "the final loss")
    require_plain_counts(found)
    table = _build_table(found)
    keep, unusable = screen_numbers(found, table, filters, require_loss)
    set_aside += unusable
    origins = {**found.origins, **{q: m.column for q, m in matches.items() if q in names.LABELS}}
    used = [
        ColumnUse(source=sheet.name, name=quantity, origin=origins[quantity])
        for quantity in names.ALIASES
        if quantity in origins and quantity != "batch"
    ]
    caveats = _choice_caveats(found, keep) + (log_caveats or ())
    return Reading(table.take(keep), tuple(used), tuple(set_aside), caveats)


def _with_logs(sheet: Sheet, mapping: Mapping[str, str]) -> tuple[Sheet, tuple[str, ...] | None]:
    column = next((name for name in sheet.columns if names.plain_name(name) in LOG_COLUMNS), None)
    if column is None or not len(sheet.rows):
        return sheet, None
    from rungwise.readers.logs.runs import fill_from_logs  # loads Arrow, which few tables need

    return fill_from_logs(sheet, _match(sheet, mapping), column)


def _build_table(found: Quantities) -> RunTable:
    sheet, matches = found.sheet, found.matches
    unknown = np.full(len(sheet.rows), np.nan)
    numbers = {name: found.values.get(name, unknown) for name in TABLE_COLUMNS}
    six_nd = 6 * numbers["params"] * numbers["tokens"]
    numbers["flops"] = np.where(numbers["flops"] > 0, numbers["flops"], six_nd)
    numbers["loss"] = np.where(says_diverged(found), np.nan, numbers["loss"])
    used = {match.column for name, match in matches.items() if name in TABLE_COLUMNS}
    comma = uses_decimal_comma(sheet, matches)
    extra = {n: typed_cells(cells, comma) for n, cells in sheet.columns.items() if n not in used}
    extra |= {n: v for n, v in found.values.items() if n not in (*TABLE_COLUMNS, "batch")}
    if "optimizer" in matches:
        named = matches["optimizer"].column
        if names.plain_name(named) == "optimizer":
            del extra[named]
        extra["optimizer"] = np.array(sheet.columns[named], dtype=object)
    return RunTable(
        **numbers, trunk=_trunks(found), params_convention=found.convention, extra=extra
    )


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


def _choice_caveats(found: Quantities, keep: Mask) -> tuple[str, ...]:
    if not found.has("loss"):
        return ()
    caveats, column = [], found.matches["loss"].column
    if "status" not in found.matches and (empty := int(no_loss(found)[keep].sum())):
        caveats.append(
            f"{found.sheet.name}: runs with an empty loss ({empty:,}) count as diverged. If they "
            "never finished, remove them or add a status column."
        )
    for name in ("lr", "batch_tokens", "weight_decay"):
        absent = np.isnan(found.values[name][keep]) if found.has(name) else np.array([])
        if absent.any() and not absent.all():
            caveats.append(
                f"{found.sheet.name}: {absent.sum():,} of the runs have no {name}, the first in "
                f"row {found.sheet.rows[keep][absent][0]}. Fill it in."
            )
    better = [name for name in found.sheet.columns if _BETTER_LOSS.fullmatch(name)]
    if better and column not in better and found.matches["loss"].rank >= 0:
        caveats.append(
            f"{found.sheet.name}: the loss is read from {column!r}. If {better[0]!r} is the less "
            f'noisy one, pass --column "loss={better[0]}".'
        )
    active = found.values.get("active_params", found.values["params"])
    if (active < 0.9 * found.values["params"])[keep].any():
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
            values = [label for label in dict.fromkeys(cell_labels(cells)) if label]
            if len(values) > 1:
                caveats.append(
                    f"The runs mix {len(values)} values of {name}, and one law cannot describe "
                    f'them all. Choose one, as in --where "{name}={values[0]}".'
                )
    return tuple(caveats)
