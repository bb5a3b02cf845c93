"""A fitted loss law: what it predicts, how far to trust it, and what it refuses."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.cells import MAX_CELLS, average_seeds, best_cells, implausible, thin
from rungwise.fit.loss.design import FEWEST_CELLS, Design, describe_run
from rungwise.fit.loss.forms import FORMS, form_for, optimal_log_params
from rungwise.fit.loss.frontier import Frontier, fit_frontier
from rungwise.fit.loss.repetition import unique_tokens
from rungwise.fit.loss.surface import Surface, fit_surface, fit_with_repeats, is_single_epoch
from rungwise.fit.loss.trust import HeldOut, backtest, draw_variance, log_normal

FRONTIER_LAWS = ("envelope", "isoflop")
LOSS_LAWS = (*FORMS, *FRONTIER_LAWS)

HARMLESS_EPOCHS = 4  # Muennighoff et al. 2023: worth 93% of as many fresh tokens
FAR_REACH = 10.0
POOR_FIT = 0.02
WIDEST_INTERVAL = 3.0  # high / low
SIZE_EXPONENT_DOUBT = 0.04  # sound methods put a in N = C^a between 0.46 and 0.54
_STORED_DECIMALS = 7

Row = Annotated[tuple[float, ...], Field(min_length=6, max_length=8)]


class Cell(Record):
    """The best run of one size and length."""

    params: PositiveFloat
    tokens: PositiveFloat
    loss: PositiveFloat


class Allocation(Record):
    """The best split of a budget, with C = 6ND."""

    flops: float
    params: Estimate
    tokens: Estimate
    loss: Estimate


class LossFit(Record):
    """Parameters are counted, and loss is measured, as in the table that was fitted."""

    format_version: Literal[1] = 1
    law: str
    coefficients: dict[str, float]  # empty where the runs do not determine them
    backtest: tuple[HeldOut, ...]
    caveats: tuple[str, ...]
    cells: Annotated[tuple[Cell, ...], Field(min_length=FEWEST_CELLS)]
    noise: float  # standard deviation of ln L about the law
    drift: float  # error of the form in ln L, per e-fold of N or D beyond the cells
    draws: Annotated[tuple[Row, ...], Field(min_length=2, repr=False)]  # the fit comes first
    frontier: Annotated[tuple[tuple[float, float], ...], Field(repr=False)] = ()

    def predict(
        self, params: float, tokens: float, *, unique_tokens: float | None = None
    ) -> Estimate | None:
        """The loss of one well-tuned run, or None: then `refusal` says why."""
        if self.refusal(params, tokens):
            return None
        return self._estimate(params, tokens, unique_tokens)

    def refusal(self, params: float, tokens: float) -> str | None:
        """Why this run's loss cannot be predicted, and the runs to add. None if it can be."""
        if not (1 <= params < 1e20 and 1 <= tokens < 1e20):
            return f"{params:g} parameters and {tokens:g} tokens are not the counts of a run."
        design = self._design()
        if reason := design.refusal(params, tokens):
            if self.frontier:
                reason = (
                    f"The {self.law} approach describes compute-optimal runs only. Use the "
                    "default loss law for others."
                )
            return f"No loss for {describe_run(params, tokens)}. {reason}"
        estimate = self._estimate(params, tokens)
        if estimate.high > WIDEST_INTERVAL * estimate.low:
            between = describe_run(*np.sqrt(np.multiply(design.largest, [params, tokens])))
            return (
                f"No loss for {describe_run(params, tokens)}. The runs do not pin it down within "
                f"a factor of {WIDEST_INTERVAL:g}. Add {between}."
            )
        return None

    def caveats_for(self, params: float, tokens: float) -> tuple[str, ...]:
        """What to know about one prediction: its refusal, or a long reach."""
        if reason := self.refusal(params, tokens):
            return (reason,)
        reach = params * tokens / float(np.prod(self._design().largest))
        if reach < FAR_REACH:
            return ()
        return (
            f"The loss of {describe_run(params, tokens)} is extrapolated to "
            f"{format_count(reach)} times the compute of the largest run.",
        )

    def compute_optimal(self, flops: float) -> Allocation | None:
        """The size and length with the least loss, or None: then `caveats` has the runs to add."""
        if not 0 < flops < 1e40:
            raise InputError(f"A budget of {flops:g} FLOPs is out of range. Give one like 1e21.")
        design = self._design()
        if self.frontier:
            log_params = np.array(self.frontier) @ [1, np.log(flops)]
        elif design.gap() is None:
            log_params = optimal_log_params(np.array(self.draws), flops)
        else:
            return None
        params = float(np.exp(log_params[0]))
        tokens = flops / (6 * params)
        if (loss := self.predict(params, tokens)) is None:
            return None
        reach = design.reach(RunTable.of(params=params, tokens=tokens))[0]
        variance = float(draw_variance(log_params) + (SIZE_EXPONENT_DOUBT * (1 + reach)) ** 2)
        return Allocation(
            flops=flops,
            params=log_normal(np.log(params), variance),
            tokens=log_normal(np.log(tokens), variance),
            loss=loss,
        )

    def _design(self) -> Design:
        params, tokens = np.array([(cell.params, cell.tokens) for cell in self.cells]).T
        return Design(RunTable.of(params=params, tokens=tokens))

    def _estimate(self, params: float, tokens: float, unique: float | None = None) -> Estimate:
        surface = Surface(np.array(self.draws), self.noise)
        if unique is not None and (self.law != "repeated-data" or not unique > 0):
            raise InputError("Unique tokens must be positive, and need --loss-law repeated-data.")
        extra = {"unique_tokens": np.array([min(unique or tokens, tokens)], dtype=float)}
        run = RunTable.of(params=params, tokens=tokens, extra=extra)
        log_loss = surface.log_loss(run)[:, 0]
        form_error = self.drift * self._design().reach(run)[0]
        return log_normal(log_loss[0], draw_variance(log_loss) + self.noise**2 + form_error**2)


