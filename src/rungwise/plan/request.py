"""What the user knows about the run, and the run that follows from it."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import Field, PositiveFloat

from rungwise.core.counts import Count, format_count
from rungwise.core.errors import InputError
from rungwise.core.named_schedules import ScheduleChoice
from rungwise.core.records import Record
from rungwise.laws.sizes import ModelCounts, RunSize
from rungwise.plan.architecture import Architecture, read_architecture
from rungwise.plan.hardware import Hardware
from rungwise.plan.published import PublishedLaws
from rungwise.plan.size import PARAMS_LIMITS, TOKENS_LIMITS, LossLaw, SizeGoal, solve_size


class Request(Record):
    model: Path | None = None  # a Hugging Face config.json
    params: Count | None = None
    params_non_embedding: Count | None = None
    active_params: Count | None = None
    tokens: Count | None = None
    tokens_per_param: PositiveFloat | None = None
    flops: float | None = Field(default=None, gt=0)
    gpu_hours: PositiveFloat | None = None
    days: PositiveFloat | None = None  # on all of the hardware's GPUs
    loss: PositiveFloat | None = None
    inference_tokens: Count | None = None
    unique_tokens: Count | None = None
    seq_len: Count = 2048
    law: str | None = None
    fit: Path | None = None  # a saved fit, in place of the published laws
    base_width: Count | None = None  # of the fitted runs, if they used muP
    batch_tokens: Count | None = None
    ramp_share: float | None = Field(default=None, gt=0, le=0.5)  # of the tokens
    schedule: ScheduleChoice = ScheduleChoice()
    hardware: Hardware = Hardware()


def require_plausible(what: str, count: float, limits: tuple[float, float]) -> None:
    if not limits[0] <= count <= limits[1]:
        raise InputError(
            f"{what} is {format_count(count)}, outside {format_count(limits[0])} to "
            f"{format_count(limits[1])}. Counts are plain numbers: write 7B for seven billion."
        )


def known_counts(request: Request, model: Architecture | None) -> ModelCounts | None:
    """None if the size of the model is still to be chosen."""
    typed = {
        "--params": request.params,
        "--params-non-embedding": request.params_non_embedding,
        "--active-params": request.active_params,
    }
    total = request.params or request.params_non_embedding
    for option, count in typed.items():
        if count is None:
            continue
        if model:
            raise InputError(f"--model already fixes the parameters. Leave out {option}.")
        require_plausible(option, count, PARAMS_LIMITS)
        if count > (total or 0):
            raise InputError(f"{option} is {format_count(count)}: give --params of at least that.")
    if model or not total:
        return model.counts if model else None
    embeddings = total - (request.params_non_embedding or total)
    active = request.active_params or total
    if active <= embeddings:
        raise InputError("--active-params counts the embeddings too, so it must exceed them.")
    return ModelCounts(
        params=total,
        embedding_params=embeddings,
        head_params=embeddings / 2,
        idle_params=total - active,
        experts=(total - embeddings) / (active - embeddings),
    )


def loss_by_size(run: RunSize, loss: Callable[[RunSize], float]) -> LossLaw:
    """The loss of runs like this one, by active parameters and tokens."""
    return lambda active, tokens: loss(_resized(run, active, tokens))


def _resized(run: RunSize, active_params: float, tokens: float) -> RunSize:
    model = run.model.scaled(active_params / run.model.active)
    return RunSize(model, tokens, run.seq_len, run.unique_tokens)


def resolve_run(
    request: Request, model: Architecture | None, loss: Callable[[RunSize], float]
) -> RunSize:
    counts = known_counts(request, model)
    if request.tokens:
        require_plausible("--tokens", request.tokens, TOKENS_LIMITS)
    like = RunSize(
        counts or ModelCounts(params=1e9), 1, request.seq_len, request.unique_tokens or math.inf
    )
    goal = SizeGoal(
        params=counts.active if counts else None,
        tokens=request.tokens,
        tokens_per_param=request.tokens_per_param,
        flops=_budget_flops(request, counts),
        loss=request.loss,
        inference_tokens=request.inference_tokens or 0,
    )
    params, tokens = solve_size(goal, loss_by_size(like, loss))
    run = replace(like, model=counts or ModelCounts(params=round(params)), tokens=round(tokens))
    if run.tokens < run.model.active / 100:
        raise InputError(
            f"{format_count(run.tokens)} tokens cannot train {format_count(run.model.active)} "
            "parameters: 20 per parameter is usual. Check the units. Are the two swapped?"
        )
    return run


def _budget_flops(request: Request, counts: ModelCounts | None) -> float | None:
    """In 6ND. GPU-hours also pay for attention, where the model is known."""
    hardware = request.hardware
    if sum(map(bool, (request.flops, request.gpu_hours, request.days))) > 1:
        raise InputError("Give one budget: --flops, --gpu-hours or --days.")
    if request.days and not hardware.gpus:
        raise InputError("--days needs the number of GPUs. Add --gpus, such as --gpus 64.")
    seconds = 3600 * (request.gpu_hours or 24 * (request.days or 0) * (hardware.gpus or 0))
    if not seconds:
        return request.flops
    if counts:
        tokens = seconds * hardware.throughput(counts.flops_per_token(request.seq_len))
        return 6 * counts.active * tokens
    if hardware.tokens_per_gpu_second:
        raise InputError("A measured speed belongs to one model. Give --params or --model with it.")
    return seconds * hardware.flops_per_gpu_second


def requested_run(request: Request) -> RunSize:
    """The run that a request describes, sized by the published loss laws where it is left open."""
    model = read_architecture(request.model) if request.model else None
    return resolve_run(request, model, PublishedLaws().loss_value)
