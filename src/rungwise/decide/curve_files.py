"""Loss curves as users have them: a few rows of step, rate and loss, or a sweep's folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rungwise.core.errors import InputError, require_train_extra
from rungwise.core.recipe import Recipe
from rungwise.core.runs import Floats
from rungwise.core.schedules import Schedule, lr_factor, sample_steps
from rungwise.core.trial import Outcome, Trial
from rungwise.decide.curve_law import Steps
from rungwise.readers.columns import describe_header, find_column, match_columns
from rungwise.readers.numbers import parse_numbers
from rungwise.readers.sheets import Sheet, Source, load_sheet

MAX_STEPS = 10_000_000
_STEP_NAMES = ("step", "steps", "global_step", "iteration", "iter")
_SHORT_GAP = 0.05  # of a run: across a longer gap, two rows are the corners of a ramp


@dataclass(frozen=True)
class Curve:
    name: str
    rates: Floats = field(repr=False)  # at every step from 0
    steps: Steps = field(repr=False)  # of the rows
    loss: Floats = field(repr=False)  # per row; NaN where it was not measured
    warmup_steps: int


def read_curve(
    source: Source,
    warmup_steps: int | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    require_loss: bool = True,
) -> Curve:
    """A table of step, lr and loss. Without `warmup_steps`, its rows must show the warm-up."""
    mapping = dict(columns or {})
    sheet = load_sheet(source, [*_STEP_NAMES, *mapping.values()])
    if sheet.ragged:
        raise InputError(
            f"{sheet.name}, row {sheet.ragged[0]}: it is cut short, or its cells do not line up "
            "with the header. Mend or remove it."
        )
    steps, rates = (_column(sheet, name, mapping) for name in ("step", "lr"))
    loss = _column(sheet, "loss", mapping) if require_loss else np.full(len(steps), np.nan)
    filled = np.isfinite(steps) | np.isfinite(rates) | np.isfinite(loss)
    whole = (steps >= 0) & (steps <= MAX_STEPS) & (steps == np.round(steps))
    faults = {
        f"the step must be a whole number from 0 to {MAX_STEPS:,}": filled & ~whole,
        "the rate must be finite and not negative": (rates < 0) | np.isinf(rates),
        "the loss must be finite and positive": (loss <= 0) | np.isinf(loss),
    }
    for reason, faulty in faults.items():
        if faulty.any():
            raise InputError(f"{sheet.name}, row {sheet.rows[faulty][0]}: {reason}. Mend the row.")
    if not (rates > 0).any():
        raise InputError(f"{sheet.name} has no positive lr. Add rows like 2000,3e-4,3.71.")
    rows, known = steps[filled].astype(np.int64), np.isfinite(rates[filled])
    # After a restart, the later row of a step is the one that counts.
    knots, last = np.unique(rows[known][::-1], return_index=True)
    knot_rates = rates[filled][known][::-1][last]
    if warmup_steps is None:
        warmup_steps = _visible_warmup(sheet.name, knots, knot_rates)
    if warmup_steps >= rows.max():
        raise InputError(
            f"{sheet.name} ends at step {rows.max():,}, inside the warm-up of {warmup_steps:,} "
            "steps. Check --warmup-steps."
        )
    every = rates_between(knots, knot_rates, warmup_steps, int(rows.max()))
    return Curve(sheet.name, every, rows, loss[filled], warmup_steps)


def rates_between(steps: Steps, rates: Floats, warmup_steps: int, last_step: int) -> Floats:
    """Every step's rate: a linear warm-up, then straight lines between the rows.

    A lone change between two level stretches is a jump, at the roundest step of its gap.

    >>> rates_between(np.array([2, 4]), np.array([1.0, 0.5]), 2, 4).tolist()
    [0.0, 0.5, 1.0, 0.75, 0.5]
    """
    knots = dict(zip(steps.tolist(), rates.tolist(), strict=True))
    level = np.diff(rates) == 0
    for row in 1 + np.flatnonzero(level[:-2] & ~level[1:-1] & level[2:]):
        start, end = int(steps[row]), int(steps[row + 1])
        if end - start <= _SHORT_GAP * last_step:
            jump = next(s for digits in range(7, -1, -1) if (s := end - end % 10**digits) > start)
            knots |= {jump - 1: rates[row], jump: rates[row + 1]}
    knots.setdefault(warmup_steps, rates[np.searchsorted(steps[:-1], warmup_steps)])
    knots.setdefault(0, 0.0)
    order = sorted(knots)
    return np.asarray(np.interp(np.arange(last_step + 1), order, [knots[step] for step in order]))


def planned_curve(schedule: Schedule, peak_lr: float, steps: int, *, rows: int = 200) -> Curve:
    """A run that is yet to be made, with `rows` steps to predict after its warm-up."""
    if not schedule.warmup_steps + max(schedule.decay_steps, 1) <= steps <= MAX_STEPS:
        raise InputError(
            f"A run of {steps:,} steps must hold its warm-up and its decay, and be at most "
            f"{MAX_STEPS:,} long. Change --steps."
        )
    if not 0 < peak_lr < np.inf:
        raise InputError(f"A peak rate of {peak_lr:g} is not positive. Give one like 3e-4.")
    knots = sample_steps(schedule, steps, 200)
    factors = np.interp(np.arange(steps), knots, [lr_factor(schedule, s, steps) for s in knots])
    shown = np.unique(np.linspace(steps - 1, schedule.warmup_steps, rows).round().astype(np.int64))
    unknown = np.full(len(shown), np.nan)
    return Curve(schedule.kind, peak_lr * factors, shown, unknown, schedule.warmup_steps)


def read_trained(folder: Path) -> Curve:
    """The output of `rungwise train`, whose checkpoint holds the recipe."""
    require_train_extra("safetensors")
    from safetensors import SafetensorError, safe_open

    path = folder / "checkpoint.safetensors"
    try:
        with safe_open(path, framework="numpy") as stored:
            trial = Trial.model_validate_json((stored.metadata() or {}).get("trial", ""))
    except (SafetensorError, OSError, ValueError):
        raise InputError(
            f"{path} is missing or damaged, so the run's schedule is unknown. Give a table of "
            "step, lr and loss."
        ) from None
    curve = trained_curve(trial.recipe, Outcome.load(folder / "result.json"))
    return replace(curve, name=str(folder))


def trained_curve(recipe: Recipe, outcome: Outcome) -> Curve:
    """The training loss of a finished run of the built-in trainer, at a constant batch."""
    if outcome.status != "finished" or recipe.tokens != recipe.steps * recipe.batch_tokens:
        raise InputError("A curve law needs a run that finished, at one batch size. Give another.")
    tokens, loss = np.array(outcome.curve).T
    ends = np.append(0, tokens / recipe.batch_tokens)
    middles = ((ends[:-1] + ends[1:] - 1) / 2).round().astype(np.int64)  # each loss is a mean
    planned = planned_curve(recipe.schedule, recipe.lr, recipe.steps)
    return replace(planned, name=f"the run of {recipe.steps:,} steps", steps=middles, loss=loss)


def _visible_warmup(name: str, steps: Steps, rates: Floats) -> int:
    top = int(rates.argmax())
    if top == 0 and steps[0] > 1:
        raise InputError(
            f"{name} starts at step {steps[0]:,}, so it does not show the warm-up. "
            "Give --warmup-steps (0 if there was none)."
        )
    return int(steps[top])


def _column(sheet: Sheet, quantity: str, mapping: Mapping[str, str]) -> Floats:
    header = list(sheet.columns)
    if quantity in mapping:
        names = [mapping[quantity]]
    elif quantity == "step":
        names = list(_STEP_NAMES)
    else:
        names = [match.column for match in match_columns(header, {}).get(quantity, ())]
        if len(names) > 1:
            raise InputError(
                f"{sheet.name}: both {names[0]!r} and {names[1]!r} could be {quantity}. "
                f'Choose one, as in --column "{quantity}={names[0]}".'
            )
    column = next(filter(None, (find_column(name, header) for name in names)), None)
    if column is None:
        raise InputError(
            f"{sheet.name} has no column for {quantity}. Name it with --column {quantity}=NAME. "
            + describe_header(mapping.get(quantity, quantity), header)
        )
    cells = sheet.columns[column]
    # A step is whole, so a mark before its last three digits can only group thousands.
    dotted = quantity == "step" and any(cell[-4:-3] == "." for cell in cells)
    try:
        return parse_numbers(cells, count=quantity == "step", decimal_comma=dotted)
    except ValueError as error:
        row = sheet.rows[list(cells).index(error.args[0])]
        raise InputError(
            f"{sheet.name}, row {row}: {column} is {error.args[0]!r:.40}, which is not a number. "
            "Mend or remove the row."
        ) from None
