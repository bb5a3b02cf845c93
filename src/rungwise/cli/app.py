"""The `rungwise` command. Each command imports its heavy libraries only when it runs."""

import sys

import typer
from pydantic import ValidationError

from rungwise.cli import (
    check,
    compare,
    curve,
    doctor,
    downstream,
    export,
    fit,
    laws,
    plan,
    schedule,
    sparsity,
    suggest,
    sweep,
    train,
    transfer,
)
from rungwise.core.errors import InputError, RunError
from rungwise.core.records import describe_invalid

app = typer.Typer(
    help="The recipe for a language-model pre-training run, and how far to trust it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_BEFORE_ANY_RUN = plan, laws, transfer, schedule, export
_FROM_RUNS = fit, suggest, compare, sparsity, downstream, curve, doctor
_WITH_TORCH = sweep, train, check
for commands in (*_BEFORE_ANY_RUN, *_FROM_RUNS, *_WITH_TORCH):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        _stop(str(error), status=2)
    except ValidationError as error:
        _stop(describe_invalid(error), status=2)
    except RunError as error:
        _stop(str(error), status=1)


def _stop(message: str, *, status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
