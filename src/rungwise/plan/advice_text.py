"""The tables behind a plan, for the terminal, the notebook and the page alike."""

from typing import TYPE_CHECKING

from rungwise.core.counts import format_count
from rungwise.core.display import Part

if TYPE_CHECKING:
    from rungwise.plan.advice import Advice, Grid


def laws_table(advice: "Advice") -> Part:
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
    return Part("The published laws", header, rows)


def sizes_table(advice: "Advice") -> Part:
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
    return Part("Other sizes", header, rows)


def batches_table(advice: "Advice") -> Part:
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
    return Part(title, ("batch", "steps", "tokens", "FLOPs"), rows)


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def hardware_table(advice: "Advice") -> Part:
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
    return Part("Hardware", ("item", "estimate"), rows)


def grid_table(grid: "Grid") -> Part:
    decays: dict[tuple[int, float], list[str]] = {}
    for run in grid.runs:
        decays.setdefault((run.batch_tokens, run.lr), []).append(f"{run.weight_decay:.3g}")
    rows = [(f"{batch:,}", f"{lr:.3g}", ", ".join(cell)) for (batch, lr), cell in decays.items()]
    title = (
        f"To confirm: {len(grid.runs)} runs of {format_count(grid.params)} parameters on "
        f"{format_count(grid.tokens)} tokens, {grid.share_of_flops:.0%} of the FLOPs. "
        "The middle one should win"
    )
    return Part(title, ("batch, tokens", "rate", "weight decays"), rows)
