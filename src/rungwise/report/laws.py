"""The fitted laws and their held-out tests, as a report's words and tables."""

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate
from rungwise.fit.result import Fit
from rungwise.report.findings import LAW_NAMES, interval
from rungwise.report.page import Block, Table
from rungwise.report.scene import PARAMS_WORDS, QUANTITIES

LOSS_FORMULAS = {
    "default": "E + ((A / N^alpha)^(1/k) + (B / D^beta)^(1/k))^k",
    "chinchilla": "E + A / N^alpha + B / D^beta",
    "kaplan": "((N_c / N)^(alpha_N / alpha_D) + D_c / D)^alpha_D",
    "overtraining": "E + (a (D/N)^eta + b (D/N)^-eta) (6ND)^-eta",
}


def law_blocks(fit: Fit) -> list[Block]:
    return _optima_laws(fit) + _critical_batch(fit) + _loss_law(fit)


def _optima_laws(fit: Fit) -> list[Block]:
    blocks: list[Block] = []
    if powers := fit.optima and fit.optima.power_laws():
        rows = [
            [
                LAW_NAMES[name],
                format_count(law.value) if name == "batch_tokens" else f"{law.value:.3g}",
                _exponent(law.params_exponent),
                _exponent(law.tokens_exponent),
            ]
            for name, law in powers.items()
        ]
        first = next(iter(powers.values()))
        origin = f"At N = {format_count(first.params)}, D = {format_count(first.tokens)}"
        caption = "The optima as power laws in size N and tokens D, with 90% intervals."
        if "timescale" in powers:
            caption += " The timescale is 1 / (rate x weight decay x steps)."
        blocks.append(
            Table(["", origin, "Exponent of N", "Exponent of D"], rows, caption, (1, 2, 3))
        )
    return blocks


def _critical_batch(fit: Fit) -> list[Block]:
    if not (critical := fit.critical_batch):
        return []
    batch, growth = critical.batch_tokens, critical.exponent
    text = (
        f"The critical batch is {format_count(batch.value)} tokens "
        f"({interval('batch_tokens', batch)}) for a run that needs "
        f"{format_count(critical.least_tokens)} tokens at a small batch"
    )
    text += f", and grows with their power {_exponent(growth)}" if growth else ""
    return [f"{text}. There, a run takes twice the least tokens and twice the fewest steps."]


def _exponent(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def _loss_law(fit: Fit) -> list[Block]:
    if not (fit.loss and fit.loss.coefficients):
        return []
    listed = ", ".join(f"{name} = {value:.4g}" for name, value in fit.loss.coefficients.items())
    formula = f" is {LOSS_FORMULAS[fit.loss.law]}, and" if fit.loss.law in LOSS_FORMULAS else ""
    return [f"The {fit.loss.law} loss law{formula} has {listed}."]


def backtests(fit: Fit) -> list[Block]:
    blocks: list[Block] = []
    if fit.optima and (tests := fit.optima.backtests):
        weights = fit.optima.weights
        header = ["Estimator", "Share in the recipe"]
        header += [
            f"Held out: {t.held_out} ({t.cells} cells, {t.reach:.2g}x the compute)" for t in tests
        ]
        rows = [
            [name, f"{weights[name]:.0%}" if name in weights else ""]
            + [f"{test.regret[name]:.2%}" for test in tests]
            for name in tests[0].regret
        ]
        caption = (
            "Settings. Each estimator saw only the smaller cells. Its score is how far the run "
            "nearest to its choice ended above the best run of a held-out cell, on average."
        )
        blocks.append(Table(header, rows, caption, range(1, len(header))))
    if fit.loss and (held_out := fit.loss.backtest):
        show, errors = QUANTITIES["loss"].show, np.abs([run.error for run in held_out])
        rows = [
            [
                *map(format_count, (run.params, run.tokens)),
                *map(show, (run.predicted, run.measured)),
                f"{run.error:+.2%}",
            ]
            for run in held_out
        ]
        caption = (
            "Loss. The largest runs, as predicted by a law that was fitted without them. The error "
            f"is {errors.mean():.2%} on average and {errors.max():.2%} at worst."
        )
        size = PARAMS_WORDS[fit.params_convention].capitalize()
        blocks.append(
            Table([size, "Tokens", "Predicted", "Measured", "Error"], rows, caption, range(1, 5))
        )
    return blocks
