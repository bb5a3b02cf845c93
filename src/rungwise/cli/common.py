"""What the commands share: option types, printing, and care for the files that they name."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from rungwise.core.counts import parse_count
from rungwise.core.display import Part, as_text, listed
from rungwise.core.errors import InputError
from rungwise.core.estimates import estimate_cells as estimate_cells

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


def print_parts(
    parts: Iterable[Part], *, wrote: Iterable[Path | None] = (), then: str = ""
) -> None:
    files = " and ".join(str(path) for path in wrote if path)
    closing = [f"Wrote {files}."] * bool(files) + [f"Next: {then}"] * bool(then)
    print(as_text([*parts, *map(Part, closing)]))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_parts([Part("", header, [list(map(str, row)) for row in rows])])


def print_list(title: str, sentences: Iterable[str]) -> None:
    if parts := listed(title, sentences):
        print(f"\n{as_text(parts)}")


def given(**options: Any) -> dict[str, Any]:
    """The options that were typed, so that the library's defaults stand for the others."""
    return {name: value for name, value in options.items() if value is not None}


def require_separate(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is named twice and would be overwritten. Choose another.")
        taken.add(path.resolve())
