"""What compare, curve, sparsity and downstream share: one way to write a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rungwise.report.page import Section

RunsArgument = Annotated[list[Path], typer.Argument(help="Tables of runs, or study folders.")]
ReportOption = Annotated[Path | None, typer.Option("--report", help="Write an HTML report.")]


def write_report(path: Path, title: str, sources: Sequence[Path], section: "Section") -> None:
    from rungwise.report.page import write_page

    write_page(path, title, f"From {', '.join(source.name for source in sources)}", [section])
