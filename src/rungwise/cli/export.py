"""`rungwise export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rungwise.cli.common import JsonFlag, given, print_json
from rungwise.cli.plan import Gpus, MicroBatch, ModelParallel

app = typer.Typer()


@app.command()
def export(
    plan: Annotated[Path, typer.Argument(help="A plan, from plan, transfer or sweep.")],
    to: Annotated[
        str,
        typer.Option(help="hf, megatron, torchtitan, torchtitan-toml, deepspeed, litgpt or torch."),
    ],
    code: Annotated[
        Path | None, typer.Option(help="Write Python for what the config cannot express here.")
    ] = None,
    gpus: Gpus = None,
    model_parallel: ModelParallel = None,
    micro_batch: MicroBatch = None,
    json: JsonFlag = False,
) -> None:
    """Print a plan as the config of a trainer."""
    from rungwise.core.errors import InputError
    from rungwise.core.files import write_whole
    from rungwise.core.plan import Plan
    from rungwise.export.trainers import export_plan
    from rungwise.plan.hardware import Hardware

    if code and code.suffix != ".py":
        raise InputError(f"--code {code} is where Python gets written. Name a .py file.")
    options = given(gpus=gpus, model_parallel=model_parallel, micro_batch_sequences=micro_batch)
    hardware = Hardware.parse(options, "The options")
    result = export_plan(
        Plan.load(plan),
        to,
        data_parallel=hardware.data_parallel if gpus or model_parallel else None,
        micro_batch_sequences=micro_batch,
        with_code=code is not None,
    )
    notes = list(result.notes)
    if code and result.code:
        write_whole(code, result.code.encode())
        notes.append(
            f"Wrote {code}. The config trains the plan only together with it: see its top."
        )
    if json and not result.config.startswith("{"):
        print_json({"config": result.config, "caveats": notes})
    else:
        print(result.config, end="")
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
