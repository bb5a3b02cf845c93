"""`rungwise curve`: the loss curve under another schedule or length."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rungwise.cli import plan
from rungwise.cli.common import JsonFlag, count_option, print_json
from rungwise.cli.decide import ReportOption, print_answer, write_report
from rungwise.cli.tables import ColumnOption, parse_pairs, require_separate
from rungwise.core.errors import InputError

if TYPE_CHECKING:
    from rungwise.decide.curve_files import Curve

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
    from rungwise.decide.curve_files import read_curve
    from rungwise.decide.decay import decay_now, recommend_decay
    from rungwise.decide.summary import curve_summary

    require_separate([report], [*curves, predict])
    columns = parse_pairs("--column", column)
    choice = {
        "name": schedule,
        "decay_share": decay_share,
        "decay_curve": decay_curve,
        "floor": floor,
    }
    choice = {key: value for key, value in choice.items() if value is not None}
    described = bool(choice) or (steps, lr) != (None, None)
    if predict and described:
        raise InputError("Give either --predict, or a schedule by its options.")
    seen = [
        one
        for path in curves
        for one in (
            _trained(path) if path.is_dir() else [read_curve(path, warmup_steps, columns=columns)]
        )
    ]
    fitted = fit_curves(seen, law=law)
    run = longest = max(fitted.curves, key=lambda one: len(one.rates))
    if predict:
        warmup = longest.warmup_steps if warmup_steps is None else warmup_steps
        run = read_curve(predict, warmup, columns=columns, require_loss=False)
    elif described:
        run = _described(choice, steps, lr, longest)
    predicted = fitted.predict(run)
    advice, now = recommend_decay(fitted, run), decay_now(fitted)
    caveats = [*fitted.caveats, *predicted.caveats]
    if report:
        from rungwise.report.decide.sections import curve_section

        write_report(report, "Loss curves", curves, curve_section(fitted, predicted, advice, now))
    if not as_json:
        print_answer(curve_summary(fitted, predicted, advice, now), caveats, report)
        return
    details = {
        "law": {"name": law, "coefficients": fitted.coefficients, "mean_error": fitted.mean_error},
        "decay": advice and advice.model_dump(),
        "decay_now": now and now.model_dump(),
        "backtest": [test.model_dump() for test in fitted.backtest],
    }
    print_json({**predicted.model_dump(), **details, "caveats": caveats})


def _described(
    choice: Mapping[str, object], steps: int | None, lr: float | None, like: "Curve"
) -> "Curve":
    from rungwise.core.named_schedules import ScheduleChoice
    from rungwise.decide.curve_files import planned_curve

    fields = {"name": "wsd", "warmup_steps": like.warmup_steps, **choice}
    steps = len(like.rates) if steps is None else steps
    schedule = ScheduleChoice.parse(fields, "The schedule").build(steps)
    return planned_curve(schedule, float(like.rates.max()) if lr is None else lr, steps)


def _trained(folder: Path) -> list["Curve"]:
    """One trained run, or the branches of a study's best trunk at its largest width."""
    from rungwise.decide.curve_files import read_trained, trained_curve
    from rungwise.sweep.store import Store
    from rungwise.sweep.trunks import Round

    if (folder / "result.json").exists():
        return [read_trained(folder)]
    store = Store(folder)
    trunks = [
        store.finished(trunk)
        for path in sorted(store.round_path(1).parent.glob("*.json"))
        for trunk in Round.load(path).trunks
        if trunk.point and all(map(store.is_finished, trunk.trials))
    ]
    if not (whole := [one for one in trunks if all(outcome.loss for outcome in one.outcomes)]):
        raise InputError(
            f"{folder} holds no finished run. Give a folder of `sweep` or `train`, or tables of "
            "step, lr and loss."
        )
    best = min(whole, key=lambda one: (-one.trunk.width, -len(one.runs), one.outcomes[-1].loss))
    return [trained_curve(trial.recipe, outcome) for trial, outcome in best.runs]