def fit_loss(table: RunTable, *, law: str = "default", seed: int = 0) -> LossFit:
    """Fit a law to the best run of each size and length, and test it on the largest of them."""
    if law not in LOSS_LAWS:
        raise InputError(f"{law!r} is not a loss law. Choose from: {', '.join(LOSS_LAWS)}.")
    rng = np.random.default_rng(seed)
    cells, caveats = _usable_cells(table, law == "repeated-data", rng)
    frontier = fit_frontier(cells, law, rng) if law in FRONTIER_LAWS else None
    cells = frontier.optima if frontier else cells
    form = form_for(law, float(cells.tokens.max()))

    def fit(subset: RunTable) -> Surface | None:
        if law != "repeated-data":
            return fit_surface(subset, form, rng)
        return fit_with_repeats(subset, form, rng) if _separates_repeats(subset) else None

    if (surface := fit(cells)) is None:
        params, tokens = Design(cells).largest
        raise InputError(
            "The repeated-data law needs a unique_tokens column, a ladder of single-epoch runs "
            f"over several sizes and lengths, and {FEWEST_CELLS} runs that repeat data. Add runs "
            f"such as {describe_run(params, tokens)} with 1, 4 and 16 epochs."
        )
    held_out, drift = backtest(cells, fit, form.drift)
    gap = None if frontier else Design(cells).gap()
    named = (
        _frontier_coefficients(frontier) if frontier else form.name_coefficients(surface.theta[0])
    )
    return LossFit(
        law=law,
        coefficients={} if gap else named,
        backtest=held_out,
        caveats=(*caveats, *_fit_caveats(gap, surface, held_out, frontier)),
        cells=tuple(
            Cell(params=params, tokens=tokens, loss=loss)
            for params, tokens, loss in zip(cells.params, cells.tokens, cells.loss, strict=True)
        ),
        noise=surface.noise,
        drift=drift,
        draws=_stored(surface.theta),
        frontier=_stored(frontier.lines) if frontier else (),  # type: ignore[arg-type]
    )


def _stored(rows: Floats) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, rows.round(_STORED_DECIMALS).tolist()))


def _separates_repeats(cells: RunTable) -> bool:
    single = is_single_epoch(cells)
    enough = min(single.sum(), (~single).sum()) >= FEWEST_CELLS
    return bool(enough) and Design(cells.take(single)).gap() is None


def _usable_cells(
    table: RunTable, with_repeats: bool, rng: np.random.Generator
) -> tuple[RunTable, list[str]]:
    counts = np.array([table.params, table.tokens, table.loss])
    runs = table.take(np.asarray((np.isfinite(counts) & (counts > 0)).all(axis=0)))
    caveats = []
    repeating = runs.tokens > HARMLESS_EPOCHS * unique_tokens(runs)
    if repeating.any() and not with_repeats:
        runs = runs.take(~repeating)
        caveats.append(
            f"The loss law leaves out {repeating.sum():,} runs of more than {HARMLESS_EPOCHS} "
            "epochs and assumes fresh data. The repeated-data law describes them."
        )
    runs = average_seeds(runs, unique_tokens(runs))
    cells = best_cells(runs, *([unique_tokens(runs)] if with_repeats else []))
    if len(cells) > MAX_CELLS:
        caveats.append(f"The loss law uses a sample of {MAX_CELLS:,} of {len(cells):,} cells.")
        cells = thin(cells, rng)
    if not with_repeats and (dropped := implausible(cells)).any():
        first = cells.take(dropped)
        caveats.append(
            f"The loss law leaves out {len(first)} of {len(cells)} cells whose loss is far out of "
            f"line, such as {first.loss[0]:.4g} at {describe_run(first.params[0], first.tokens[0])}"
            ". Check them, or rerun them at a lower learning rate."
        )
        cells = cells.take(~dropped)
    if len(cells) < FEWEST_CELLS or max(Design(cells).size_count, Design(cells).length_count) < 2:
        params, tokens = Design(cells).largest if len(cells) else (2e7, 4e8)
        raise InputError(
            f"A loss law needs finished runs of at least {FEWEST_CELLS} clearly different sizes or "
            f"lengths. Add {describe_run(params / 2, tokens / 2)}, "
            f"{describe_run(params / 2, tokens * 2)} and {describe_run(params * 2, tokens)}."
        )
    return cells, caveats


def _frontier_coefficients(frontier: Frontier) -> dict[str, float]:
    intercept, exponent = frontier.lines[0].tolist()
    return {
        "params_scale": float(np.exp(intercept)),
        "params_exponent": exponent,
        "tokens_scale": float(np.exp(-intercept) / 6),
        "tokens_exponent": 1 - exponent,
    }


def _fit_caveats(
    gap: str | None, surface: Surface, held_out: tuple[HeldOut, ...], frontier: Frontier | None
) -> list[str]:
    caveats = []
    if gap:
        caveats.append(f"The loss law has no coefficients and no compute-optimal size. {gap}")
    if not held_out:
        caveats.append(
            "Too few runs to hold out the largest, so the loss intervals rest on the usual error "
            "of such laws. Add a larger run."
        )
    if surface.noise > POOR_FIT:
        caveats.append(
            f"The runs scatter by {surface.noise:.1%} or more about the loss law. Check that they "
            "share data, tokenizer and schedule, and that each was tuned."
        )
    if frontier and frontier.unbracketed:
        caveats.append(
            f"At {frontier.unbracketed} budgets the best size is the smallest or largest tried, so "
            "they are left out. Add a size beyond that edge."
        )
    return caveats
