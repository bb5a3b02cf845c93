"""From a request to a plan, with the tables that explain it."""

import itertools
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from rungwise.core.counts import format_count
from rungwise.core.display import Part, Shown
from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate, Estimates
from rungwise.core.named_schedules import with_batch_ramp
from rungwise.core.parametrization import Optimizer, Parametrization
from rungwise.core.plan import Layout, Plan
from rungwise.core.plan_text import describe_target, notes_parts, settings_parts
from rungwise.core.recipe import Recipe
from rungwise.core.shape import Scale
from rungwise.laws.loss import effective_tokens
from rungwise.laws.optimizer import porian_beta2
from rungwise.laws.sizes import RunSize
from rungwise.plan import advice_text, batch, hardware
from rungwise.plan.architecture import Architecture, read_architecture
from rungwise.plan.published import LawOpinion, PublishedLaws, opinions, usual_warmup_steps
from rungwise.plan.request import Request, loss_by_size, resolve_run
from rungwise.plan.size import SizeOption, size_options

_FIXED_SOURCES = {
    "betas": "beta1 = 0.9; beta2 = 0.99 up to 393,216 tokens per batch, then 0.95 (porian)",
    "epsilon, clip_norm": "the usual 1e-8 and 1.0; the clip does not follow the batch",
    "warmup_steps": "unless given: the longer of 2,000 steps (deepseek) and one token per active "
    "parameter (porian), and at most a tenth of the run",
}


class Source(Protocol):
    """Where the numbers come from: published laws, or a fit of the user's runs."""

    @property
    def optimizer(self) -> Optimizer: ...
    def batch(self, run: RunSize) -> Estimate: ...
    def lr(self, run: RunSize, batch_tokens: int) -> Estimate: ...
    def weight_decay(self, run: RunSize, batch_tokens: int, lr: float) -> Estimate: ...
    def loss(self, run: RunSize) -> Estimate | None: ...
    def loss_value(self, run: RunSize) -> float: ...
    def final_lr_share(self, lr: float) -> float: ...
    def sources(self, run: RunSize) -> dict[str, str]: ...
    def caveats(self, run: RunSize, batch_tokens: int) -> list[str]: ...


