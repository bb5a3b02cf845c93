"""`rungwise schedule`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rungwise.cli import plan as shared
from rungwise.cli.common import (
    JsonFlag,
    count_option,
    given,
    print_json,
    print_table,
)
from rungwise.core.counts import format_count, parse_count
from rungwise.core.errors import InputError

if TYPE_CHECKING:
    from rungwise.core.recipe import Recipe
    from rungwise.plan.branches import BranchPrice

app = typer.Typer()
SAMPLES = 1000


@app.command()
def schedule(
    which: Annotated[
        str, typer.Argument(metavar="[NAME|PLAN.json]", help=f"{shared.SCHEDULES}; or a plan.")
    ] = "wsd",
    steps: Annotated[int | None, count_option("Optimizer steps.")] = None,
    lr: Annotated[float | None, typer.Option(help="The peak rate (default 1).")] = None,
    warmup_steps: shared.WarmupSteps = None,
    warmup: shared.Warmup = None,
    decay_share: shared.DecayShare = None,
    decay_curve: shared.DecayCurve = None,
    floor: shared.Floor = None,
    branches: Annotated[
        str | None, typer.Option(help="Price WSD branches that end at these tokens: 25B,50B,100B.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it: a .png, .svg, .pdf or .html.")] = None,
    json: JsonFlag = False,
) -> None:
    """Show or plot a schedule, or price WSD branches against separate cosine runs."""
    from rungwise.plan.branches import price_branches

    choice = given(
        warmup_steps=warmup_steps,
        warmup=warmup,
        decay_share=decay_share,
        decay_curve=decay_curve,
        floor=floor,
    )
    if branches is None:
        _show_schedule(_recipe(which, steps, lr, choice), plot, json)
        return
    if which != "wsd" or steps or lr or choice.keys() - {"decay_share"}:
        raise InputError(
            "--branches prices wsd runs by their tokens, and takes only --decay-share."
        )
    if re.search(r"\d,\d{3}(?!\w)", branches):
        raise InputError(
            f"--branches {branches}: commas part the horizons. Write them like 25B,50B."
        )
    horizons = [parse_count(word) for word in branches.replace(",", " ").split()]
    _show_branches(price_branches(horizons, **choice), plot, json)


def _recipe(which: str, steps: int | None, lr: float | None, choice: dict[str, Any]) -> "Recipe":
    from rungwise.core.named_schedules import ScheduleChoice
    from rungwise.core.plan import Plan
    from rungwise.core.recipe import Recipe

    if Path(which).suffix or Path(which).is_file():
        if steps or lr or choice:
            raise InputError(f"{which} already fixes its schedule. Leave the other options out.")
        return Plan.load(which).settings
    named = ScheduleChoice.parse(choice | {"name": which.lower()}, "The schedule")
    if not steps:
        raise InputError(
            "Give --steps, a plan, or --branches. For example: schedule wsd --steps 10K"
        )
    fields = {"lr": 1.0 if lr is None else lr, "batch_tokens": 1, "steps": steps}
    return Recipe.parse(fields | {"schedule": named.build(steps)}, "The options")


def _show_schedule(recipe: "Recipe", plot: Path | None, json: bool) -> None:
    from rungwise.core.plan_text import phase_table
    from rungwise.core.schedules import sample_steps

    if plot:
        from rungwise.report.schedule import save_figure, schedule_figure

        save_figure(schedule_figure(recipe), plot)
    if json:
        steps = sample_steps(recipe.schedule, recipe.steps, SAMPLES)
        rates = [recipe.lr * recipe.lr_factor_at(step) for step in steps]
        print_json(
            {"schedule": recipe.schedule.model_dump(mode="json"), "step": steps, "lr": rates}
        )
        return
    table = phase_table(recipe)
    print_table(table.header, table.rows)
    for stage in recipe.batch_ramp:
        print(f"Batch ramp: {stage.batch_tokens:,} tokens for {stage.steps:,} steps")


def _show_branches(price: "BranchPrice", plot: Path | None, json: bool) -> None:
    if plot:
        from rungwise.report.schedule import branches_figure, save_figure

        save_figure(branches_figure(price), plot)
    if json:
        print_json(asdict(price) | {"saved_share": price.saved_share})
        return
    pairs = zip(price.horizons, price.forks, strict=True)
    rows = [map(format_count, (end, fork, end - fork)) for end, fork in pairs]
    print_table(("tokens", "leaves the trunk at", "decay"), map(tuple, rows))
    print(
        f"\nTrunk and branches: {format_count(price.branched)} tokens. Separate cosine runs: "
        f"{format_count(price.separate)}. Saved: {price.saved_share:.1%}."
        "\nThe branches share one rate, batch and weight decay, which is best for one length only."
    )
