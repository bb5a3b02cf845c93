"""`rungwise init`, `sweep` and `demo`; `status`, `ask` and `tell`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rungwise.cli.common import JsonFlag, print_json, print_list, print_parts
from rungwise.cli.tables import parse_pairs, parse_share
from rungwise.core.counts import format_count

if TYPE_CHECKING:
    from rungwise.sweep.result import SweepResult
    from rungwise.sweep.run import Listener
    from rungwise.sweep.status import Status

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The study's folder.", show_default=False)]
WorkerCount = Annotated[int | None, typer.Option(min=1, help="The most jobs at once.")]
Folder = Annotated[Path, typer.Argument(help="The study's folder.")]
StudyFile = Annotated[Path, typer.Argument(help="A study file; `rungwise init` writes one.")]
_MOST_BARS = 20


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
    study: StudyFile,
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
        print_json(price_sweep(study, out).summary())
    else:
        print(price_sweep(study, out))


@app.command()
def demo(out: Out = Path("out/demo"), workers: WorkerCount = None, json: JsonFlag = False) -> None:
    """Sweep a small ladder on Python's standard library, then train its target. Takes minutes."""
    from rungwise.sweep.run import run_demo

    _run(lambda listener: run_demo(out, workers=workers, listener=listener), json=json)


@app.command()
def status(folder: Folder, json: JsonFlag = False) -> None:
    """Show a sweep's progress, spend and best recipe so far, even while it runs."""
    from rungwise.sweep.status import sweep_status

    found = sweep_status(folder)
    if json:
        print_json(found.model_dump(mode="json"))
    else:
        _print_status(found)


@app.command()
def ask(
    study: StudyFile,
    out: Out,
    verify: Annotated[bool, typer.Option(help="After the plan, hand out the target.")] = False,
    json: Annotated[bool, typer.Option("--json", help="It always prints JSON.")] = True,
) -> None:
    """Print the runs to make next. Once none is left, write the plan and the report."""
    from rungwise.sweep import asking

    print_json(asking.ask(study, out, verify=verify).model_dump(mode="json"))


@app.command()
def tell(
    folder: Folder,
    run_id: Annotated[str, typer.Argument(metavar="ID", help="As `ask` printed it.")],
    loss: Annotated[float | None, typer.Option(help="Validation, in nats per token.")] = None,
    diverged: Annotated[bool, typer.Option("--diverged", help="Not for a crash.")] = False,
    score: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Such as acc_piqa=0.62.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Record the result of a run that `ask` handed out."""
    from rungwise.sweep import asking

    scores = {
        name: parse_share("--score", text) for name, text in parse_pairs("--score", score).items()
    }
    outcome = asking.tell(folder, run_id, loss=loss, diverged=diverged, scores=scores)
    if json:
        print_json({"id": run_id, "status": outcome.status, "loss": outcome.loss})
    else:
        print(f"Recorded {run_id}: {'diverged' if diverged else f'loss {loss}'}.")


def _print_status(status: "Status") -> None:
    for name, variant in status.variants.items():
        print(f"Variant {name}")
        _print_status(variant)
        print()
    print(
        f"{status.state.capitalize()}. Runs: {status.runs_finished} finished "
        f"({status.runs_unstable} unstable), {status.runs_open} open. Spent "
        f"{status.spent_flops:.2g} of {status.budget_flops:.2g} FLOPs "
        f"({status.spent_flops / status.budget_flops:.0%})."
    )
    if status.variants:
        return
    print_list(
        "Running",
        (f"{b.label}: {b.tokens_seen / b.tokens:.0%}, on {b.host}" for b in status.running),
    )
    if best := status.best:
        base = best.recipe.parametrization.base_width
        print(
            f"\nBest run so far, at width {best.width} and {format_count(best.recipe.tokens)} "
            f"tokens: loss {best.loss:.4f} with rate {best.recipe.lr:.3g}"
            f"{f' (at muP base width {base})' if base else ''}, batch "
            f"{best.recipe.batch_tokens:,} tokens, decay {best.recipe.weight_decay:.3g}."
        )
        plan = f"is in {status.plan}" if status.plan else "differs, and comes with the plan"
        print(f"The target's recipe {plan}.")


def _run(start: Callable[["Listener"], "SweepResult"], *, json: bool) -> None:
    from rungwise.cli.progress import live_display
    from rungwise.sweep.run import Listener

    with live_display() as display:
        result = start(
            Listener(
                on_price=lambda price: display.say(str(price)),
                on_message=display.say,
                on_progress=lambda running: display.show_only(
                    {beat.label: (beat.tokens_seen, beat.tokens) for beat in running[:_MOST_BARS]}
                ),
            )
        )
    if json:
        print_json(result.model_dump(mode="json"))
    else:
        export = ["rungwise", "export", str(result.report.with_name("plan.json")), "--to", "torch"]
        print_parts(result.parts(), wrote=[result.report], then=shlex.join(export))
    if result.verified and result.verified.loss is None:
        raise typer.Exit(1)
