"""`rungwise sparsity`: how many experts, under a compute and a memory limit."""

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
    flops_option,
    read_tables,
    reading_parts,
)

app = typer.Typer()


@app.command()
def sparsity(
    runs: RunsArgument,
    flops: Annotated[
        float | None, flops_option("6 x active x tokens. Default: the largest run's.")
    ] = None,
    max_params: Annotated[
        int | None, count_option("The most parameters that fit in memory, all experts counted.")
    ] = None,
    column: ColumnOption = None,
    where: WhereOption = None,
    constant: SetOption = None,
    seed: SeedOption = 0,
    report: ReportOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Choose a mixture of experts' sparsity, size and length from your runs."""
    from rungwise.decide.columns import remaining_caveats
    from rungwise.decide.sparsity import best_sparsity
    from rungwise.decide.sparsity_law import fit_sparsity

    require_separate([report], runs)
    reading = read_tables(runs, column, where, constant)
    law = fit_sparsity(reading.table, seed=seed)
    advice = best_sparsity(law, flops=flops, max_params=max_params)
    advice = advice.replace(caveats=(*remaining_caveats(reading, [reading.table]), *advice.caveats))
    if report:
        from rungwise.report.decide.sections import sparsity_section

        write_report(report, "How many experts", runs, sparsity_section(law, advice))
    if as_json:
        print_json({**advice.model_dump(mode="json"), "reading": reading.summary()})
        return
    print_parts([*reading_parts(reading), *advice.parts()], wrote=[report])
