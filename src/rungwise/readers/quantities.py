"""A sheet's columns as numbers in rungwise's units, or a refusal where the unit is in doubt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, ParamsConvention
from rungwise.readers.columns import COUNTS, LABELS, Match, describe_header, recognise
from rungwise.readers.numbers import parse_numbers
from rungwise.readers.sheets import Sheet

CONVENTIONS: tuple[ParamsConvention, ...] = get_args(ParamsConvention)
SMALLEST_COUNT = 1000  # of parameters or tokens; anything less is in millions or billions
PLAUSIBLE_TOKENS_PER_PARAM = (2e-2, 2e5)
SHORTEST_SEQUENCE = 64
_SPLITS_A_BATCH = re.compile(r"accum|world.?size|(n|num).?(gpus?|devices)$", re.IGNORECASE)
STEP_TOLERANCE = 0.02  # nominal token counts are rounded to whole steps


@dataclass
class Quantities:
    """Numeric columns by quantity, and where each came from."""

    sheet: Sheet
    matches: Mapping[str, Match]
    values: dict[str, Floats] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    convention: ParamsConvention = "params"

    def put(self, quantity: str, values: Floats, origin: str) -> None:
        self.values[quantity], self.origins[quantity] = values, origin

    def has(self, *quantities: str) -> bool:
        return all(quantity in self.values for quantity in quantities)

    def refuse(self, problem: str) -> InputError:
        return InputError(f"{self.sheet.name}: {problem}")

    def refuse_missing(self, quantity: str, meaning: str) -> InputError:
        return InputError(
            f"{self.sheet.name} has no column for {meaning}. "
            f"{describe_header(quantity, list(self.sheet.columns))} "
            f"Name it with --column {quantity}=NAME."
        )


def uses_decimal_comma(sheet: Sheet, matches: Mapping[str, Match]) -> bool:
    """Whether the rates and losses, which are never in the thousands, hold commas."""
    reals = [match.column for name, match in matches.items() if name not in COUNTS | LABELS]
    return any("," in cell and "." not in cell for name in reals for cell in sheet.columns[name])


def read_quantities(sheet: Sheet, matches: Mapping[str, Match]) -> Quantities:
    """Parse the matched columns, and derive the batch, tokens and size where they are implied."""
    found = Quantities(sheet, matches)
    decimal_comma = uses_decimal_comma(sheet, matches)
    for quantity, match in matches.items():
        if quantity not in LABELS:
            unit = f" x {match.factor:,.0f}" if match.factor != 1 else ""
            found.put(quantity, _parse(sheet, match, decimal_comma), f"{match.column}{unit}")
    _choose_size(found)
    if not found.has("tokens") and found.has("flops", "params"):
        size = "active_params" if found.has("active_params") else "params"
        found.put("tokens", _over_six(found, size), f"flops / (6 x {size})")
    _settle_batch(found)
    if not found.has("tokens") and found.has("steps", "batch_tokens"):
        tokens = found.values["steps"] * found.values["batch_tokens"]
        found.put("tokens", tokens, "steps x batch_tokens")
    if not found.has("params") and found.has("flops", "tokens"):
        found.put("params", _over_six(found, "tokens"), "flops / (6 x tokens)")
    if not found.has("params"):
        raise found.refuse_missing("params", "the number of parameters")
    if not found.has("tokens"):
        raise found.refuse_missing("tokens", "the training tokens or FLOPs")
    return found


def _parse(sheet: Sheet, match: Match, decimal_comma: bool) -> Floats:
    cells, count = sheet.columns[match.column], match.quantity in COUNTS

    def refuse(cell: str, problem: str) -> InputError:
        row = sheet.rows[cells.index(cell)]
        return InputError(f"{sheet.name}, row {row}: {match.column} is {cell[:40]!r}, {problem}")

    try:
        values = parse_numbers(cells, count=count, decimal_comma=decimal_comma) * match.factor
    except ValueError as error:
        example = "125M, 7e9 or 2048" if count else "0.003 or 3e-3"
        raise refuse(error.args[0], f"which is no number. Write it like {example}.") from None
    small = np.where((values > 0) & (values < SMALLEST_COUNT), values, 0)
    if count and (split := np.abs(small - np.round(small)) > 1e-6).any():
        raise refuse(
            cells[int(split.argmax())],
            "which is no whole count. Write it out in full, or give the column's unit, as in "
            f'--column "{match.quantity}={match.column}*1e6" for millions.',
        )
    return values


def _over_six(found: Quantities, divisor: str) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return found.values["flops"] / (6 * found.values[divisor])


def _choose_size(found: Quantities) -> None:
    """N is `params` when present. Mapping `params` to another count keeps that count's name."""
    present: list[ParamsConvention] = [name for name in CONVENTIONS if found.has(name)]
    filled = [name for name in present if np.isfinite(found.values[name]).any()]
    for name in (filled or present)[:1]:
        own = recognise(found.matches[name].column)
        renamed = [c for c in CONVENTIONS if name == "params" and own and own.quantity == c]
        found.convention = renamed[0] if renamed else name
        found.put("params", found.values[name], found.origins[name])


