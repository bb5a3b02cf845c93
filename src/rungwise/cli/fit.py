"""`rungwise fit`: laws and predictions from a table of runs."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rungwise.cli.common import (
    JsonFlag,
    count_option,
    estimate_cells,
    print_json,
    print_list,
    print_table,
)
from rungwise.cli.tables import (
    ColumnOption,
    ParamsOption,
    PriorOption,
    SeedOption,
    SetOption,
    TargetsOption,
    TokensOption,
    WhereOption,
    flops_option,
    print_reading,
    read_tables,
    read_wanted,
    require_separate,
)
from rungwise.core.counts import format_count
from rungwise.core.errors import InputError

if TYPE_CHECKING:
    from rungwise.core.runs import RunTable
    from rungwise.fit.answer import Answer
    from rungwise.fit.result import Fit, Prediction
    from rungwise.readers.tables import Reading

app = typer.Typer()


@app.command()
def fit(
    runs: Annotated[list[Path], typer.Argument(help="Tables of runs, or study folders.")],
    params: ParamsOption = None,
    tokens: TokensOption = None,
    targets: TargetsOption = None,
    flops: Annotated[float | None, flops_option("A budget to split into size and tokens.")] = None,
    batch_tokens: Annotated[int | None, count_option("Give the recipe at this batch.")] = None,
    unique_tokens: Annotated[
        int | None, count_option("The target's distinct tokens, for --loss-law repeated-data.")
    ] = None,
    column: ColumnOption = None,
    where: WhereOption = None,
    constant: SetOption = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Fit each group on its own.")
    ] = None,
    prior: PriorOption = "published",
    method: Annotated[
        str, typer.Option(help="default, surface, near-best, step-law, deepseek or best-run.")
    ] = "default",
    loss_law: Annotated[
        str,
        typer.Option(
            help="default, chinchilla, kaplan, overtraining, repeated-data, envelope or isoflop."
        ),
    ] = "default",
    seed: SeedOption = 0,
    save: Annotated[Path | None, typer.Option(help="Write the fit, for `plan --fit`.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit your runs: the best rate, batch and weight decay, and the loss, at a larger scale."""
    from rungwise.fit.answer import answer
    from rungwise.fit.result import fit_runs
    from rungwise.readers.tables import groups

    require_separate(outputs=[save, report], inputs=[*runs, targets])
    if by and (save or report):
        raise InputError("--save and --report take one fit. Pick the group with --where, not --by.")
    reading = read_tables(runs, column, where, constant)
    wanted = read_wanted(targets, params, tokens, reading.table)

    def solve(table: "RunTable") -> "Answer":
        fitted = fit_runs(table, prior=prior, method=method, loss_law=loss_law, seed=seed)
        return answer(
            fitted, wanted, flops=flops, batch_tokens=batch_tokens, unique_tokens=unique_tokens
        )

    if by:
        outcomes = {
            label: _attempt(solve, runs) for label, runs in groups(reading.table, by).items()
        }
        _show_groups(outcomes, reading, by, as_json)
        return
    result = solve(reading.table)
    if save:
        result.fit.save(save)
    if report:
        from rungwise.report.runs import write_fit_report

        write_fit_report(
            report, result.fit, reading.table, result.predictions, caveats=reading.caveats
        )
    if as_json:
        summary = result.summary()
        caveats = [*reading.caveats, *summary["caveats"]]
        print_json({**summary, "reading": reading.summary(), "caveats": caveats})
        return
    print_reading(reading)
    _print_answer(result, reading.caveats)
    written = [f"Wrote {path}." for path in (save, report) if path]
    ask = "Name a target with --params and --tokens, or a budget with --flops."
    print_list("Next", [*written, *([] if result.predictions else [ask])])


def _attempt(solve: "Callable[[RunTable], Answer]", table: "RunTable") -> "Answer | InputError":
    try:
        return solve(table)
    except InputError as refusal:
        return refusal


def _show_groups(
    outcomes: "dict[str, Answer | InputError]", reading: "Reading", by: list[str], as_json: bool
) -> None:
    if all(isinstance(outcome, InputError) for outcome in outcomes.values()):
        raise InputError(f"No group can be fitted. {next(iter(outcomes.values()), '')}")
    mixtures = tuple(f"values of {name}," for name in by)  # which the grouping has resolved
    caveats = [c for c in reading.caveats if not any(mixture in c for mixture in mixtures)]
    if as_json:
        summaries: dict[str, Any] = {
            label: {"predictions": [], "caveats": [str(outcome)]}
            if isinstance(outcome, InputError)
            else outcome.summary()
            for label, outcome in outcomes.items()
        }
        print_json({"groups": summaries, "reading": reading.summary(), "caveats": caveats})
        return
    print_reading(reading)
    print_list("Caveats", caveats)
    for label, outcome in outcomes.items():
        print(f"\n== {', '.join(by)}: {label} ==")
        if isinstance(outcome, InputError):
            print(outcome)
        else:
            _print_answer(outcome, ())


def _print_answer(result: "Answer", reading_caveats: tuple[str, ...]) -> None:
    if best := result.compute_optimal:
        print(f"\nThe best split of {format_count(best.flops)} FLOPs (6ND)")
        rows = [
            (name, *estimate_cells(getattr(best, name), count=True))
            for name in ("params", "tokens")
        ]
        print_table(("", "value", "90% interval"), rows)
    for prediction in result.predictions:
        _print_prediction(prediction, result.fit.params_convention)
    print_list("Laws", _laws(result.fit))
    print_list("Tested on held-out runs", _backtests(result.fit))
    print_list("Caveats", [*reading_caveats, *result.caveats])


def _print_prediction(prediction: "Prediction", convention: str) -> None:
    size, length = format_count(prediction.params), format_count(prediction.tokens)
    print(f"\nFor {size} {convention} and {length} tokens")
    region, rows = prediction.near_optimal, []
    for name in ("lr", "batch_tokens", "weight_decay", "loss"):
        is_count = name == "batch_tokens"
        near = map(format_count if is_count else "{:.3g}".format, getattr(region, name, None) or ())
        cells = estimate_cells(getattr(prediction, name), count=is_count)
        rows.append((name, *cells, " to ".join(near)))
    if critical := prediction.critical_batch_tokens:
        rows.append(("critical batch", *estimate_cells(critical, count=True), ""))
    near_title = f"within {region.tolerance:.2%} of the best" if region else ""
    print_table(("", "value", "90% interval", near_title), rows)
    if prediction.at_batch_tokens and not prediction.batch_tokens:
        print(f"These hold at a batch of {format_count(prediction.at_batch_tokens)} tokens.")
    if prediction.expected_regret is not None:
        print(f"Expected loss above that of the best settings: {prediction.expected_regret:.2%}.")


def _laws(fitted: "Fit") -> list[str]:
    lines = [
        f"{name} = {law.value:.4g}"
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


def _backtests(fitted: "Fit") -> list[str]:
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
