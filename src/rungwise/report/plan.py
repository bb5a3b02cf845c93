"""The page of `rungwise plan --report`."""

from pathlib import Path

from matplotlib.figure import Figure

from rungwise.core import plan_text
from rungwise.core.counts import format_count
from rungwise.core.display import Part
from rungwise.plan import advice_text as tables
from rungwise.plan.advice import Advice
from rungwise.report.page import (
    Block,
    Bullets,
    Figures,
    Highlight,
    Highlights,
    Section,
    Table,
    write_page,
)
from rungwise.report.schedule import schedule_figure
from rungwise.report.style import (
    BLUE,
    MUTED,
    ORANGE,
    PALETTE,
    figure_style,
    log_axis,
    new_figure,
    plain_number,
)

_OTHERS = [colour for colour in PALETTE if colour != ORANGE]


def write_plan_report(path: str | Path, advice: Advice) -> None:
    plan = advice.plan
    recipe: list[Block] = [_highlights(advice), *map(_table, plan_text.settings_parts(plan))]
    laws_caption = "Each law's rate at its own batch. The dotted line is the square-root rule."
    sections = [
        Section("Recipe", [*recipe, Figures([schedule_figure(plan.settings)])]),
        Section("Caveats", [Bullets(plan.caveats)]),
        Section(
            "Rate and batch",
            [
                Figures([_laws_figure(advice), _tradeoff_figure(advice)], laws_caption),
                _table(tables.laws_table(advice)),
                _table(tables.batches_table(advice)),
            ],
        ),
        Section("Size", [Figures([_sizes_figure(advice)]), _table(tables.sizes_table(advice))]),
        Section("Time, cost and memory", [_table(tables.hardware_table(advice))]),
        Section("How to confirm it", [_table(tables.grid_table(advice.grid))]),
        Section("Sources", [Bullets([f"{name}: {text}" for name, text in plan.sources.items()])]),
    ]
    write_page(path, "Training plan", plan_text.describe_target(plan), sections)


def _table(table: Part) -> Table:
    return Table(table.header, table.rows, caption=table.text)


def _highlights(advice: Advice) -> Highlights:
    settings, estimates = advice.plan.settings, advice.plan.recipe
    batches = plan_text.interval_text(estimates.batch_tokens, count=True)
    decays = plan_text.interval_text(estimates.weight_decay)
    return Highlights(
        [
            Highlight("Peak rate", f"{settings.lr:.3g}", plan_text.interval_text(estimates.lr)),
            Highlight("Batch, tokens", format_count(settings.batch_tokens), batches),
            Highlight("Weight decay", f"{settings.weight_decay:.3g}", decays),
            Highlight("Steps", format_count(settings.steps), settings.schedule.kind),
        ]
    )


@figure_style()
def _laws_figure(advice: Advice) -> Figure:
    figure, (axes,) = new_figure()
    lr, batch = advice.plan.recipe.lr, advice.plan.recipe.batch_tokens
    if lr and batch:
        span = [batch.low, batch.high]
        axes.fill_between(span, lr.low, lr.high, color=ORANGE, alpha=0.1, linewidth=0)
        axes.plot(span, [lr.value * (end / batch.value) ** 0.5 for end in span], ":", color=MUTED)
        axes.plot(batch.value, lr.value, "*", color=ORANGE, markersize=15, label="this plan")
    for law, colour in zip(advice.laws, _OTHERS, strict=False):
        if law.lr:
            axes.plot(law.batch_tokens, law.lr, "o", color=colour, label=law.name)
        else:
            axes.axvline(law.batch_tokens, color=colour, linewidth=0.8, label=law.name)
    axes.set_title("The laws, and the plan's intervals")
    log_axis(axes, "x", "batch, tokens", format_count)
    log_axis(axes, "y", "peak rate")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@figure_style()
def _tradeoff_figure(advice: Advice) -> Figure:
    figure, (axes,) = new_figure()
    options = advice.batches.options
    axes.plot([o.steps for o in options], [o.tokens for o in options], "o-", color=BLUE)
    for option in options:
        point = (option.steps, option.tokens)
        if option.batch_tokens == advice.plan.settings.batch_tokens:
            axes.plot(*point, "*", color=ORANGE, markersize=15)
        label = format_count(option.batch_tokens)
        axes.annotate(label, point, xytext=(4, 5), textcoords="offset points", fontsize=8)
    axes.set_title("Batches that reach the same loss")
    log_axis(axes, "x", "steps", format_count)
    log_axis(axes, "y", "tokens", format_count)
    axes.margins(0.12)
    return figure


@figure_style()
def _sizes_figure(advice: Advice) -> Figure:
    figure, (axes,) = new_figure((8.4, 2.8))
    for size, colour in zip(advice.sizes, [ORANGE, *_OTHERS], strict=False):
        label = f"{size.name} (loss {size.loss:.3f})"
        axes.plot(size.params, size.lifetime_flops, "o", color=colour, markersize=7, label=label)
    served = any(size.lifetime_flops > size.training_flops for size in advice.sizes)
    axes.set_title("What each size costs")
    log_axis(axes, "x", "active parameters", format_count)
    log_axis(axes, "y", "FLOPs, with inference" if served else "training FLOPs", plain_number)
    axes.margins(0.12)
    figure.legend(loc="outside right center")
    return figure
