"""The page of `rungwise doctor`: each run's curves, with what was found marked on them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rungwise.core.plan import Plan
from rungwise.health import wording
from rungwise.health.diagnosis import STATUS, Diagnosis
from rungwise.health.findings import Kind
from rungwise.readers.logs.series import Metric, Series
from rungwise.report import style
from rungwise.report.page import Block, Bullets, Figures, Section, Table, write_page

_DRAWN_POINTS = 1000
_MARKED_SPIKES = 200
_PANEL: dict[Kind, Metric] = {"rate": "lr", "clipping": "grad_norm"}
_LABELS: dict[Metric, str] = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm"}


def write_health_report(
    path: str | Path, runs: Sequence[Diagnosis], *, plan: Plan | None = None
) -> None:
    healthy = sum(run.status == "healthy" for run in runs)
    overview = Table(wording.RUN_HEADER, [wording.run_cells(run) for run in runs], numeric=(4, 5))
    sections = [Section("Runs", [overview]), *(_section(run, plan) for run in runs)]
    write_page(path, "Training health", f"Healthy runs: {healthy} of {len(runs)}", sections)


def _section(run: Diagnosis, plan: Plan | None) -> Section:
    blocks: list[Block] = [*wording.sentences(run), Figures([health_figure(run, plan)])]
    if run.spikes:
        rows, caption = wording.spike_rows(run), wording.spikes_caption(run)
        blocks.append(Table(wording.SPIKE_HEADER, rows, caption, numeric=range(6)))
    if run.caveats:
        blocks.append(Bullets(run.caveats))
    return Section(run.log.name, blocks)


@style.figure_style()
def health_figure(run: Diagnosis, plan: Plan | None = None) -> Figure:
    log = run.log
    shown = [metric for metric in _LABELS if metric == "loss" or metric in log.series]
    heights = [2.8, *[1.2] * (len(shown) - 1)]
    figure, axes = style.new_figure(
        (style.WIDE[0], sum(heights) + 0.4), rows=len(shown), sharex=True, height_ratios=heights
    )
    panels = dict(zip(shown, axes, strict=True))
    _draw_loss(panels["loss"], run)
    if "lr" in panels:
        _draw(panels["lr"], log.series["lr"], "logged")
        panels["lr"].yaxis.set_major_formatter(lambda value, _: style.plain_number(value))
        if plan:
            recipe = plan.settings
            steps = np.unique(np.linspace(0, recipe.steps - 1, _DRAWN_POINTS).astype(int))
            rates = [recipe.lr * recipe.lr_factor_at(step) for step in steps.tolist()]
            panels["lr"].plot(steps, rates, "--", color=style.ORANGE, lw=1.2, label="planned")
    if "grad_norm" in panels and len(norms := log.series["grad_norm"].alive()):
        _draw(panels["grad_norm"], norms, "")
        style.log_axis(panels["grad_norm"], "y", "")
    for finding in run.findings:
        if finding.kind != "spikes":
            colour = style.RED if finding.kind == "divergence" else style.ORANGE
            panels[_PANEL.get(finding.kind, "loss")].axvspan(
                finding.step,
                finding.end_step,
                facecolor=(colour, 0.1),
                edgecolor=(colour, 0.5),
                label=STATUS[finding.kind].replace("_", " "),
            )
    for metric, panel in panels.items():
        panel.set_ylabel(_LABELS[metric])
        if labels := panel.get_legend_handles_labels()[1]:
            panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(labels), borderpad=0)
    axes[-1].set_xlabel(log.step_unit)
    axes[-1].xaxis.set_major_formatter(
        ticker.EngFormatter(sep="") if log.last_step < 1e9 else "{x:.3g}"
    )
    return figure


def _draw_loss(axes: Axes, run: Diagnosis) -> None:
    log, curve = run.log, run.log.curve.alive()
    _draw(axes, curve, "training" if log.metric == "loss" else "validation")
    if log.metric == "loss" and "val_loss" in log.series:
        _draw(axes, log.series["val_loss"].alive(), "validation", style.GREEN)
    spikes = run.spikes[:_MARKED_SPIKES]
    peaks = [spike.peak_loss or spike.loss_before for spike in spikes]
    if spikes:
        steps = [spike.peak_step for spike in spikes]
        axes.plot(steps, peaks, "o", color=style.RED, fillstyle="none", label="spike")
    if log.restarts:
        ticks = np.array(log.restarts[:_MARKED_SPIKES])
        edge = axes.get_xaxis_transform()
        axes.plot(ticks, 0 * ticks + 0.02, "|", color=style.MUTED, transform=edge, label="restart")
    if len(curve) > 1 and np.ptp(curve.value):
        # The first plunge would flatten all that follows, and so would a loss in the thousands.
        settled = curve.value[curve.step >= curve.step[0] + 0.02 * np.ptp(curve.step)]
        low = curve.value.min()
        high = min(max(settled.max(), *peaks, 1.01 * low), 3 * max(curve.value[0], low))
        axes.set_ylim(low - 0.08 * (high - low), high + 0.06 * (high - low))


def _draw(axes: Axes, series: Series, label: str, colour: str = style.BLUE) -> None:
    """A long series as its median within its whole range, so that no spike is thinned away."""
    if len(series) <= _DRAWN_POINTS:
        marker = "." if len(series) < 30 else ""
        axes.plot(series.step, series.value, color=colour, lw=1.2, marker=marker, label=label)
        return
    blocks = np.array_split(series.value, _DRAWN_POINTS)
    steps = [block.mean() for block in np.array_split(series.step, _DRAWN_POINTS)]
    low, middle, high = np.array([(b.min(), np.median(b), b.max()) for b in blocks]).T
    axes.fill_between(steps, low, high, color=colour, alpha=0.3, lw=0.6)
    axes.plot(steps, middle, color=colour, lw=1, label=label)
