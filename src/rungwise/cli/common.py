"""What the commands share: option types and printing."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from rungwise.core.counts import format_count, parse_count
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def count_option(help: str, *names: str) -> Any:
    """An option that takes 7B, 1.4T, 125M, 7e9 or 7_000_000_000."""

    def parse(text: object) -> int:
        try:
            return parse_count(str(text))
        except InputError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(*names, parser=parse, metavar="COUNT", help=help)


def print_json(fields: object) -> None:
    print(json.dumps(fields, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned plain text: a cell is never read as markup, wrapped or cut."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_list(title: str, sentences: Iterable[str]) -> None:
    if items := [f"  - {sentence}" for sentence in sentences]:
        print(f"\n{title}", *items, sep="\n")


def estimate_cells(estimate: Estimate | None, *, count: bool = False) -> tuple[str, str]:
    """The value and its interval, as two table cells."""
    if estimate is None:
        return "unknown", "see the caveats"
    show = format_count if count else "{:.4g}".format
    return show(estimate.value), f"{show(estimate.low)} to {show(estimate.high)}"
