"""`rungwise suggest`: the next runs to make."""

from pathlib import Path
from typing import Annotated

import typer

from rungwise.cli.common import (
    JsonFlag,
    print_json,
    print_parts,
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
from rungwise.core.errors import InputError

app = typer.Typer()


@app.command()
def suggest(
    budget: Annotated[float, flops_option("The total in 6ND, with the runs already made.")],
    runs: Annotated[
        list[Path] | None, typer.Argument(help="The runs so far. May be only a header, or absent.")
    ] = None,
    targets: TargetsOption = None,
    params: ParamsOption = None,
    tokens: TokensOption = None,
    candidates: Annotated[
        Path | None, typer.Option(help="A table of runs without losses: propose only these.")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Runs per round, at most.")] = None,
    column: ColumnOption = None,
    where: WhereOption = None,
    constant: SetOption = None,
    prior: PriorOption = "published",
    seed: SeedOption = 0,
    rehearsals: Annotated[
        bool, typer.Option("--rehearse", help="Spend the budget in simulated laboratories.")
    ] = False,
    laboratories: Annotated[int, typer.Option(min=1, max=1000, help="For --rehearse.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Propose the runs that teach the most about a target's best settings, per FLOP."""
    from rungwise.core.runs import RunTable
    from rungwise.fit.suggest import suggest as suggest_runs

    if rehearsals and (runs or candidates):
        raise InputError("--rehearse starts from no runs. Leave out the runs and --candidates.")
    reading = read_tables(runs, column, where, constant) if runs else None
    offered = candidates and read_tables([candidates], column, None, constant, require_loss=False)
    table = reading.table if reading else RunTable.of(params=[], tokens=[])
    counted_like = table if len(table) or not offered else offered.table
    if (wanted := read_wanted(targets, params, tokens, counted_like)) is None:
        raise InputError("Name the run to prepare for: --targets FILE, or --params and --tokens.")
    if rehearsals:
        from rungwise.fit.rehearse import rehearse

        rehearsal = rehearse(
            wanted,
            budget_flops=budget,
            count=count,
            prior=prior,
            seed=seed,
            laboratories=laboratories,
        )
        print_json(rehearsal.model_dump()) if as_json else print(rehearsal)
        return
    suggestion = suggest_runs(
        table,
        wanted,
        budget_flops=budget,
        candidates=offered.table if offered else None,
        count=count,
        prior=prior,
        seed=seed,
    )
    caveats = [*(reading.caveats if reading else ()), *suggestion.caveats]
    caveats += [f"Not offered: {rows}." for rows in (offered.set_aside if offered else ())]
    suggestion = suggestion.replace(caveats=caveats)
    if as_json:
        print_json({**suggestion.model_dump(), "reading": reading.summary() if reading else None})
        return
    print_parts([*(reading_parts(reading) if reading else ()), *suggestion.parts()])
