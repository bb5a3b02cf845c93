"""`rungwise compare`: the compute that each variant needs for equal loss."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rungwise.cli.common import JsonFlag, print_json, print_parts, require_separate
from rungwise.cli.decide import ReportOption, RunsArgument, write_report
from rungwise.cli.tables import (
    ColumnOption,
    ParamsOption,
    SeedOption,
    SetOption,
    TokensOption,
    WhereOption,
    read_tables,
    read_wanted,
    reading_parts,
)
from rungwise.core.errors import InputError

if TYPE_CHECKING:
    from rungwise.core.runs import RunTable

app = typer.Typer()


@app.command()
def compare(
    runs: RunsArgument,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Names the variants. Default: variant, or each file."),
    ] = None,
    baseline: Annotated[str | None, typer.Option(help="The variant to measure against.")] = None,
    params: ParamsOption = None,
    tokens: TokensOption = None,
    column: ColumnOption = None,
    where: WhereOption = None,
    constant: SetOption = None,
    seed: SeedOption = 0,
    report: ReportOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare optimizers, architectures, schedules or data, each at its own best settings."""
    from rungwise.decide.columns import remaining_caveats
    from rungwise.decide.compare import compare_variants
    from rungwise.readers.columns import find_column
    from rungwise.readers.tables import groups

    require_separate([report], runs)
    wanted = read_wanted(None, params, tokens, None)
    reading = read_tables(runs, column, where, constant)
    tables: dict[str, RunTable]
    if by or len(runs) == 1 or find_column("variant", list(reading.table.extra)):
        if not by and not find_column("variant", list(reading.table.extra)):
            raise InputError("Name the column that holds the variants, as in --by optimizer.")
        tables = groups(reading.table, by or "variant")
    else:
        each = (read_tables([path], column, where, constant).table for path in runs)
        tables = dict(zip(_names(runs), each, strict=True))
    unnamed = tables.pop("", ())
    target = None if wanted is None else (wanted.params[0], wanted.tokens[0])
    found = compare_variants(tables, baseline=baseline, target=target, seed=seed)
    caveats = [f"{len(unnamed)} runs name no variant and are left out."] * bool(len(unnamed))
    caveats += remaining_caveats(reading, tables.values())
    found = found.replace(caveats=(*caveats, *found.caveats))
    if report:
        from rungwise.report.decide.sections import comparison_section

        write_report(report, "Variants compared", runs, comparison_section(found))
    if as_json:
        print_json({**found.model_dump(mode="json"), "reading": reading.summary()})
        return
    print_parts([*reading_parts(reading), *found.parts()], wrote=[report])


def _names(paths: list[Path]) -> list[str]:
    """A folder's name or a file's stem, or the whole path where those are the same."""
    full = [path.resolve() for path in paths]
    if len(set(full)) < len(full):
        raise InputError("A table is named twice. Give each variant's runs once.")
    owners = [path.parent if path.name == "runs.csv" else path for path in full]
    short = [path.name if path.is_dir() else path.stem for path in owners]
    return short if len(set(short)) == len(short) else list(map(str, paths))
