"""A fit and its predictions in words and tables, for the terminal and the notebook."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rungwise.core.counts import format_count
from rungwise.core.display import Part, listed
from rungwise.core.estimates import estimate_cells

if TYPE_CHECKING:
    from rungwise.fit.loss import Allocation
    from rungwise.fit.result import Fit, Prediction


def split_part(best: Allocation) -> Part:
    rows = [
        (name, *estimate_cells(getattr(best, name), count=True)) for name in ("params", "tokens")
    ]
    title = f"The best split of {format_count(best.flops)} FLOPs (6ND)"
    return Part(title, ("", "value", "90% interval"), rows)


def prediction_part(prediction: Prediction, convention: str = "params") -> Part:
    region, rows, notes = prediction.near_optimal, [], []
    for name in ("lr", "batch_tokens", "weight_decay", "loss"):
        is_count = name == "batch_tokens"
        near = map(format_count if is_count else "{:.3g}".format, getattr(region, name, None) or ())
        cells = estimate_cells(getattr(prediction, name), count=is_count)
        rows.append((name, *cells, " to ".join(near)))
    if critical := prediction.critical_batch_tokens:
        rows.append(("critical batch", *estimate_cells(critical, count=True), ""))
    if prediction.at_batch_tokens and not prediction.batch_tokens:
        notes.append(f"These hold at a batch of {format_count(prediction.at_batch_tokens)} tokens.")
    if (regret := prediction.expected_regret) is not None:
        notes.append(f"Expected loss above that of the best settings: {regret:.2%}.")
    size, length = format_count(prediction.params), format_count(prediction.tokens)
    near_title = f"within {region.tolerance:.2%} of the best" if region else ""
    header = ("", "value", "90% interval", near_title)
    return Part(f"For {size} {convention} and {length} tokens", header, rows, notes)


def law_parts(fitted: Fit) -> list[Part]:
    return [*listed("Laws", _laws(fitted)), *listed("Tested on held-out runs", _backtests(fitted))]


def _laws(fitted: Fit) -> list[str]:
    lines = [
        f"{name} = {format_count(law.value) if name == 'batch_tokens' else f'{law.value:.4g}'}"
        f" (N / {format_count(law.params)})^{law.params_exponent.value:z.2f}"
        f" (D / {format_count(law.tokens)})^{law.tokens_exponent.value:z.2f}"
        for name, law in (fitted.optima.power_laws() if fitted.optima else {}).items()
    ]
    if critical := fitted.critical_batch:
        batch, least = map(format_count, (critical.batch_tokens.value, critical.least_tokens))
        growth = f" (D / {least})^{critical.exponent.value:z.2f}" if critical.exponent else ""
        lines.append(f"critical batch = {batch}{growth or f' at D = {least}'}")
    if fitted.loss and fitted.loss.coefficients:
        values = ", ".join(
            f"{name} {value:.4g}" for name, value in fitted.loss.coefficients.items()
        )
        lines.append(f"loss ({fitted.loss.law}): {values}")
    return lines


def _backtests(fitted: Fit) -> list[str]:
    lines = []
    if optima := fitted.optima:
        for test in optima.backtests:
            costs = ", ".join(f"{name} {regret:.2%}" for name, regret in test.regret.items())
            lines.append(f"Loss above the best run, in {test.held_out} ({test.cells}): {costs}.")
        weights = ", ".join(f"{name} {weight:.0%}" for name, weight in optima.weights.items())
        lines += [f"The settings are taken from: {weights}."] if lines else []
    if fitted.loss and (held_out := fitted.loss.backtest):
        errors = [abs(run.error) for run in held_out]
        lines.append(
            f"Error of the predicted loss, in the largest runs ({len(errors)}): "
            f"{sum(errors) / len(errors):.2%} on average, {max(errors):.2%} at worst."
        )
    return lines
