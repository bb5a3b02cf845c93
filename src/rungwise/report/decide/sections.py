"""One section per question: its answer first, then the figures, the detail and the caveats."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from rungwise.core.display import Part
from rungwise.decide import summary
from rungwise.decide.comparison import Comparison
from rungwise.decide.curve import CurveFit, PredictedCurve
from rungwise.decide.decay import DecayAdvice, DecayNow
from rungwise.decide.downstream import Forecast
from rungwise.decide.sparsity import SparsityAdvice
from rungwise.decide.sparsity_law import SparsityLaw
from rungwise.report.decide import figures
from rungwise.report.page import Block, Bullets, Figures, Section, Table

MOST_TASK_FIGURES = 12


def comparison_section(found: Comparison) -> Section:
    drawn = Figures(
        [figures.ladders(found), *figures.multipliers(found)],
        f"Each variant at its best settings. Above 1, it beats {found.baseline}. "
        "Bars are 90% intervals.",
    )
    return _section("Variants", summary.comparison_summary(found), drawn, found.caveats)


def curve_section(
    fit: CurveFit,
    predicted: PredictedCurve | None = None,
    advice: DecayAdvice | None = None,
    now: DecayNow | None = None,
) -> Section:
    shown: list[Figure] = [figures.curves(fit, predicted)]
    shown += [figures.decays(advice)] if advice else []
    drawn = Figures(shown, "Dots are measured, lines are the law, and the band is a 90% interval.")
    caveats = (*fit.caveats, *(predicted.caveats if predicted else ()))
    return _section("Schedule", summary.curve_summary(fit, predicted, advice, now), drawn, caveats)


def sparsity_section(law: SparsityLaw, advice: SparsityAdvice) -> Section:
    drawn = Figures(
        [figures.sparse_runs(law), figures.sparse_options(advice)],
        "Left: the runs and the law, at each size's longest length. Right: within the limits.",
    )
    return _section("Sparsity", summary.sparsity_summary(advice), drawn, advice.caveats)


def downstream_section(forecast: Forecast) -> Section:
    tasks = [task for task in forecast.tasks if task.runs][:MOST_TASK_FIGURES]
    drawn = Figures(
        [figures.task_sigmoid(task, len(tasks)) for task in tasks],
        "Blue: the runs. Orange: the target, with 90% intervals; it also draws on the validation "
        "loss, so it may lie off the line. Dashed: chance.",
    )
    return _section("Downstream", summary.downstream_summary(forecast), drawn, forecast.caveats)


def _section(title: str, parts: Sequence[Part], drawn: Figures, caveats: Sequence[str]) -> Section:
    blocks: list[Block] = []
    for number, part in enumerate(parts):
        blocks += [part.text, Table(part.header, part.rows)] if part.rows else [part.text]
        blocks += [drawn] * (number == 0)
    return Section(title, [*blocks, "Caveats:", Bullets(caveats)] if caveats else blocks)
