"""`rungwise check`: the coordinate check."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from rungwise.cli.common import JsonFlag, print_json, print_list, print_table
from rungwise.core.check import QUANTITIES, CheckResult
from rungwise.core.counts import parse_count
from rungwise.core.errors import InputError, require_train_extra
from rungwise.core.parametrization import RULES, rule_named

app = typer.Typer()


@app.command()
def check(
    model: Annotated[
        str, typer.Argument(help="A transformers config.json, or a builder as module:function.")
    ],
    parametrization: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(RULES)}. The default, completep, is muP plus a depth rule."),
    ] = None,
    optimizer: Annotated[str, typer.Option(help="adamw or muon.")] = "adamw",
    lr: Annotated[float, typer.Option(help="The rate at the smallest size.")] = 1e-4,
    widths: Annotated[str, typer.Option(help="The widths to build.")] = "64,128,256,512",
    role: Annotated[
        list[str] | None, typer.Option(metavar="NAME=ROLE", help="Set a role; * is a wildcard.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw to a .html, .png, .svg or .pdf.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a model's layers start and learn alike at every width and depth."""
    if parametrization is not None:
        rule_named(parametrization)
    if plot and plot.suffix.lower() not in (".html", ".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw to {plot}. Name a .html, .png, .svg or .pdf file.")
    sizes = [parse_count(word) for word in widths.replace(",", " ").split()]
    roles: dict[str, Any] = dict(pair.partition("=")[::2] for pair in role or ())
    require_train_extra("torch")
    from rungwise.nn.check import check as run_check

    # Standard output is the result's alone, whatever the user's builder prints.
    with redirect_stdout(sys.stderr):
        result = run_check(
            model, parametrization, optimizer=optimizer.lower(), lr=lr, roles=roles, widths=sizes
        )
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        _print_result(result)
    if plot:
        from rungwise.report.check import save_check

        save_check(result, plot)
    raise typer.Exit(0 if result.passed else 1)


def _print_result(result: CheckResult) -> None:
    print(
        f"{result.verdict.upper()}: {result.model}, {result.parametrization}, {result.optimizer}\n"
    )
    rows = []
    for (axis, quantity), trends in result.panels().items():
        slopes = [trend.slope for trend in trends if trend.slope is not None]
        span = f"{min(slopes):+.2f} to {max(slopes):+.2f}" if slopes else "none"
        faults = sum(trend.cause is not None for trend in trends)
        rows.append(
            (axis.replace("_", " "), QUANTITIES[quantity], span, f"{faults} of {len(trends)}")
        )
    print_table(("over", "measured", "log-log slopes", "at fault"), rows)
    print_list("Faults", result.faults)
    print_list("Caveats", result.caveats)
