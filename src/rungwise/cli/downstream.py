"""`rungwise downstream`: task accuracy at a larger scale."""

from typing import Annotated

import typer

from rungwise.cli.common import (
    JsonFlag,
    count_option,
    print_json,
    print_parts,
    require_separate,
)
from rungwise.cli.decide import ReportOption, RunsArgument, write_report
from rungwise.cli.tables import (
    ColumnOption,
    SeedOption,
    SetOption,
    WhereOption,
    parse_pairs,
    parse_share,
    read_tables,
    reading_parts,
)

app = typer.Typer()


@app.command()
def downstream(
    runs: RunsArgument,
    params: Annotated[int, count_option("The target's size, counted as in the table.")],
    tokens: Annotated[int, count_option("The target's training tokens.")],
    task: Annotated[
        list[str] | None, typer.Option(help="A task to predict. Default: every acc_ column.")
    ] = None,
    chance: Annotated[
        list[str] | None,
        typer.Option(metavar="TASK=SHARE", help="What guessing scores: my_task=0.25."),
    ] = None,
    column: ColumnOption = None,
    where: WhereOption = None,
    constant: SetOption = None,
    seed: SeedOption = 0,
    report: ReportOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict task accuracies: from size and tokens to task loss, and from that to accuracy."""
    from rungwise.decide.downstream import forecast_accuracy

    require_separate([report], runs)
    levels = {
        name: parse_share("--chance", text)
        for name, text in parse_pairs("--chance", chance).items()
    }
    reading = read_tables(runs, column, where, constant)
    found = forecast_accuracy(
        reading.table, params, tokens, tasks=task or (), chance=levels, seed=seed
    )
    found = found.replace(caveats=(*reading.caveats, *found.caveats))
    if report:
        from rungwise.report.decide.sections import downstream_section

        write_report(report, "Task accuracy at the target", runs, downstream_section(found))
    if as_json:
        print_json({**found.model_dump(mode="json"), "reading": reading.summary()})
        return
    print_parts([*reading_parts(reading), *found.parts()], wrote=[report])
