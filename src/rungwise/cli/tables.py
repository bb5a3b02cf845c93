"""What the commands that read tables of runs share: their options, and the reading."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rungwise.cli.common import count_option
from rungwise.core.counts import parse_count
from rungwise.core.display import Part
from rungwise.core.errors import InputError

if TYPE_CHECKING:
    from rungwise.core.runs import RunTable
    from rungwise.readers.reading import Reading

ColumnOption = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME=COLUMN", help='Map a column: loss="smooth loss".'),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="FILTER", help='Keep rows: optimizer=adamw, "params<5e8".'),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Fill a missing column: seq_len=2048."),
]
PriorOption = Annotated[
    str,
    typer.Option(help="published; none, to use no published law; or mup, if lr is a base rate."),
]
ParamsOption = Annotated[int | None, count_option("The target's size, counted as in the table.")]
TokensOption = Annotated[int | None, count_option("The target's training tokens.")]
TargetsOption = Annotated[
    Path | None, typer.Option("--targets", help="A plan, or a table of params and tokens.")
]
SeedOption = Annotated[int, typer.Option(min=0, help="Of the random draws.")]


def flops_option(help: str) -> Any:
    """Like a count, but a share of some total need not be whole."""

    def parse(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            return float(parse_count(text))

    return typer.Option(parser=parse, metavar="FLOPS", help=help)


def read_tables(
    paths: list[Path],
    column: list[str] | None,
    where: list[str] | None,
    constant: list[str] | None,
    *,
    require_loss: bool = True,
) -> "Reading":
    from rungwise.readers.tables import read_runs

    return read_runs(
        *paths,
        columns=parse_pairs("--column", column),
        where=where or (),
        constants=parse_pairs("--set", constant),
        require_loss=require_loss,
    )


def read_wanted(
    targets: Path | None, params: int | None, tokens: int | None, table: "RunTable | None"
) -> "RunTable | None":
    from rungwise.core.runs import RunTable
    from rungwise.readers.tables import read_targets

    if targets and (params, tokens) != (None, None):
        raise InputError("Give either --targets, or --params and --tokens.")
    if targets:
        return read_targets(targets, "params" if table is None else table.params_convention)
    if params is None and tokens is None:
        return None
    if params is None or tokens is None:
        raise InputError("A target needs both --params and --tokens.")
    return RunTable.of(params=float(params), tokens=float(tokens))


def parse_pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise InputError(f"{option} {text!r} needs a name and a value, joined by '='.")
        pairs[name] = value
    return pairs


def reading_parts(reading: "Reading") -> list[Part]:
    """How the table was read. Its caveats go with those of the answer."""
    return replace(reading, caveats=()).parts()


def parse_share(option: str, text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise InputError(f"{option} {text!r} is not a number. Write it like 0.25.") from None
