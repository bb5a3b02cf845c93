"""`rungwise transfer`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rungwise.cli.common import (
    JsonFlag,
    count_option,
    given,
    print_json,
    print_parts,
    require_separate,
)
from rungwise.cli.plan import Gpus, ModelParallel, OutFile

app = typer.Typer()


@app.command()
def transfer(
    proxy: Annotated[Path, typer.Argument(help="The tuned run: a plan, or a TOML description.")],
    to: Annotated[Path, typer.Option(help="The target: a config.json, a description or a plan.")],
    tokens: Annotated[int | None, count_option("The target's training tokens.")] = None,
    batch_tokens: Annotated[int | None, count_option("The target's batch.")] = None,
    seq_len: Annotated[int | None, count_option("The target's sequence length.")] = None,
    batch_rule: Annotated[
        Literal["sqrt", "linear"], typer.Option(help="How the rate follows the batch.")
    ] = "sqrt",
    horizon: Annotated[
        Literal["bjorck", "completedp", "none"], typer.Option(help="How it follows the tokens.")
    ] = "bjorck",
    exact_betas: Annotated[
        bool, typer.Option("--exact-betas", help="Let the betas fall below 0.9 and 0.95.")
    ] = False,
    gpus: Gpus = None,
    model_parallel: ModelParallel = None,
    out: OutFile = None,
    json: JsonFlag = False,
) -> None:
    """Carry a tuned small run over to a larger one, showing each factor."""
    from rungwise.plan import transfer as library

    require_separate([out], [proxy, to, to / "config.json"])
    options = given(
        tokens=tokens,
        batch_tokens=batch_tokens,
        seq_len=seq_len,
        batch_rule=batch_rule,
        horizon=horizon,
        exact_betas=exact_betas,
        hardware=given(gpus=gpus, model_parallel=model_parallel),
    )
    result = library.transfer(proxy, to, **options)
    if out:
        result.plan.save(out)
    if json:
        print_json(result.plan.model_dump(mode="json"))
        return
    print_parts(result.parts(), wrote=[out])
