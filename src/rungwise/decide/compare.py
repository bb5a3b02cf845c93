"""Which variant needs the least compute for equal loss, and whether that can be told from noise."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.decide.comparison import Comparison, Variant
from rungwise.decide.multiplier import DRAWS, log_scales
from rungwise.decide.tuning import Tuned, tuned_cells, tuning_faults
from rungwise.decide.yardstick import (
    Yardstick,
    loss_law,
    make_yardstick,
    measure,
)
from rungwise.fit.loss.design import describe_run
from rungwise.fit.loss.forms import FORMS
from rungwise.fit.loss.surface import fit_surface
from rungwise.fit.loss.trust import backtest

__all__ = ["Comparison", "compare_variants"]

FALSE_WINS = 0.05  # the chance that some verdict parts equal variants
MAX_VARIANTS = 30
MAX_CELLS = 100  # per variant
BEND = 0.01  # of the loss, and at least three times the noise
USUAL_BASELINES = ("baseline", "control", "adamw", "adam", "dense", "softmax")
_FAR = np.log(20.0)


def compare_variants(
    tables: Mapping[str, RunTable],
    *,
    baseline: str | None = None,
    target: tuple[float, float] | None = None,
    seed: int = 0,
) -> Comparison:
    """Compare at a `target` of (active parameters, tokens), or at the baseline's largest run."""
    baseline = _choose_baseline(tables, baseline)
    tuned = {name: _tuned(name, tables[name]) for name in (baseline, *tables)}
    stick, seed_noise = make_yardstick(baseline, tuned, target, seed)
    variants, draws, caveats = [], {}, []
    for name, own in tuned.items():
        cells = own.cells
        bend = _bend(name, cells, stick.noise)
        variant = Variant(
            name=name,
            runs=own.runs,
            under_tuned=tuple(tuning_faults(name, tuned)),
            bends=bool(bend),
            cells=np.column_stack([cells.params, cells.tokens, cells.flops, cells.loss]).tolist(),
        )
        if name == baseline:
            variant, draws[name] = variant.replace(verdict="baseline"), np.zeros(DRAWS)
        else:
            variant, draws[name] = measure(variant, cells, stick)
        caveats += [*_tuning_caveats(variant, own), *bend]
        variants.append(variant)
    judged, winner = _judge(variants, draws)
    return Comparison(
        baseline=baseline,
        winner=winner,
        params=stick.target.params[0],
        tokens=stick.target.tokens[0],
        seed_noise=seed_noise,
        variants=judged,
        caveats=(*caveats, *_general_caveats(tuned, judged, stick, seed_noise)),
    )


def _choose_baseline(tables: Mapping[str, RunTable], baseline: str | None) -> str:
    if not 2 <= len(tables) <= MAX_VARIANTS:
        raise InputError(
            f"A comparison takes 2 to {MAX_VARIANTS} variants, and the runs hold {len(tables)}. "
            "Give a folder for each, or name the column that tells them apart with --by."
        )
    folded = {name.casefold(): name for name in tables}
    if baseline is None:
        return next(
            (folded[name] for name in USUAL_BASELINES if name in folded), next(iter(tables))
        )
    if baseline not in tables and baseline.casefold() not in folded:
        raise InputError(f"No variant is named {baseline!r}. Choose from: {', '.join(tables)}.")
    return baseline if baseline in tables else folded[baseline.casefold()]


def _tuned(name: str, table: RunTable) -> Tuned:
    if not np.isfinite(table.loss).any():
        raise InputError(f"No run of {name} finished. Add runs at a lower rate, or leave it out.")
    tuned = tuned_cells(table)
    rows = np.unique(np.linspace(0, len(tuned.cells) - 1, MAX_CELLS).round().astype(np.int64))
    return replace(tuned, cells=tuned.cells.take(rows))


