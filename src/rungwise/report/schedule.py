"""Pictures of a schedule, and of branches off one trunk."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.files import drafting
from rungwise.core.plan_text import describe_schedule
from rungwise.core.recipe import Recipe
from rungwise.core.schedules import between, sample_steps
from rungwise.plan.branches import BranchPrice
from rungwise.report.page import Figures, Section, write_page
from rungwise.report.style import BLUE, FAINT, ORANGE, WIDE, figure_style, new_figure, plain_number

_POINTS = 100


def _count_axis(axes: Axes, label: str) -> None:
    axes.set(xlabel=label, xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_formatter(lambda value, _: format_count(value))


@figure_style()
def schedule_figure(recipe: Recipe) -> Figure:
    figure, panels = new_figure(WIDE, columns=2 if recipe.batch_ramp else 1)
    steps = sample_steps(recipe.schedule, recipe.steps, _POINTS)
    panels[0].plot(steps, [recipe.lr * recipe.lr_factor_at(step) for step in steps], color=ORANGE)
    panels[0].set(title=describe_schedule(recipe), ylabel="learning rate")
    panels[0].yaxis.set_major_formatter(lambda value, _: plain_number(value))
    if recipe.batch_ramp:
        edges = [0]
        for stage in recipe.batch_ramp:
            edges.append(edges[-1] + stage.steps)
        sizes = [recipe.batch_tokens_at(step) for step in edges]
        panels[1].stairs(sizes, [*edges, recipe.steps], baseline=None, color=ORANGE, linewidth=1.6)
        panels[1].set(title="batch ramp", ylabel="tokens per step")
        panels[1].yaxis.set_major_formatter(lambda value, _: format_count(value))
    for axes in panels:
        _count_axis(axes, "step")
    return figure


@figure_style()
def branches_figure(price: BranchPrice) -> Figure:
    figure, (axes,) = new_figure(WIDE)
    progress = [point / _POINTS for point in range(_POINTS + 1)]
    cosine = [between(1, 0, share, "cosine") for share in progress]
    for end, fork in zip(price.horizons, price.forks, strict=True):
        (separate,) = axes.plot([end * share for share in progress], cosine, color=FAINT)
        (branch,) = axes.plot([fork, end], [1, 0], color=ORANGE)
    (trunk,) = axes.plot([0, price.forks[-1]], [1, 1], color=BLUE)
    labels = ("trunk, trained once", "decay branches", "separate cosine runs")
    figure.legend([trunk, branch, separate], labels, loc="outside lower center", ncols=3)
    costs = f"{format_count(price.branched)} tokens against {format_count(price.separate)}"
    axes.set(title=f"{costs}: {price.saved_share:.0%} saved", ylabel="rate / peak rate")
    _count_axis(axes, "tokens")
    return figure


def save_figure(figure: Figure, path: str | Path) -> None:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind == "html":
        write_page(path, "Schedule", "", [Section("Learning rate", [Figures([figure])])])
    elif kind in ("png", "svg", "pdf"):
        with drafting(Path(path)) as draft:
            figure.savefig(draft, format=kind)
    else:
        raise InputError(f"Cannot draw to {path}. Name a .png, .svg, .pdf or .html file.")