@dataclass(frozen=True)
class GridRun:
    lr: float
    batch_tokens: int
    weight_decay: float


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Runs of a smaller model around what the same source says of it. The middle should win."""

    params: int
    tokens: int
    share_of_flops: float
    runs: tuple[GridRun, ...]


@dataclass(frozen=True, kw_only=True)
class Advice(Shown):
    """A plan, and the tables behind it."""

    plan: Plan
    laws: list[LawOpinion]
    sizes: list[SizeOption]
    batches: batch.BatchTradeoff
    cost: hardware.Cost
    grid: Grid

    def parts(self) -> list[Part]:
        return [
            Part(describe_target(self.plan)),
            *settings_parts(self.plan),
            advice_text.laws_table(self),
            advice_text.sizes_table(self),
            advice_text.batches_table(self),
            advice_text.hardware_table(self),
            advice_text.grid_table(self.grid),
            *notes_parts(self.plan),
        ]


def make_plan(**request: Any) -> Plan:
    """The plan for the fields of a `Request`.

    >>> plan = make_plan(params="1B", tokens="100B")
    >>> round(plan.settings.lr, 5), plan.settings.batch_tokens
    (0.00163, 1114112)
    """
    return advise(Request.parse(request, "The request")).plan


def advise(request: Request) -> Advice:
    model = read_architecture(request.model) if request.model else None
    source, run = _source_and_run(request, model)
    estimates, settings = _recipe(request, run, source)
    settings, layout = _split(request, run, model, settings)
    cost = hardware.estimate_cost(run, settings, layout, model, request.hardware)
    placed = request.hardware.gpus or request.hardware.micro_batch_sequences
    plan = Plan(
        target=_scale(request, run, model, settings.tokens),
        recipe=estimates,
        settings=settings,
        sources=source.sources(run) | _FIXED_SOURCES | _given(request),
        caveats=(
            *source.caveats(run, settings.batch_tokens),
            *batch.oversized_batch_caveats(settings.batch_tokens, run.tokens),
            *batch.rounding_caveats(request.batch_tokens, settings.batch_tokens),
            *_size_caveats(request, run),
            *_memory_caveats(request, cost),
        ),
        dimensions=model.dimensions if model and not model.shape else None,
        layout=layout if placed else None,
    )
    loss, served = loss_by_size(run, source.loss_value), request.inference_tokens or 0
    advice = Advice(
        plan=plan,
        laws=opinions(run, settings.batch_tokens),
        sizes=size_options(run.model.active, run.tokens, loss, inference_tokens=served),
        batches=batch.batch_tradeoff(settings.batch_tokens, settings.tokens),
        cost=cost,
        grid=_grid(run, source),
    )
    details = {name: table for name, table in asdict(advice).items() if name != "plan"}
    return replace(advice, plan=plan.replace(details=details))


def _source_and_run(request: Request, model: Architecture | None) -> tuple[Source, RunSize]:
    if request.base_width and not (request.fit and model):
        raise InputError("--base-width is for a --fit of muP runs, and needs the target's --model.")
    published = PublishedLaws(request.law, request.schedule.holds_peak)
    if request.fit is None:
        return published, resolve_run(request, model, published.loss_value)
    if request.law:
        raise InputError("Give --law or --fit, not both: a fit takes the place of the laws.")
    from rungwise.plan.fitted import FittedLaws  # brings in numpy

    fitted = FittedLaws.load(request.fit, published)
    run = resolve_run(request, model, fitted.loss_value)
    fitted.check(request, run)
    return fitted, run


def _recipe(request: Request, run: RunSize, source: Source) -> tuple[Estimates, Recipe]:
    best = source.batch(run)
    if request.batch_tokens:
        ranks = request.hardware.data_parallel
        sequences = batch.chosen_sequences(request.batch_tokens, run.seq_len, ranks)
    else:
        ramp = bool(request.ramp_share)
        sequences = hardware.round_sequences(best.value / run.seq_len, request.hardware, ramp=ramp)
    size = sequences * run.seq_len
    steps = batch.count_steps(run.tokens, size)
    lr = source.lr(run, size)
    decay = source.weight_decay(run, size, lr.value)
    warmup = usual_warmup_steps(run.model.active, size, steps)
    floor = source.final_lr_share(lr.value) if request.schedule.name == "cosine" else 0.0
    settings = Recipe(
        optimizer=source.optimizer,
        parametrization=Parametrization(
            kind="mup" if request.base_width else "standard", base_width=request.base_width
        ),
        lr=lr.value,
        batch_tokens=size,
        steps=steps,
        weight_decay=decay.value,
        beta2=porian_beta2(size),
        schedule=request.schedule.build(steps, warmup_steps=round(warmup), floor=floor),
    )
    chosen = Estimate(value=size, low=min(best.low, size), high=max(best.high, size))
    return Estimates(
        lr=lr, batch_tokens=chosen, weight_decay=decay, loss=source.loss(run)
    ), settings


def _split(
    request: Request, run: RunSize, model: Architecture | None, settings: Recipe
) -> tuple[Recipe, Layout]:
    """The recipe with its ramp, and a layout that divides each of its batches."""
    sequences, ranks = settings.batch_tokens // run.seq_len, request.hardware.data_parallel
    most = hardware.largest_micro_batch(run, model, request.hardware)
    layout = hardware.choose_layout(
        [sequences],
        data_parallel=ranks,
        micro_batch=request.hardware.micro_batch_sequences,
        most=min(most, sequences // ranks // 4) if request.ramp_share else most,
    )
    if request.ramp_share:
        unit = layout.micro_batch_sequences * ranks * run.seq_len
        settings = with_batch_ramp(settings, share=request.ramp_share, unit_tokens=unit)
    return settings, layout


def _scale(request: Request, run: RunSize, model: Architecture | None, tokens: int) -> Scale:
    counts = run.model
    return Scale(
        tokens=tokens,
        seq_len=run.seq_len,
        params=round(counts.params) if request.params or not request.params_non_embedding else None,
        params_non_embedding=round(counts.non_embedding) if model else request.params_non_embedding,
        active_params=round(counts.active) if counts.idle_params else None,
        shape=model.shape if model else None,
    )


def _given(request: Request) -> dict[str, str]:
    chosen = "yours, in tokens per optimizer step; the interval is that of the best batch"
    return {"batch_tokens": chosen} if request.batch_tokens else {}


def _size_caveats(request: Request, run: RunSize) -> list[str]:
    found, ratio = [], run.tokens / run.model.active
    if not run.model.embedding_params:
        found.append(
            "One parameter count stands in for each law's own, with embeddings or without. Below "
            "about 1B that matters: give --model, or --params with --params-non-embedding."
        )
    if not 5 <= ratio <= 1280:
        found.append(
            f"At {ratio:,.3g} tokens per parameter the run is far from those behind the laws of "
            "loss and decay, which have about 20 to 1,280."
        )
    if run.tokens > run.unique_tokens:
        worth = effective_tokens(run.tokens, run.unique_tokens)
        found.append(
            f"The run makes {run.tokens / run.unique_tokens:.3g} passes over the data, worth "
            f"{format_count(worth)} fresh tokens. The law cannot predict harm from repeats, and "
            "the rate and the batch assume fresh data."
        )
    if request.ramp_share:
        found.append(
            "The rate and the decay are those of the full batch. The ramp does not lower them, so "
            "its smaller batches are noisier: watch that part of the run."
        )
    if request.inference_tokens and (request.flops or request.gpu_hours or request.days):
        found.append("The budget pays for training (6ND) and for inference (2N per token).")
    return found


def _memory_caveats(request: Request, cost: hardware.Cost) -> list[str]:
    if cost.fits_in_memory or not request.hardware.gpus:
        return []
    needed = cost.states_gb_per_gpu + (cost.activations_gb_per_gpu or 0)
    return [
        f"Training needs about {math.ceil(needed):,} GB per GPU, more than the "
        f"{request.hardware.gpu} has. Recompute activations, or add GPUs or --model-parallel."
    ]


def _grid(run: RunSize, source: Source) -> Grid:
    shrink = 32 if run.model.active >= 1e9 else 16
    tokens = max(run.tokens / shrink, 40 * run.seq_len)  # ten steps at the largest batch
    small = replace(
        run,
        model=run.model.scaled(max(1 / shrink, 1e3 / run.model.active_non_embedding)),
        tokens=tokens,
    )
    middle = 2 * run.seq_len * max(1, round(source.batch(small).value / run.seq_len / 2))
    middle = min(middle, 2 * run.seq_len * max(1, int(small.tokens / run.seq_len / 40)))
    lr = source.lr(small, middle).value
    decay = source.weight_decay(small, middle, lr).value
    # Each decay follows its cell's batch and rate, so that the third axis is the timescale.
    runs = tuple(
        GridRun(lr * by_lr, round(middle * by_batch), decay * by_decay * by_batch / by_lr)
        for by_batch, by_lr, by_decay in itertools.product((0.5, 1, 2), repeat=3)
    )
    return Grid(
        params=round(small.model.params),
        tokens=round(small.tokens),
        share_of_flops=len(runs) * small.flops / run.flops,
        runs=runs,
    )