def _bend(name: str, cells: RunTable, noise: float) -> list[str]:
    try:
        held_out = loss_law(cells).backtest
    except InputError:
        return []
    # On short runs the prior's floor is in doubt, and a miss that either floor explains is no bend.
    form, rng = FORMS["default"], np.random.default_rng(0)
    sized = replace(cells, params=np.exp(log_scales(cells)[:, 0]))
    ordinary, _ = backtest(sized, lambda kept: fit_surface(kept, form, rng), form.drift)
    if not held_out or not ordinary:
        return []
    misses = [
        np.mean([run.measured / run.predicted - 1 for run in runs[-3:]])
        for runs in (held_out, ordinary)
    ]
    if abs(error := float(np.median([0, *misses]))) < max(BEND, 3 * noise):
        return []
    return [
        f"The largest runs of {name} bend away: they end {abs(error):.1%} "
        f"{'above' if error > 0 else 'below'} the trend of its smaller ones. Check their tuning, "
        f"and add {describe_run(2 * cells.params[0], cells.tokens[0])} before you extrapolate."
    ]


def _judge(
    variants: list[Variant], draws: Mapping[str, Floats]
) -> tuple[tuple[Variant, ...], str | None]:
    """Nothing beats an under-tuned variant: its best runs are yet to be made."""
    doubt = FALSE_WINS / 2 / (len(variants) - 1)

    def beats(one: Variant, other: Variant) -> bool:
        return not other.under_tuned and bool(np.mean(draws[one.name] <= draws[other.name]) < doubt)

    base, *others = variants
    judged = (
        one.replace(verdict="better" if beats(one, base) else "worse")
        if beats(one, base) or beats(base, one)
        else one
        for one in others
    )
    winners = (a.name for a in variants if all(beats(a, b) for b in variants if b is not a))
    return (base, *judged), next(winners, None)


def _tuning_caveats(variant: Variant, tuned: Tuned) -> list[str]:
    if variant.under_tuned:
        reasons = " ".join(variant.under_tuned)
        return [f"{variant.name} is under-tuned, so no winner is declared against it. {reasons}"]
    if needed := [run for runs in tuned.open_edges.values() for run in runs]:
        return [
            f"A few best runs of {variant.name} lie at the edge of the settings tried. "
            f"Add {'; '.join(needed[:2])}."
        ]
    return []


def _general_caveats(
    tuned: Mapping[str, Tuned],
    variants: tuple[Variant, ...],
    stick: Yardstick,
    seed_noise: float | None,
) -> list[str]:
    caveats, largest = [], describe_run(stick.cells.params[0], stick.cells.tokens[0])
    if not any(own.swept for own in tuned.values()):
        caveats.append(
            "No variant varies its settings, so tuning cannot be checked: each run is taken as "
            "tuned. Add half and twice the learning rate for each variant."
        )
    if seed_noise is None:
        caveats.append(
            "No run is repeated under another `seed`, so noise is judged from the scatter alone."
        )
    if not stick.has_lengths:
        caveats.append(
            "The baseline has one length per size, so there is no multiplier in tokens alone. "
            f"Add {describe_run(stick.cells.params[-1], 4 * stick.cells.tokens[-1])}."
        )
    if (reach := stick.target.flops[0] / min(own.cells.flops.max() for own in tuned.values())) > 10:
        caveats.append(f"The target costs {reach:,.0f} times the largest run of a variant.")
    if far := [v.name for v in variants if v.multiplier and abs(np.log(v.multiplier.value)) > _FAR]:
        caveats.append(
            f"The losses of {', '.join(far)} lie far from the baseline's, so the multiplier is "
            "rough, and is cut off at 1,000. Check that all share a tokenizer and a validation set."
        )
    close = [v.name for v in variants if v.verdict == "undecided" and not v.under_tuned]
    if close and not variants[0].under_tuned:
        caveats.append(
            f"At the target, noise may explain the gap between {variants[0].name} and "
            f"{', '.join(close)}. Add seeds of each at {largest}, or a larger size."
        )
    return caveats
