"""What only a sweep's report says: its verdict, noise scales, settings and cost."""

from collections.abc import Sequence

from rungwise.core.counts import format_count
from rungwise.core.estimates import Estimate
from rungwise.core.plan import Plan
from rungwise.core.plan_text import describe_schedule, groups_table
from rungwise.core.recipe import OPTIMIZER_NAMES
from rungwise.fit.result import Fit
from rungwise.report.findings import interval
from rungwise.report.page import Block, Highlight, Highlights, Table
from rungwise.report.scene import QUANTITIES
from rungwise.report.style import plain_number
from rungwise.report.training import TARGET, NoiseScale, Spend


def verdict(predicted: Estimate | None, measured: float) -> Highlight:
    value = QUANTITIES["loss"].show(measured)
    if predicted is None:
        return Highlight("Measured loss", value)
    inside, error = predicted.low <= measured <= predicted.high, measured / predicted.value - 1
    side = "above" if error > 0 else "below"
    detail = f"{abs(error):.1%} {side}, {'inside' if inside else 'outside'} the interval"
    return Highlight("Measured loss", value, detail, "good" if inside else "bad")


def noise_scales(fit: Fit, measured: Sequence[NoiseScale]) -> list[Block]:
    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "not given"
        return f"{format_count(estimate.value)} ({interval('batch_tokens', estimate)})"

    critical = fit.critical_batch
    rows = [
        [
            run.label,
            format_count(run.tokens),
            cell(run.batch_tokens),
            cell(critical.predict(run.tokens) if critical else None),
        ]
        for run in measured
    ]
    caption = (
        "Two measures, in tokens, of the batch past which more parallelism is wasted. The noise "
        "scale comes from the gradients in the second half of each rung's best run, and ignores "
        "the optimizer, so expect them to agree only in their order of magnitude."
    )
    header = ["", "Tokens", "Gradient noise scale", "Critical batch, from the runs"]
    return [Table(header, rows, caption, (1, 2, 3))] if rows else []


def settings_tables(plan: Plan) -> list[Block]:
    """What the recipe assumes, beside its estimated numbers."""
    settings, shape, rows = plan.settings, plan.target.shape, []
    schedule, rule = settings.schedule, settings.parametrization
    if shape:
        options = ", QK norm" * shape.qk_norm + ", tied embeddings" * shape.tied_embeddings
        if shape.experts > 1:
            options += f", {shape.top_k} of {shape.experts} experts, {shape.shared_experts} shared"
        options += f", {shape.attention_pattern} attention" * bool(shape.linear_layers)
        model = (
            f"width {shape.width:,}, depth {shape.depth}, {shape.heads} heads of {shape.head_size} "
            f"({shape.kv_heads} KV), MLP {shape.mlp_width:,}, vocabulary {shape.vocab:,}{options}"
        )
        rows.append(["Model", f"{model}; {format_count(shape.params)} parameters in all"])
    sequences = settings.batch_tokens // plan.target.seq_len
    length = (
        f"{settings.steps:,} steps of {sequences:,} sequences of {plan.target.seq_len:,} tokens"
    )
    optimizer = (
        f"{OPTIMIZER_NAMES[settings.optimizer]}, weight decay {settings.weight_decay:.3g}, "
        f"betas {settings.beta1:g} and "
        f"{settings.beta2:g}, epsilon {settings.epsilon:g}, clipping at {settings.clip_norm:g}"
    )
    if settings.optimizer == "muon":
        optimizer += f", {settings.muon_scaling} scaling"
    if settings.qk_clip:
        optimizer += f", QK-clip at {settings.qk_clip:g}"
    base = f", base width {rule.base_width}" if rule.base_width else ""
    base += f", initial standard deviation {settings.init_std:.3g}" if settings.init_std else ""
    rows += [
        ["Length", length],
        [
            "Schedule",
            f"{schedule.warmup_steps:,} warm-up steps, then {describe_schedule(settings)}",
        ],
        ["Optimizer", optimizer + f", z-loss {settings.z_loss:g}" * bool(settings.z_loss)],
        ["Parametrization", rule.kind.replace("mup", "muP") + base],
    ]
    tables: list[Block] = [Table(["Part", "Held fixed or derived"], rows)]
    if rule.kind != "standard":
        title, header, groups, _ = groups_table(plan)
        tables.append(
            Table([name.capitalize() for name in header], groups, f"{title}.", range(1, 5))
        )
    return tables


def compute_spent(spend: Sequence[Spend], plan: Plan) -> list[Block]:
    ladder = [part for part in spend if part.label != TARGET]
    flops, cards = sum(part.flops for part in ladder), []
    if flops:
        shape, trials = plan.target.shape, sum(part.trials for part in ladder)
        cards.append(Highlight("The ladder", plain_number(flops), f"FLOPs, for {trials:,} runs"))
        if shape:
            times = flops / (shape.flops_per_token(plan.target.seq_len) * plan.target.tokens)
            cards.append(
                Highlight("Against the target", f"{times:.3g}x", "the FLOPs of its one run")
            )
        saved = 1 - flops / sum(part.flops_from_scratch for part in ladder)
        cards.append(
            Highlight("Saved by shared trunks", f"{saved:.0%}", "against training each run anew")
        )
    rows = [
        [
            part.label,
            f"{part.trials:,}",
            f"{part.diverged:,}",
            *map(plain_number, (part.flops, part.flops_from_scratch)),
            _duration(part.seconds),
            part.note,
        ]
        for part in spend
    ]
    header = ["", "Runs", "Diverged", "FLOPs", "From scratch", "Worker time", "Note"]
    return [Highlights(cards), Table(header, rows, numeric=range(1, 6))] if rows else []


def _duration(seconds: float) -> str:
    """
    >>> _duration(42.3), _duration(600), _duration(9000)
    ('42 s', '10 min', '2.5 h')
    """
    if seconds < 180:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
