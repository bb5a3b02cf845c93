"""`rungwise doctor`: what went wrong in a run, from its logs."""

from pathlib import Path
from typing import Annotated

import typer

from rungwise.cli.common import (
    JsonFlag,
    print_json,
    print_parts,
    require_separate,
)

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
    from rungwise.core.plan import Plan
    from rungwise.health import wording
    from rungwise.health.diagnosis import diagnose_logs

    require_separate([report], [*logs, plan])
    planned = Plan.load(plan) if plan else None
    runs = diagnose_logs(*logs, plan=planned, clip_norm=clip_norm, loss=loss, separate=separate)
    if report:
        from rungwise.report.health import write_health_report

        write_health_report(report, runs, plan=planned)
    if json:
        print_json({"runs": [run.summary() for run in runs]})
        return
    print_parts(wording.diagnosis_parts(runs), wrote=[report])
