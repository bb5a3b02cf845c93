"""`rungwise sparsity`: how many experts, under a compute and a memory limit."""

from typing import Annotated

import typer

from rungwise.cli import fit
from rungwise.cli.common import JsonFlag, count_option, print_json
from rungwise.cli.decide import ReportOption, RunsArgument, print_answer, write_report

app = typer.Typer()


@app.command()
def sparsity(
    runs: RunsArgument,
    flops: Annotated[
        float | None, fit.flops_option("6 x active x tokens. Default: the largest run's.")
    ] = None,
    max_params: Annotated[
        int | None, count_option("The most parameters that fit in memory, all experts counted.")
    ] = None,
    column: fit.ColumnOption = None,
    where: fit.WhereOption = None,
    constant: fit.SetOption = None,
    seed: fit.SeedOption = 0,
    report: ReportOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Choose a mixture of experts' sparsity, size and length from your runs."""
    from rungwise.decide.columns import mixture_caveats
    from rungwise.decide.sparsity import best_sparsity
    from rungwise.decide.sparsity_law import fit_sparsity
    from rungwise.decide.summary import sparsity_summary

    fit._require_separate([report], [*runs])
    reading = fit.read_tables(runs, column, where, constant)
    law = fit_sparsity(reading.table, seed=seed)
    advice = best_sparsity(law, flops=flops, max_params=max_params)
    advice = advice.replace(caveats=(*mixture_caveats(reading, [reading.table]), *advice.caveats))
    if report:
        from rungwise.report.decide.sections import sparsity_section

        write_report(report, "How many experts", runs, sparsity_section(law, advice))
    if as_json:
        print_json({**advice.model_dump(mode="json"), "reading": reading.summary()})
        return
    fit.print_reading(reading)
    print_answer(sparsity_summary(advice), advice.caveats, report)
