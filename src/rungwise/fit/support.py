"""Which questions about a target the fitted cells can answer, and the runs that would help."""

from dataclasses import dataclass

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.runs import Floats
from rungwise.fit.cells import (
    AXES,
    AXIS_WORDS,
    BATCH,
    DECAY,
    LR,
    NO_SPREAD,
    SAME_LINE,
    Swept,
    off_span,
)
from rungwise.fit.optima import OptimaLaw, describe_missing
from rungwise.fit.regressions import PUBLISHED_METHODS

SMALLEST_COUNT = 1000
LARGEST_COUNT = 1e20
FAR_PAST_EDGE = np.log(2)
FAR_REACH = 10.0
EDGES_LISTED = 3
POOR_FIT = 0.015
LARGEST_SEED_NOISE = 0.003


@dataclass(frozen=True)
class Support:
    answers: Swept
    fallback_batch_tokens: float | None  # for the rate, where the best batch is not known
    caveats: tuple[str, ...]


def require_target(params: float, tokens: float) -> None:
    for name, count in (("parameters", params), ("tokens", tokens)):
        if not SMALLEST_COUNT <= count < LARGEST_COUNT:
            raise InputError(
                f"A target of {format_count(count)} {name} is out of range. Give the plain "
                "count, like 7B or 7e9."
            )


def assess(law: OptimaLaw, params: float, tokens: float) -> Support:
    answers, caveats = list(law.swept), []
    may_lean = law.prior != "none" and law.method not in PUBLISHED_METHODS
    gaps: dict[tuple[str, str], list[str]] = {}
    for axis in np.flatnonzero(law.swept):
        varied = [getattr(cell, AXES[axis]) is not None for cell in law.cells]
        if gap := _gap(law.scales[varied], np.log([params, tokens])):
            answers[axis] = may_lean and any(varied)
            gaps.setdefault(gap, []).append(AXIS_WORDS[axis])
        if law.overshoot[axis] > FAR_PAST_EDGE:
            answers[axis] = False
            caveats.append(
                f"No {AXIS_WORDS[axis]} is given: in every cell the loss is still falling at the "
                "edge of those tried."
            )
    for (cause, remedy), words in gaps.items():
        outcome = "the step to the target rests on the prior alone" if may_lean else "none is given"
        caveats.append(f"The runs that vary the {_listed(words)} {cause}, so {outcome}. {remedy}")
    fallback = None
    if law.swept[BATCH] and not answers[BATCH]:
        fallback = max(law.cells, key=lambda cell: cell.params * cell.tokens).best_batch_tokens
    if law.swept[LR] and not answers[LR] and answers[DECAY]:
        answers[DECAY] = False
        caveats.append("No weight decay is given, since the best one depends on the rate.")
    if any(answers):
        caveats += _reach(law, params, tokens)
    return Support((answers[LR], answers[BATCH], answers[DECAY]), fallback, tuple(caveats))


def table_caveats(law: OptimaLaw, runs: int) -> list[str]:
    """What holds for every target."""
    caveats = [_not_swept(law, axis) for axis in range(3) if not law.swept[axis]]
    noise = min(law.noise, LARGEST_SEED_NOISE)
    edges = [
        (cell, run)
        for cell in law.cells
        for run in cell.missing
        if run.gain is None or run.gain > noise or run.setting != AXES[DECAY]
    ]  # towards no decay at all the loss levels off, and is never bracketed
    edges.sort(key=lambda edge: -edge[0].params * edge[0].tokens)
    for axis in np.flatnonzero(law.unbracketed):
        caveats.append(
            f"No cell brackets its best {AXIS_WORDS[axis]}: each is at the edge of those tried, "
            f"and the optimum may be well {'above' if law.unbracketed[axis] > 0 else 'below'} it."
        )
    caveats += [describe_missing(*edge) for edge in edges[:EDGES_LISTED]]
    if more := len(edges[EDGES_LISTED:]):
        caveats.append(f"Optima at an edge in smaller cells: {more} more.")
    if (used := sum(cell.runs for cell in law.cells)) < runs:
        caveats.append(
            f"The optima rest on {used:,} of the {runs:,} runs. Left out are runs that are alone "
            "at their size and length, runs that lack a setting, and the surplus of a large table."
        )
    if law.noise > POOR_FIT:
        caveats.append(
            f"Runs with like settings differ by {law.noise:.1%} in loss, which hides the optima. "
            "Check that they differ in nothing else, such as data, optimizer or schedule."
        )
    if not law.backtests:
        caveats.append(
            "The optima could not be tested on held-out runs: that takes three sizes or three "
            "lengths. Their intervals assume that power laws hold as well as they usually do."
        )
    return caveats


def _not_swept(law: OptimaLaw, axis: int) -> str:
    word = AXIS_WORDS[axis]
    caveat = f"No {word} is given: no runs of one size and length vary it on its own."
    if axis == BATCH and any(cell.best_batch_tokens for cell in law.cells):
        caveat += " The other settings hold at the batch that the table's runs would use there."
    if axis == DECAY and law.fixed_weight_decay is not None:
        caveat += f" The other settings hold at the table's {law.fixed_weight_decay:g}."
    return f"{caveat} To learn it, repeat the best runs at half and at twice their {word}."


def _gap(scales: Floats, target: Floats) -> tuple[str, str] | None:
    """Why these cells cannot reach the target, and what to add. None if they can."""
    if not len(scales):
        return "did not finish", "Repeat them at a lower rate."
    if off_span(scales, target[None])[0] < SAME_LINE:
        return None
    middle = scales.mean(axis=0)
    params, tokens = np.exp(scales[np.argmin(scales.sum(axis=1))])
    missed = (np.ptp(scales, axis=0) < 1.5 * NO_SPREAD) & (np.abs(target - middle) > NO_SPREAD)
    factors = np.where(missed, 2.0, 1.0) if missed.any() else (1.0, 4.0)
    remedy = (
        f"Add a sweep at {format_count(params * factors[0])} parameters and "
        f"{format_count(tokens * factors[1])} tokens."
    )
    if missed.all():
        return "have one model size and one length", remedy.replace("a sweep at", "sweeps up to")
    if missed.any():
        return f"have one {'model size' if missed[0] else 'length'}, and not the target's", remedy
    return "grow N and D together, as at one D/N ratio, which cannot separate the two", remedy


def _reach(law: OptimaLaw, params: float, tokens: float) -> list[str]:
    smallest, largest = np.exp(law.scales.min(axis=0)), np.exp(law.scales.max(axis=0))
    reaches = []
    for value, low, high, word in zip(
        (params, tokens), smallest, largest, ("parameters", "tokens"), strict=True
    ):
        if value > FAR_REACH * high:
            reaches.append(f"{value / high:,.0f}x the {word} of the largest swept run")
        if value < low / FAR_REACH:
            reaches.append(f"1/{low / value:,.0f} of the {word} of the smallest swept run")
    advice = "The intervals grow with that reach. Confirm the settings at a scale in between."
    return [f"The target has {_listed(reaches)}. {advice}"] if reaches else []


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
