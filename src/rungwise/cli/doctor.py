"""`rungwise doctor`: what went wrong in a run, from its logs."""

from pathlib import Path
from typing import Annotated

import typer

from rungwise.cli.common import JsonFlag, print_json, print_list, print_table

app = typer.Typer()


@app.command()
def doctor(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Log files or folders.")],
    plan: Annotated[
        Path | None,
        typer.Option(metavar="PLAN.json", help="Compare the logged rate with a plan's."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the runs in one HTML page.")
    ] = None,
    clip_norm: Annotated[
        float | None, typer.Option(help="The clipping threshold, if neither log nor plan has it.")
    ] = None,
    loss: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column, key or tag to judge.")
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Take no file or column for a restart of another.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Find spikes, divergence and other trouble in training logs, and say what to do."""
    from rungwise.core.errors import InputError
    from rungwise.core.plan import Plan
    from rungwise.health import wording
    from rungwise.health.diagnosis import diagnose_logs

    if report and report.resolve() in [path.resolve() for path in (*logs, plan) if path]:
        raise InputError(f"--report would overwrite {report}. Name another file.")
    planned = Plan.load(plan) if plan else None
    runs = diagnose_logs(*logs, plan=planned, clip_norm=clip_norm, loss=loss, separate=separate)
    if report:
        from rungwise.report.health import write_health_report

        write_health_report(report, runs, plan=planned)
    if json:
        print_json({"runs": [run.summary() for run in runs]})
        return
    print_table(wording.RUN_HEADER, map(wording.run_cells, runs))
    for run in runs:
        print_list(f"{run.log.name}:", [*wording.sentences(run), *run.caveats])
        if run.spikes:
            print(f"\n{wording.spikes_caption(run)}")
            print_table(wording.SPIKE_HEADER, wording.spike_rows(run))
    if report:
        print(f"\nPlots: {report}")
