"""`rungwise init`, `rungwise sweep` and `rungwise demo`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rungwise.cli.common import JsonFlag, estimate_cells, print_json, print_list, print_table
from rungwise.core.counts import format_count

if TYPE_CHECKING:
    from rungwise.sweep.answer import SweepResult
    from rungwise.sweep.ladder import Ladder
    from rungwise.sweep.run import Listener

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The study's folder.", show_default=False)]
WorkerCount = Annotated[int | None, typer.Option(min=1, help="Default: one per GPU or core.")]


@app.command()
def init(
    path: Annotated[Path, typer.Argument()] = Path("study.toml"), json: JsonFlag = False
) -> None:
    """Write a commented study file."""
    from rungwise.sweep.study import write_example_study

    write_example_study(path)
    if json:
        print_json({"study": str(path)})
    else:
        command = shlex.join(["rungwise", "sweep", str(path), "--out", "DIR", "--dry-run"])
        print(f"Wrote {path}. Edit it, then see its cost with: {command}")


@app.command()
def sweep(
    study: Annotated[Path, typer.Argument(help="A study file; `rungwise init` writes one.")],
    out: Out,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the cost, and stop.")] = False,
    verify: Annotated[bool, typer.Option(help="Then train the target with the recipe.")] = False,
    workers: WorkerCount = None,
    compile: Annotated[bool, typer.Option(help="Compile each width first.")] = True,
    json: JsonFlag = False,
) -> None:
    """Train a ladder of small runs, and recommend a recipe. The same command resumes."""
    from rungwise.sweep.run import price_sweep, run_sweep

    if not dry_run:
        _run(
            lambda listener: run_sweep(
                study, out, verify=verify, workers=workers, compile=compile, listener=listener
            ),
            json=json,
        )
    elif json:
        ladder = price_sweep(study, out)
        totals = ("widths", "lengths_tokens", "expected_flops", "budget_flops", "target_flops")
        print_json({name: getattr(ladder, name) for name in totals})
    else:
        print(_cost(price_sweep(study, out)))


@app.command()
def demo(out: Out = Path("out/demo"), workers: WorkerCount = None, json: JsonFlag = False) -> None:
    """Sweep a small ladder on Python's standard library, then train its target. Takes minutes."""
    from rungwise.sweep.run import run_demo

    _run(lambda listener: run_demo(out, workers=workers, listener=listener), json=json)


def _run(start: Callable[["Listener"], "SweepResult"], *, json: bool) -> None:
    from rungwise.cli.progress import live_display
    from rungwise.sweep.run import Listener

    with live_display() as display:
        result = start(
            Listener(
                on_ladder=lambda ladder: display.say(_cost(ladder)),
                on_message=display.say,
                on_progress=lambda worker, job, tokens_seen: display.show(
                    str(worker), job.label, tokens_seen, job.trials[-1].recipe.tokens
                ),
            )
        )
    if json:
        print_json(result.model_dump(mode="json"))
    else:
        _print_result(result)
    if result.verified and result.verified.loss is None:
        raise typer.Exit(1)


def _cost(ladder: "Ladder") -> str:
    lengths = ", ".join(map(format_count, ladder.lengths_tokens))
    lines = [
        f"Width {width}: {format_count(ladder.shape(width).params)} parameters, {lengths} tokens; "
        f"about {ladder.expected_trunks(width)} trunks of {ladder.trunk_flops(width):.2g} FLOPs"
        for width in ladder.widths
    ]
    target, one_run = ladder.study.target, ladder.target_flops
    return "\n".join(
        [
            *lines,
            f"Target, width {target.width}: {format_count(ladder.target_shape.params)} parameters, "
            f"{format_count(target.tokens)} tokens; {one_run:.2g} FLOPs",
            f"The ladder should cost {ladder.expected_flops:.2g} FLOPs "
            f"({ladder.expected_flops / one_run:.2g} target runs), and will not pass "
            f"{ladder.budget_flops:.2g} ({ladder.budget_flops / one_run:.2g}).",
        ]
    )


def _print_result(result: "SweepResult") -> None:
    plan, verified = result.plan, result.verified
    print_table(
        ("", "value", "90% interval", "meaning"),
        [
            (name, *estimate_cells(estimate, count=name == "batch_tokens"), plan.sources[name])
            for name, estimate in plan.recipe
        ],
    )
    if verified and verified.loss is None:
        print("\nThe target diverged. Add a rung nearer to its width, in a new study.")
    elif verified:
        where = "inside" if verified.within_interval else "outside"
        print(
            f"\nThe target reached a loss of {verified.loss:.4f}, {where} the predicted interval."
        )
    print_list("Caveats", plan.caveats)
    command = ["rungwise", "export", str(result.report.with_name("plan.json")), "--to", "torch"]
    print(f"\nReport: {result.report}\nYour trainer's config: {shlex.join(command)}")
