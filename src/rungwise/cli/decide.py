"""What compare, curve, sparsity and downstream share: one way to show an answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rungwise.cli.common import print_list, print_table

if TYPE_CHECKING:
    from rungwise.decide.summary import Part
    from rungwise.report.page import Section

RunsArgument = Annotated[list[Path], typer.Argument(help="Tables of runs, or study folders.")]
ReportOption = Annotated[Path | None, typer.Option("--report", help="Write an HTML report.")]


def print_answer(parts: Sequence["Part"], caveats: Sequence[str], report: Path | None) -> None:
    for part in parts:
        print(f"\n{part.text}")
        if part.rows:
            print_table(part.header, part.rows)
    print_list("Caveats", caveats)
    if report:
        print(f"\nWrote {report}.")


def write_report(path: Path, title: str, sources: Sequence[Path], section: "Section") -> None:
    from rungwise.report.page import write_page

    write_page(path, title, f"From {', '.join(source.name for source in sources)}", [section])
