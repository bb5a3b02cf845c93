"""`rungwise plan`."""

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

app = typer.Typer()

SCHEDULES = "constant, linear, cosine, wsd, multistep or deepseek-v3"
WarmupSteps = Annotated[int | None, typer.Option(min=0, help="Steps of warm-up.")]
Warmup = Annotated[str | None, typer.Option(help="linear (default) or offset-cosine.")]
DecayShare = Annotated[float | None, typer.Option(help="wsd: the decay's share (default 0.2).")]
DecayCurve = Annotated[
    str | None, typer.Option(help="wsd: linear (default), cosine, 1-sqrt or exponential.")
]
Floor = Annotated[float | None, typer.Option(help="The final rate, as a share of the peak.")]
Gpus = Annotated[int | None, count_option("GPUs in all.")]
ModelParallel = Annotated[int | None, count_option("GPUs that share a micro-batch (default 1).")]
MicroBatch = Annotated[int | None, count_option("Sequences per GPU and forward pass.")]
OutFile = Annotated[Path | None, typer.Option(help="Save the plan here, as PLAN.json.")]


@app.command()
def plan(
    params: Annotated[int | None, count_option("Parameters in all, such as 7B.")] = None,
    tokens: Annotated[int | None, count_option("Training tokens, such as 1.4T.")] = None,
    model: Annotated[Path | None, typer.Option(help="A Hugging Face config.json.")] = None,
    params_non_embedding: Annotated[int | None, count_option("Without embedding and head.")] = None,
    active_params: Annotated[int | None, count_option("Those a token passes through.")] = None,
    flops: Annotated[int | None, count_option("The budget, in 6ND FLOPs.")] = None,
    gpu_hours: Annotated[float | None, typer.Option(help="The budget, in GPU-hours.")] = None,
    days: Annotated[float | None, typer.Option(help="The budget, in days on --gpus.")] = None,
    loss: Annotated[float | None, typer.Option(help="The loss to reach.")] = None,
    tokens_per_param: Annotated[float | None, typer.Option(help="Over-train to this.")] = None,
    inference_tokens: Annotated[int | None, count_option("Tokens served in its lifetime.")] = None,
    unique_tokens: Annotated[int | None, count_option("Distinct tokens in the data.")] = None,
    seq_len: Annotated[int | None, count_option("Tokens per sequence (default 2048).")] = None,
    law: Annotated[str | None, typer.Option(help="A name from `rungwise laws`.")] = None,
    fit: Annotated[Path | None, typer.Option(help="A saved fit, in place of the laws.")] = None,
    base_width: Annotated[int | None, count_option("Of the fitted runs, under muP.")] = None,
    batch_tokens: Annotated[int | None, count_option("Fix the batch; the rate follows.")] = None,
    ramp: Annotated[float | None, typer.Option(help="Ramp the batch over this share.")] = None,
    schedule: Annotated[str | None, typer.Option(help=f"{SCHEDULES} (default cosine).")] = None,
    warmup_steps: WarmupSteps = None,
    warmup: Warmup = None,
    decay_share: DecayShare = None,
    decay_curve: DecayCurve = None,
    floor: Floor = None,
    gpus: Gpus = None,
    model_parallel: ModelParallel = None,
    micro_batch: MicroBatch = None,
    gpu: Annotated[
        Literal["a100", "h100", "h200", "b200"], typer.Option(case_sensitive=False)
    ] = "h100",
    mfu: Annotated[float | None, typer.Option(help="Share of peak FLOPs (default 0.4).")] = None,
    speed: Annotated[float | None, typer.Option(help="Measured tokens/s on one GPU.")] = None,
    price: Annotated[float | None, typer.Option(help="Per GPU-hour, in any currency.")] = None,
    out: OutFile = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
    json: JsonFlag = False,
) -> None:
    """A complete recipe from published laws, or from a saved fit."""
    from rungwise.plan.advice import advise
    from rungwise.plan.request import Request

    require_separate([out, report], [model, model and model / "config.json", fit])
    fields = given(
        model=model,
        params=params,
        params_non_embedding=params_non_embedding,
        active_params=active_params,
        tokens=tokens,
        tokens_per_param=tokens_per_param,
        flops=flops,
        gpu_hours=gpu_hours,
        days=days,
        loss=loss,
        inference_tokens=inference_tokens,
        unique_tokens=unique_tokens,
        seq_len=seq_len,
        law=law,
        fit=fit,
        base_width=base_width,
        batch_tokens=batch_tokens,
        ramp_share=ramp,
        schedule=given(
            name=schedule,
            warmup_steps=warmup_steps,
            warmup=warmup,
            decay_share=decay_share,
            decay_curve=decay_curve,
            floor=floor,
        ),
        hardware=given(
            gpus=gpus,
            model_parallel=model_parallel,
            micro_batch_sequences=micro_batch,
            gpu=gpu,
            mfu=mfu,
            tokens_per_gpu_second=speed,
            price_per_gpu_hour=price,
        ),
    )
    advice = advise(Request.parse(fields, "The options"))
    if out:
        advice.plan.save(out)
    if report:
        from rungwise.report.plan import write_plan_report

        write_plan_report(report, advice)
    if json:
        print_json(advice.plan.model_dump(mode="json"))
        return
    saving = "" if out else "save it with --out plan.json, then "
    using = "export {} --to hf" if advice.plan.settings.optimizer == "adamw" else "schedule {}"
    then = f"{saving}rungwise {using.format(out or 'plan.json')}"
    print_parts(advice.parts(), wrote=[out, report], then=then)
