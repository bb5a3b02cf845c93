"""A plan in words and tables, for the terminal, the notebook and the page alike."""

from typing import TYPE_CHECKING

from rungwise.core.counts import format_count
from rungwise.core.display import Part, listed
from rungwise.core.estimates import Estimate
from rungwise.core.recipe import OPTIMIZER_NAMES, Recipe
from rungwise.core.schedules import phases

if TYPE_CHECKING:
    from rungwise.core.plan import Plan


def describe_target(plan: "Plan") -> str:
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


def recipe_table(plan: "Plan") -> Part:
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
    return Part(title, ("setting", "value", "90% interval"), rows)


def phase_table(recipe: Recipe) -> Part:
    rows = [
        (
            f"{phase.first_step:,} to {phase.end_step:,}",
            f"{recipe.lr * phase.start:.4g}",
            f"{recipe.lr * phase.end:.4g}",
            "constant" if phase.start == phase.end else phase.curve,
        )
        for phase in phases(recipe.schedule, recipe.steps)
    ]
    return Part("Phases", ("steps", "from rate", "to rate", "curve"), rows)


def groups_table(plan: "Plan") -> Part:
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
    return Part(title, ("group", "peak rate", "weight decay", "epsilon", "init std"), rows)


def settings_parts(plan: "Plan") -> list[Part]:
    scaled = plan.settings.parametrization.kind != "standard"
    sized = scaled and (plan.target.shape or plan.dimensions)
    return [recipe_table(plan), *([groups_table(plan)] if sized else [])]


def notes_parts(plan: "Plan") -> list[Part]:
    sources = (f"{name}: {text}" for name, text in plan.sources.items())
    return [*listed("Sources", sources), *listed("Caveats", plan.caveats)]
