"""A diagnosis in words, the same on the terminal, in a notebook and on the page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rungwise.core.display import Part, listed

if TYPE_CHECKING:
    from rungwise.health.diagnosis import Diagnosis

RUN_HEADER = ("run", "status", "range", "last loss", "spikes", "restarts")
SPIKE_HEADER = ("spike at", "loss before", "peak", "back at", "roll back to", "skip data until")
SPIKES_LISTED = 10


def diagnosis_parts(runs: Sequence[Diagnosis]) -> list[Part]:
    parts = [Part("", RUN_HEADER, [run_cells(run) for run in runs])]
    for run in runs:
        parts += listed(f"{run.log.name}:", [*sentences(run), *run.caveats])
        if run.spikes:
            parts.append(Part(spikes_caption(run), SPIKE_HEADER, spike_rows(run)))
    return parts


def run_cells(run: Diagnosis) -> tuple[str, ...]:
    log, kind = run.log, " (validation)" * (run.log.metric == "val_loss")
    return (
        log.name,
        run.status.replace("_", " "),
        f"{log.curve.step[0]:,.0f} to {log.curve.step[-1]:,.0f} {log.step_unit}",
        "none" if run.last_loss is None else f"{run.last_loss:.4g}{kind}",
        f"{len(run.spikes):,}",
        f"{len(log.restarts):,}",
    )


def sentences(run: Diagnosis) -> list[str]:
    return [f"{finding.evidence} {finding.advice}" for finding in run.findings]


def spikes_caption(run: Diagnosis) -> str:
    some = f"The {SPIKES_LISTED} highest spikes" if len(run.spikes) > SPIKES_LISTED else "Spikes"
    return f"{some}, in {run.log.step_unit}"


def spike_rows(run: Diagnosis) -> list[tuple[str, ...]]:
    highest = sorted(run.spikes, key=lambda s: s.loss_before - (s.peak_loss or math.inf))
    return [
        (
            f"{spike.step:,}",
            f"{spike.loss_before:.4g}",
            "not finite" if spike.peak_loss is None else f"{spike.peak_loss:.4g}",
            "not yet" if spike.recovered_step is None else f"{spike.recovered_step:,}",
            f"{spike.rollback_step:,}",
            f"{spike.skip_until_step:,}",
        )
        for spike in sorted(highest[:SPIKES_LISTED], key=lambda spike: spike.step)
    ]
