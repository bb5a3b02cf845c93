"""`rungwise fit`: laws and predictions from a table of runs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rungwise.cli.common import (
    JsonFlag,
    count_option,
    print_json,
    print_parts,
    require_separate,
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
    read_tables,
    read_wanted,
    reading_parts,
)
from rungwise.core.display import Part, listed
from rungwise.core.errors import InputError

if TYPE_CHECKING:
    from rungwise.core.runs import RunTable
    from rungwise.fit.answer import Answer
    from rungwise.readers.reading import Reading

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
    result = replace(result, caveats=(*reading.caveats, *result.caveats))
    if as_json:
        print_json({**result.summary(), "reading": reading.summary()})
        return
    then = "name a target with --params and --tokens, or a budget with --flops."
    if result.predictions:
        then = "" if save else "save it with --save fit.json, then "
        then += f"rungwise plan --fit {save or 'fit.json'} with the target, for a complete plan."
    print_parts([*reading_parts(reading), *result.parts()], wrote=[save, report], then=then)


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
    parts = [*reading_parts(reading), *listed("Caveats", caveats)]
    for label, outcome in outcomes.items():
        parts.append(Part(f"== {', '.join(by)}: {label} =="))
        parts += [Part(str(outcome))] if isinstance(outcome, InputError) else outcome.parts()
    print_parts(parts)
