"""A plan's tables as text, for the terminal and the page alike. Imports nothing heavy."""

from collections.abc import Sequence
from typing import NamedTuple

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate
from rungwise.core.plan import Plan
from rungwise.core.recipe import OPTIMIZER_NAMES, Recipe
from rungwise.core.schedules import phases
from rungwise.plan.advice import Advice, Grid


class TextTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def describe_target(plan: Plan) -> str:
    target = plan.target
    counts = {
        "parameters": target.params,
        "without embeddings": target.params_non_embedding,
        "active": target.active_params,
        "tokens": target.tokens,
    }
    parts = [f"{format_count(count)} {name}" for name, count in counts.items() if count]
    return f"{', '.join(parts)}, sequences of {target.seq_len:,}"


def describe_schedule(recipe: Recipe) -> str:
    schedule = recipe.schedule
    final = f"{recipe.lr * recipe.lr_factor_at(recipe.steps):.3g}"
    if schedule.kind == "wsd":
        return f"wsd, {schedule.decay_curve} to {final} over {schedule.decay_steps:,} steps"
    return "constant" if schedule.kind == "constant" else f"{schedule.kind} to {final}"


def interval_text(estimate: Estimate | None, *, count: bool = False) -> str:
    show = format_count if count else "{:.3g}".format
    return f"{show(estimate.low)} to {show(estimate.high)}" if estimate else ""


def recipe_table(plan: Plan) -> TextTable:
    settings, estimates = plan.settings, plan.recipe
    batch = (
        f"{settings.batch_tokens:,} ({settings.batch_tokens // plan.target.seq_len:,} sequences)"
    )
    rows = [
        ("peak rate", f"{settings.lr:.4g}", interval_text(estimates.lr)),
        ("batch, tokens", batch, interval_text(estimates.batch_tokens, count=True)),
        ("weight decay", f"{settings.weight_decay:.3g}", interval_text(estimates.weight_decay)),
        ("betas", f"{settings.beta1:.6g}, {settings.beta2:.6g}", ""),
        ("epsilon", f"{settings.epsilon:.3g}", ""),
        ("clip norm", f"{settings.clip_norm:g}", ""),
        ("steps", f"{settings.steps:,}, of which {settings.schedule.warmup_steps:,} warm up", ""),
        ("schedule", describe_schedule(settings), ""),
    ]
    if settings.qk_clip:
        rows.append(("QK-clip", f"attention logits up to {settings.qk_clip:g}", ""))
    for stage in settings.batch_ramp:
        rows.append(("batch ramp", f"{stage.batch_tokens:,} tokens for {stage.steps:,} steps", ""))
    if estimates.loss:
        rows.append(("loss", f"{estimates.loss.value:.4g}", interval_text(estimates.loss)))
    title = f"Recipe ({OPTIMIZER_NAMES[settings.optimizer]})"
    return TextTable(title, ("setting", "value", "90% interval"), rows)


def phase_table(recipe: Recipe) -> TextTable:
    rows = [
        (
            f"{phase.first_step:,} to {phase.end_step:,}",
            f"{recipe.lr * phase.start:.4g}",
            f"{recipe.lr * phase.end:.4g}",
            "constant" if phase.start == phase.end else phase.curve,
        )
        for phase in phases(recipe.schedule, recipe.steps)
    ]
    return TextTable("Phases", ("steps", "from rate", "to rate", "curve"), rows)


def laws_table(advice: Advice) -> TextTable:
    rows = [
        (
            law.name,
            f"{law.lr:.3g}" if law.lr else "-",
            format_count(law.batch_tokens),
            f"{law.lr_at_plan_batch:.3g}" if law.lr_at_plan_batch else "-",
            law.reach,
        )
        for law in advice.laws
    ]
    header = ("law", "its rate", "its batch", "rate at this batch", "this run against its data")
    return TextTable("The published laws", header, rows)


def sizes_table(advice: Advice) -> TextTable:
    served = any(size.lifetime_flops > size.training_flops for size in advice.sizes)
    rows = [
        (
            size.name,
            format_count(size.params),
            format_count(size.tokens),
            f"{size.training_flops:.3g}",
            f"{size.loss:.3f}",
            *[f"{size.lifetime_flops:.3g}"] * served,
        )
        for size in advice.sizes
    ]
    counted = "active" if advice.plan.target.active_params else "parameters"
    header = ("size", counted, "tokens", "6ND FLOPs", "loss", *["with inference"] * served)
    return TextTable("Other sizes", header, rows)


