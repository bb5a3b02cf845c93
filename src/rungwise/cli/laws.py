"""`rungwise laws`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rungwise.cli.common import (
    JsonFlag,
    count_option,
    given,
    print_json,
    print_table,
)

app = typer.Typer()


@app.command()
def laws(
    name: Annotated[str | None, typer.Argument(help="One law; all of them if left out.")] = None,
    params: Annotated[int | None, count_option("Also evaluate for these parameters.")] = None,
    tokens: Annotated[int | None, count_option("Also evaluate for these tokens.")] = None,
    model: Annotated[Path | None, typer.Option(help="A config.json, for --params.")] = None,
    json: JsonFlag = False,
) -> None:
    """The published laws: formula, source, conventions, fitted range and measured regret."""
    from rungwise.core.errors import InputError
    from rungwise.laws.catalogue import all_laws, get_law
    from rungwise.plan.request import Request, requested_run

    size = given(params=params, tokens=tokens, model=model)
    run = requested_run(Request.parse(size, "The options")) if size else None
    entries = []
    for law in [get_law(name)] if name else all_laws().values():
        entry: dict[str, Any] = asdict(law) | {"fitted_range": law.fitted_range}
        if run:
            try:
                entry |= {"values": law.predict(run), "reach": law.describe_reach(run)}
            except InputError as error:
                if name:
                    raise
                entry |= {"values": {}, "reach": str(error)}
        entries.append(entry)
    if json:
        print_json({"laws": entries})
        return
    print("N: parameters. D: tokens. C: FLOPs. B: batch in tokens. L: loss in nats per token.")
    print("Regret: the loss of the run nearest to a law's advice, above the best run of its size.")
    for entry in entries:
        rows = [(key, entry[key]) for key in ("formula", "source", "conventions", "evidence")]
        rows += [("fitted on", entry["fitted_range"])]
        rows += [("measured", line) for line in entry["measured"]]
        if run:
            rows += [("this run", entry["reach"])]
            rows += [(key, f"{value:.5g}") for key, value in entry["values"].items()]
        print()
        print_table((entry["name"], entry["about"]), [(f"  {key}", text) for key, text in rows])