def _settle_batch(found: Quantities) -> None:
    quantity = next((name for name in ("batch_sequences", "batch") if found.has(name)), None)
    if found.has("batch_tokens"):
        _require_batch_in_tokens(found)
    if found.has("batch_tokens") or quantity is None:
        return
    batch, column = found.values[quantity], found.origins[quantity]
    if not len(batch):  # only a header, so there is no unit to doubt
        found.put("batch_tokens", batch, column)
    if not np.isfinite(batch).any():
        return
    length = found.values.get("seq_len")
    known_sequences = quantity == "batch_sequences"
    if length is not None and known_sequences:
        found.put("batch_tokens", batch * length, f"{column} x seq_len")
    elif (unit := _tokens_per_unit(found, batch)) is not None:
        origin = f"{column} x {unit:,}, since tokens = {column} x {unit:,} x steps"
        found.put("batch_tokens", batch * unit, origin)
    elif splitter := _batch_splitter(found, found.matches[quantity]):
        raise found.refuse(
            f"{column} may be the batch of one device or micro-step, since there is also "
            f"{splitter!r}. Add a batch_tokens column with the tokens of one optimizer step."
        )
    elif length is not None and (batch < length).any():
        origin = f"{column} x seq_len, since a batch of tokens cannot be below one sequence"
        found.put("batch_tokens", batch * length, origin)
    elif known_sequences:
        raise found.refuse(
            f"{column} counts sequences, and nothing gives their length. Add a seq_len column, "
            f'or give it as in --column "batch_tokens={column}*2048".'
        )
    else:
        raise found.refuse(
            f"{column} (such as {np.nanmax(batch):g}) may count sequences or tokens. Say which: "
            f'--column "batch_tokens={column}" for tokens, or '
            f'--column "batch_tokens={column}*2048" for sequences of 2048.'
        )


def _require_batch_in_tokens(found: Quantities) -> None:
    unit, column = (
        _tokens_per_unit(found, found.values["batch_tokens"]),
        found.origins["batch_tokens"],
    )
    if unit is not None and unit >= SHORTEST_SEQUENCE:
        raise found.refuse(
            f"{column} is taken as tokens, but by {found.origins['steps']} a step holds {unit:,} "
            f'times as many. If it counts sequences, pass --column "batch_tokens={column}*{unit}".'
        )


def _batch_splitter(found: Quantities, batch: Match) -> str | None:
    """A column that says that a step was split, beside a batch that does not say it is global."""
    if batch.rank < 0 or re.search("global|total|gbs", batch.column, re.IGNORECASE):
        return None
    splitters = (name for name in found.sheet.columns if _SPLITS_A_BATCH.search(name))
    return next((name for name in splitters if set(found.sheet.columns[name]) - {"1", ""}), None)


def _tokens_per_unit(found: Quantities, batch: Floats) -> int | None:
    """What one unit of the batch holds, where tokens = batch x unit x steps throughout."""
    if not found.has("tokens", "steps"):
        return None
    with np.errstate(divide="ignore", invalid="ignore"):
        units = found.values["tokens"] / (batch * found.values["steps"])
    units = units[np.isfinite(units) & (units > 0.5)]
    if not units.size:
        return None
    middle = float(np.median(units))
    power_of_two = 2 ** round(np.log2(middle))
    unit = power_of_two if abs(middle / power_of_two - 1) < STEP_TOLERANCE else round(middle)
    return int(unit) if np.mean(np.abs(units / unit - 1) < STEP_TOLERANCE) >= 0.9 else None


def require_plain_counts(found: Quantities) -> None:
    """Refuse sizes and token counts that only make sense in millions or billions."""
    params, tokens = found.values["params"], found.values["tokens"]
    usable = np.isfinite(params) & np.isfinite(tokens) & (params > 0) & (tokens > 0)
    if found.sheet.from_study or not usable.any():
        return
    size, length = float(np.median(params[usable])), float(np.median(tokens[usable]))
    ratio = float(np.median(tokens[usable] / params[usable]))
    fewest, most = PLAUSIBLE_TOKENS_PER_PARAM
    both_small = size < 10 * SMALLEST_COUNT and length < 200 * SMALLEST_COUNT
    if size < SMALLEST_COUNT or ratio > most or both_small:
        quantity: str = found.convention if "params" not in found.matches else "params"
    elif length < SMALLEST_COUNT or ratio < fewest:
        quantity = "tokens" if "tokens" in found.matches else "flops"
    else:
        return
    column = found.matches[quantity].column if quantity in found.matches else "NAME"
    raise found.refuse(
        f"a typical row has {size:,.6g} parameters and {length:,.6g} tokens, so {column} does not "
        "look like a plain count. Write counts in full (125M, 7e9), or give the unit, as in "
        f'--column "{quantity}={column}*1e6" for millions.'
    )
