"""`rungwise curve`: the loss curve under another schedule or length."""

from pathlib import Path
from typing import Annotated

import typer

from rungwise.cli import plan
from rungwise.cli.common import (
    JsonFlag,
    count_option,
    given,
    print_json,
    print_parts,
    require_separate,
)
from rungwise.cli.decide import ReportOption, write_report
from rungwise.cli.tables import ColumnOption, parse_pairs
from rungwise.core.errors import InputError

app = typer.Typer()


@app.command()
def curve(
    curves: Annotated[
        list[Path],
        typer.Argument(help="Tables of step, lr and loss, or folders of `sweep` or `train`."),
    ],
    warmup_steps: plan.WarmupSteps = None,
    predict: Annotated[Path | None, typer.Option(help="A table of step and lr.")] = None,
    schedule: Annotated[
        str | None,
        typer.Option(help=f"Or predict: {plan.SCHEDULES}."),
    ] = None,
    steps: Annotated[int | None, count_option("Its steps. Default: the longest curve's.")] = None,
    lr: Annotated[float | None, typer.Option(help="Its peak. Default: the curves'.")] = None,
    decay_share: plan.DecayShare = None,
    decay_curve: plan.DecayCurve = None,
    floor: plan.Floor = None,
    law: Annotated[str, typer.Option(help="default, multi-power or annealing.")] = "default",
    column: ColumnOption = None,
    report: ReportOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict a loss curve from a few others, and choose the decay's length and shape."""
    from rungwise.decide.curve import fit_curves
    from rungwise.decide.curve_answer import curve_like, predict_curve
    from rungwise.decide.curve_files import read_curve

    require_separate([report], [*curves, predict])
    columns = parse_pairs("--column", column)
    described = given(
        name=schedule,
        steps=steps,
        lr=lr,
        decay_share=decay_share,
        decay_curve=decay_curve,
        floor=floor,
    )
    if predict and described:
        raise InputError("Give either --predict, or a schedule by its options.")
    seen = []
    for path in curves:
        if path.is_dir():
            from rungwise.sweep.curves import read_folder_curves

            seen += read_folder_curves(path)
        else:
            seen.append(read_curve(path, warmup_steps, columns=columns))
    fitted = fit_curves(seen, law=law)
    run = curve_like(fitted.longest, **described) if described else None
    if predict:
        warmup = fitted.longest.warmup_steps if warmup_steps is None else warmup_steps
        run = read_curve(predict, warmup, columns=columns, require_loss=False)
    found = predict_curve(fitted, run)
    if report:
        from rungwise.report.decide.sections import curve_section

        section = curve_section(fitted, found.predicted, found.decay, found.decay_now)
        write_report(report, "Loss curves", curves, section)
    print_json(found.summary()) if as_json else print_parts(found.parts(), wrote=[report])
