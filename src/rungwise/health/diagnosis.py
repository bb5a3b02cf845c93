"""A run's status, what led to it, and what to do."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rungwise.core.display import Part, Shown
from rungwise.core.errors import InputError
from rungwise.core.plan import Plan
from rungwise.health.findings import Finding, Kind, Spike
from rungwise.health.optimizer import find_clipping, find_stray_rate
from rungwise.health.spikes import FEWEST_POINTS, Rise, find_rises, without_rises
from rungwise.health.trends import find_plateau, find_rebounds
from rungwise.health.wording import diagnosis_parts
from rungwise.readers.logs import ending
from rungwise.readers.logs.files import read_logs
from rungwise.readers.logs.series import RunLog, Series

# PaLM (Chowdhery et al. 2022, section 5.1) went back 100 steps and skipped 200 to 500 batches.
ROLLBACK_STEPS, SKIPPED_BATCHES = 100, (200, 500)
RECURRING_SPIKES = 3
STATUS: dict[Kind, str] = {  # the gravest first
    "divergence": "diverged",
    "spikes": "spiky",
    "rate": "off_plan",
    "rebounds": "periodic",
    "plateau": "plateau",
    "clipping": "clipped",
    "cut_short": "cut_short",
}


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Shown):
    log: RunLog
    spikes: tuple[Spike, ...]
    findings: tuple[Finding, ...]
    caveats: tuple[str, ...]

    @property
    def status(self) -> str:
        if self.findings:
            return STATUS[self.findings[0].kind]
        return "healthy" if len(self.log.curve) >= FEWEST_POINTS else "too_short"

    @property
    def last_loss(self) -> float | None:
        """Of the metric that was judged. None after a divergence."""
        if self.status == "diverged":
            return None
        return ending.final_training_loss(self.log) or float(self.log.curve.value[-1])

    def summary(self) -> dict[str, Any]:
        log, validation = self.log, ending.final_validation_loss(self.log)
        return {
            "name": log.name,
            "status": self.status,
            "spikes": [asdict(spike) for spike in self.spikes],
            "findings": [asdict(finding) for finding in self.findings],
            "format": log.format,
            "sources": list(log.sources),
            "metric": log.metric,
            "step_unit": log.step_unit,
            "points": len(log.curve),
            "first_step": round(log.curve.step[0]),
            "last_step": round(log.curve.step[-1]),
            "restarts": [round(step) for step in log.restarts],
            "finished": log.finished,
            "last_loss": self.last_loss,
            "final_validation_loss": validation if validation and validation < np.inf else None,
            "caveats": list(self.caveats),
        }

    def parts(self) -> list[Part]:
        return diagnosis_parts([self])


def diagnose_logs(
    *paths: str | Path,
    plan: Plan | None = None,
    clip_norm: float | None = None,
    loss: str | None = None,
    separate: bool = False,
) -> list[Diagnosis]:
    """One diagnosis per run in these files and folders. `read_logs` explains the options."""
    if clip_norm is not None and not 0 <= clip_norm < np.inf:
        raise InputError(f"--clip-norm is {clip_norm}. Give the threshold, or 0 for no clipping.")
    logs = read_logs(*paths, loss=loss, separate=separate)
    return [diagnose(log, plan=plan, clip_norm=clip_norm) for log in logs]


def diagnose(log: RunLog, *, plan: Plan | None = None, clip_norm: float | None = None) -> Diagnosis:
    divergence = ending.find_divergence(log)
    until = divergence.step if divergence else np.inf
    before = {metric: s.take(s.step < until) for metric, s in log.series.items()}
    curve = before[log.metric].alive()
    rises = find_rises(curve)
    spikes, rebounds, plateau = _spikes_and_trends(log, curve, rises, before.get("lr"))
    spikes = sorted([*spikes, *_gaps(log, before[log.metric])], key=lambda spike: spike.step)
    thresholds = clip_norm, log.clip_norm, plan.settings.clip_norm if plan else None
    threshold = next((norm for norm in thresholds if norm is not None), None)
    norms, rates = before.get("grad_norm"), _rates_by_step(log)
    findings = (
        _divergence(log, divergence) if divergence else None,
        _spikes(spikes) if spikes else None,
        find_stray_rate(rates, plan.settings) if plan and rates else None,
        rebounds,
        plateau,
        find_clipping(norms, threshold) if norms else None,
        None if divergence else _cut_short(log),
    )
    shifts = [
        f"The loss moves up by {rise.height:.2g} at {curve.step[rise.start]:,.0f} and stays on "
        "that course, as after a change of data. If none was planned, check the loader."
        for rise in rises
        if rise.is_shift and not rebounds
    ]
    return Diagnosis(
        log=log,
        spikes=tuple(spikes),
        findings=tuple(finding for finding in findings if finding),
        caveats=(*log.caveats, *shifts[:5], *_caveats(log, plan, diverged=bool(divergence))),
    )


def _spikes_and_trends(
    log: RunLog, curve: Series, rises: list[Rise], rates: Series | None
) -> tuple[list[Spike], Finding | None, Finding | None]:
    spikes = [rise for rise in rises if not rise.is_shift]
    mild = [rise for rise in spikes if rise.height < ending.LARGE_RISE * rise.level]
    calm = without_rises(curve, rises)
    rebounds = find_rebounds(without_rises(curve, list(set(spikes) - set(mild))))
    if rebounds and rebounds.period and mild:
        spikes = list(set(spikes) - _rebounds_among(mild, curve, rebounds.period))
    plateau = None if rebounds else find_plateau(calm, rates)
    return [_spike(log, curve, rise) for rise in spikes], rebounds, plateau


def _rebounds_among(rises: list[Rise], curve: Series, period: float) -> set[Rise]:
    """Those that are no more than the top of a cycle. Narrow ones in most cycles stay spikes."""
    lengths = [curve.step[rise.end - 1] - curve.step[rise.start] for rise in rises]
    if np.median(lengths) < period / 10 and len(rises) > np.ptp(curve.step) / period / 2:
        return set()

    def top_of_cycle_before(rise: Rise) -> float:
        start, stop = np.searchsorted(curve.step, curve.step[rise.start] - period * np.r_[1.5, 0.5])
        return float(curve.value[start:stop].max(initial=0))

    return {rise for rise in rises if top_of_cycle_before(rise) > rise.level + rise.height / 2}


def _remedy(log: RunLog, last_good: float, onset: float, peak: float) -> tuple[int, int]:
    """Where to roll back to, and up to where to skip. A sparse log hides when the trouble began."""
    unit = log.units_per_step
    rollback = max(min(onset - ROLLBACK_STEPS * unit, last_good), 0)
    fewest, most = (rollback + batches * unit for batches in SKIPPED_BATCHES)
    return round(rollback), round(max(min(max(fewest, peak + unit), most), onset + unit))


def _spike(log: RunLog, curve: Series, rise: Rise) -> Spike:
    peak = rise.start + int(curve.value[rise.start : rise.end].argmax())
    last_good, onset, peak_step = curve.step[[max(rise.start - 1, 0), rise.start, peak]]
    rollback, skip_until = _remedy(log, last_good, onset, peak_step)
    return Spike(
        step=round(onset),
        peak_step=round(peak_step),
        recovered_step=round(curve.step[rise.end]) if rise.end < len(curve) else None,
        loss_before=rise.level,
        peak_loss=float(curve.value[peak]) if np.isfinite(curve.value[peak]) else None,
        rollback_step=rollback,
        skip_until_step=skip_until,
    )


def _gaps(log: RunLog, curve: Series) -> list[Spike]:
    """Stretches without a finite loss. Those at the start are only a loss scaler settling."""
    edges = np.diff(np.isfinite(curve.value).astype(np.int8), append=1)
    starts, ends = np.flatnonzero(edges < 0) + 1, np.flatnonzero(edges > 0) + 1
    return [
        _spike(log, curve, Rise(int(start), int(end), float(curve.value[start - 1]), np.inf))
        for start, end in zip(starts, ends[len(ends) - len(starts) :], strict=True)
    ]


def _spikes(spikes: list[Spike]) -> Finding:
    worst = max(spikes, key=lambda spike: (spike.peak_loss or np.inf) - spike.loss_before)
    peak = "a value that is not finite" if worst.peak_loss is None else f"{worst.peak_loss:.4g}"
    count = "One spike" if len(spikes) == 1 else f"{len(spikes):,} spikes, the worst"
    target = worst if spikes[-1].recovered_step is not None else spikes[-1]
    advice = (
        "The log ends inside a spike. Unless the loss comes back soon, "
        if target.recovered_step is None
        else "The loss came back. Only if validation has suffered, "
    ) + (
        f"resume from a checkpoint at or before {target.rollback_step:,} and skip the data from "
        f"there to {target.skip_until_step:,}."
    )
    if len(spikes) >= RECURRING_SPIKES:
        advice += " Since spikes recur, lower the rate, or add QK-norm or a z-loss."
    return Finding(
        kind="spikes",
        step=spikes[0].step,
        end_step=spikes[-1].recovered_step or spikes[-1].peak_step,
        evidence=f"{count} at {worst.step:,}, from {worst.loss_before:.4g} to {peak}.",
        advice=advice,
    )


def _divergence(log: RunLog, divergence: ending.Divergence) -> Finding:
    last_good = log.curve.step[log.curve.step < divergence.step].max(initial=0)
    rollback, skip_until = _remedy(log, last_good, divergence.step, divergence.step)
    advice = (
        f"Stop the run. Resume from a checkpoint at or before {rollback:,} and skip the data from "
        f"there to {skip_until:,}. If it diverges again, halve the rate."
        if rollback
        else "Stop the run. Start again with half the rate or a longer warm-up."
    )
    if log.metric == "val_loss":
        advice += " Only validation is logged: if the training loss still falls, it is overfitting."
    return Finding(
        kind="divergence",
        step=round(divergence.step),
        end_step=round(log.last_step),
        evidence=f"Diverged at {divergence.step:,.0f}. {divergence.evidence}",
        advice=advice,
    )


def _cut_short(log: RunLog) -> Finding | None:
    if not log.longest_peer or log.reaches(0.9 * log.longest_peer):
        return None
    return Finding(
        kind="cut_short",
        step=round(log.last_step),
        end_step=round(log.longest_peer),
        evidence=f"It ends at {log.last_step:,.0f}, and the chart at {log.longest_peer:,.0f}.",
        advice="Unless it was meant to be shorter, do not take its last loss for a final one.",
    )


def _rates_by_step(log: RunLog) -> Series | None:
    """The logged rates, unless the log counts something other than steps."""
    return log.series.get("lr") if log.step_unit != "tokens" and log.units_per_step == 1 else None


def _caveats(log: RunLog, plan: Plan | None, *, diverged: bool) -> list[str]:
    caveats = []
    if len(log.sources) > 1:
        caveats.append(
            f"{len(log.sources)} files or columns are joined as one run. If they are separate "
            "runs, pass --separate."
        )
    if log.finished is False and log.planned_steps and not diverged:
        caveats.append(
            f"The log ends at {log.last_step:,.0f} of {log.planned_steps:,.0f} steps: the run is "
            "still going, or it was stopped."
        )
    spacing = np.ptp(log.curve.step) / max(len(log.curve) - 1, 1) / log.units_per_step
    if spacing > 20:
        caveats.append(f"With a point every {spacing:,.0f} steps, a short spike can go unseen.")
    if plan and not _rates_by_step(log):
        caveats.append("The log has no rate by optimizer step, so none is compared with the plan.")
    elif plan and log.last_step > plan.settings.steps:
        caveats.append(f"The log goes on past the plan's {plan.settings.steps:,} steps.")
    return caveats