def batches_table(advice: Advice) -> TextTable:
    settings = advice.plan.settings
    rows = [
        (
            format_count(option.batch_tokens),
            format_count(option.steps),
            format_count(option.tokens),
            "this plan"
            if option.batch_tokens == settings.batch_tokens
            else f"{option.tokens / settings.tokens - 1:+.0%}",
        )
        for option in advice.batches.options
    ]
    critical = format_count(advice.batches.critical_batch_tokens)
    title = f"Steps against tokens, to the same loss (critical batch: {critical} tokens)"
    return TextTable(title, ("batch", "steps", "tokens", "FLOPs"), rows)


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def hardware_table(advice: Advice) -> TextTable:
    cost, plan = advice.cost, advice.plan
    rows = [("GPU-hours", f"{_amount(cost.gpu_hours)} ({cost.basis})")]
    if layout := plan.layout:
        micro, ranks = layout.micro_batch_sequences, layout.data_parallel
        rounds = plan.settings.batch_tokens // (plan.target.seq_len * micro * ranks)
        rows.append(
            ("batch", f"micro-batch {micro} x accumulation {rounds} x {ranks:,} data-parallel")
        )
        step = f"{cost.seconds_per_step:.3g} s per step"
        rows.append(("time", f"{_amount(cost.hours)} hours on {cost.gpus:,} GPUs, {step}"))
    if cost.price:
        rows.append(("cost", _amount(cost.price)))
    where = "per GPU, fully sharded" if cost.gpus > 1 else "in all"
    rows.append(("training states", f"{_amount(cost.states_gb_per_gpu)} GB {where}"))
    if cost.activations_gb_per_gpu:
        rows.append(("activations", f"about {_amount(cost.activations_gb_per_gpu)} GB per GPU"))
    rows.append(("bf16 weights", f"{_amount(cost.weights_gb)} GB"))
    cache = cost.kv_cache_bytes_per_token
    rows.append(("KV cache", f"{cache:,} bytes per token in bf16" if cache else "needs --model"))
    return TextTable("Hardware", ("item", "estimate"), rows)


def grid_table(grid: Grid) -> TextTable:
    decays: dict[tuple[int, float], list[str]] = {}
    for run in grid.runs:
        decays.setdefault((run.batch_tokens, run.lr), []).append(f"{run.weight_decay:.3g}")
    rows = [(f"{batch:,}", f"{lr:.3g}", ", ".join(cell)) for (batch, lr), cell in decays.items()]
    title = (
        f"To confirm: {len(grid.runs)} runs of {format_count(grid.params)} parameters on "
        f"{format_count(grid.tokens)} tokens, {grid.share_of_flops:.0%} of the FLOPs. "
        "The middle one should win"
    )
    return TextTable(title, ("batch, tokens", "rate", "weight decays"), rows)


def advice_tables(advice: Advice) -> list[TextTable]:
    return [
        recipe_table(advice.plan),
        *[groups_table(advice.plan)] * (advice.plan.settings.parametrization.kind != "standard"),
        laws_table(advice),
        sizes_table(advice),
        batches_table(advice),
        hardware_table(advice),
        grid_table(advice.grid),
    ]


def groups_table(plan: Plan) -> TextTable:
    """What each kind of parameter gets at the target's size."""
    settings, scaling = plan.settings, plan.scaling()
    rows = [
        (
            role.replace("_", " "),
            f"{settings.lr * factors.lr:.4g}",
            f"{settings.weight_decay * factors.weight_decay:.4g}",
            f"{settings.epsilon * factors.epsilon:.3g}",
            f"{settings.init_std * factors.init_std:.4g}"
            if settings.init_std and "gain" not in role
            else "-",
        )
        for role, factors in scaling.groups.items()
    ]
    title = (
        f"At the target's size: logits x {scaling.logit_multiplier:.4g}, residual branches x "
        f"{scaling.branch_multiplier:.4g}, attention scale {scaling.attention_scale:.4g}"
    )
    return TextTable(title, ("group", "peak rate", "weight decay", "epsilon", "init std"), rows)
