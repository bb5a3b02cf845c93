"""Which variant needs the least compute for equal loss, and whether that can be told from noise."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.decide.fitting import from_draws
from rungwise.decide.multiplier import DRAWS, LARGEST, Pair, log_scales
from rungwise.decide.tuning import Tuned, tuned_cells, tuning_faults
from rungwise.fit.cells import NO_SPREAD, SAME_LINE, off_span
from rungwise.fit.loss import LossFit, fit_loss
from rungwise.fit.loss.cells import cluster
from rungwise.fit.loss.design import describe_run
from rungwise.fit.loss.forms import FORMS
from rungwise.fit.loss.surface import USUAL_NOISE, fit_surface
from rungwise.fit.loss.trust import backtest

FALSE_WINS = 0.05  # the chance that some verdict parts equal variants
MAX_VARIANTS = 30
MAX_CELLS = 100  # per variant
BEND = 0.01  # of the loss, and at least three times the noise
USUAL_BASELINES = ("baseline", "control", "adamw", "adam", "dense", "softmax")
_LEVEL_SPREAD, _TREND_SPREAD = 2.0, 0.15  # priors on ln multiplier, and on its slopes
_DRIFT = 0.03  # of ln multiplier, per e-fold beyond the runs
_SAME_SIZE, _SAME_RATIO = 0.3, 0.6  # runs this close together make one level
_FAR = np.log(20.0)
_TOKENS_ONLY = np.array([0.0, 1.0])


class Level(Record):
    """The multipliers of the runs with one size, or one number of tokens per parameter."""

    at: float
    multiplier: Estimate
    tokens_multiplier: Estimate | None


class HeldOutSize(Record):
    """The multiplier at the largest size, from the smaller ones and from all."""

    params: float
    predicted: Estimate
    measured: Estimate


class Variant(Record):
    """A multiplier above 1 is good: the baseline needs that many times this variant's compute."""

    name: str
    runs: int
    verdict: Literal["baseline", "better", "worse", "undecided"] = "undecided"
    under_tuned: tuple[str, ...]  # the reasons, with the runs to add
    bends: bool = False  # its largest runs leave the trend of the others
    multiplier: Estimate | None = None  # at the target, if the baseline grows in size and tokens
    tokens_multiplier: Estimate | None = None  # the same, if it only trains for longer
    trend: Literal["grows", "fades", "unclear"] = "unclear"  # the multiplier, with compute
    per_tenfold_compute: Estimate | None = None  # the factor on the multiplier
    per_doubled_tokens_per_param: Estimate | None = None  # at equal compute
    by_size: tuple[Level, ...] = ()
    by_tokens_per_param: tuple[Level, ...] = ()
    backtest: HeldOutSize | None = None
    cells: tuple[tuple[float, float, float, float], ...]  # active params, tokens, FLOPs, loss


class Comparison(Record):
    baseline: str
    winner: str | None
    params: float  # of the target, as the baseline counts its active parameters
    tokens: float
    seed_noise: float | None  # of ln L, where seeds were repeated
    variants: tuple[Variant, ...]  # the baseline comes first
    caveats: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Yardstick:
    """What every variant is measured against."""

    cells: RunTable
    law: Floats
    noise: float
    noise_doubt: float
    growth: Floats  # the shares of extra compute that go to size and to tokens
    has_lengths: bool  # whether the law knows what tokens alone do
    target: RunTable
    rng: np.random.Generator

    def draws(self, cells: RunTable, design: Floats, spread: Floats, growth: Floats) -> Floats:
        pair = Pair(
            baseline=self.cells,
            variant=cells,
            law=self.law,
            noise=self.noise,
            noise_doubt=self.noise_doubt,
        )
        return pair.draws(design, spread, growth, self.rng)

    def trend(self, cells: RunTable, at: RunTable, growth: Floats) -> tuple[Floats, Floats]:
        """Draws of ln multiplier averaged over `at`, and of its slopes along the two axes."""
        own, wanted = _axes(cells), _axes(at)
        middle = own.mean(axis=0)
        design = np.column_stack([np.ones(len(own)), own - middle])
        spread = np.array([_LEVEL_SPREAD, _TREND_SPREAD, _TREND_SPREAD])
        draws = self.draws(cells, design, spread, growth)
        place = wanted.mean(axis=0)
        reach = np.linalg.norm(place - np.clip(place, own.min(axis=0), own.max(axis=0)))
        drift = _DRIFT * reach * self.rng.standard_normal(DRAWS)
        return draws @ np.append(1, place - middle) + drift, draws[:, 1:]

    def levels(self, cells: RunTable, values: Floats, tolerance: float) -> tuple[Level, ...]:
        """Per group of `values`, at the middle of its runs."""
        label = cluster(values, tolerance)
        members, compute = np.eye(label.max() + 1)[label], np.log(cells.flops)
        # Each group has its own trend: a shared one that fits it badly would move its level.
        inside = compute - (compute @ members / members.sum(axis=0))[label]
        design = np.hstack([members, members * inside[:, None]])
        spread = np.repeat([_LEVEL_SPREAD, _TREND_SPREAD], members.shape[1])
        both = self.draws(cells, design, spread, self.growth)
        tokens = self.draws(cells, design, spread, _TOKENS_ONLY) if self.has_lengths else None
        return tuple(
            Level(
                at=np.median(values[label == level]),
                multiplier=_factor(both[:, level]),
                tokens_multiplier=None if tokens is None else _factor(tokens[:, level]),
            )
            for level in range(members.shape[1])
        )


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
    stick, seed_noise = _yardstick(baseline, tuned, target, seed)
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
            variant, draws[name] = _measure(variant, cells, stick)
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


def _loss_law(cells: RunTable) -> LossFit:
    return fit_loss(replace(cells, params=np.exp(log_scales(cells)[:, 0])))


def _yardstick(
    baseline: str, tuned: Mapping[str, Tuned], target: tuple[float, float] | None, seed: int
) -> tuple[_Yardstick, float | None]:
    cells = tuned[baseline].cells
    try:
        law = _loss_law(cells)
    except InputError as refusal:
        raise InputError(f"The baseline, {baseline}, has too few runs. {refusal}") from None
    params, tokens = target or (cells.params[0], cells.tokens[0])
    if not (1e3 <= params < 1e20 and 1e3 <= tokens < 1e20):
        raise InputError("The target is out of range. Give plain counts, like 7B and 140B.")
    nearest = np.abs(np.log(cells.params / params)).argmin()
    flops = params * tokens * (cells.flops / (cells.params * cells.tokens))[nearest]
    freedom = sum(own.seed_freedom for own in tuned.values())
    squares = sum(own.seed_squares for own in tuned.values())
    measured = float(np.sqrt(squares / freedom)) if freedom else None
    evidence = sum(own.seeded_models for own in tuned.values())
    scales = log_scales(cells)
    stick = _Yardstick(
        cells=cells,
        law=np.array(law.draws),
        noise=np.sqrt((evidence * (measured or 0) ** 2 + USUAL_NOISE**2) / (evidence + 1)),
        noise_doubt=float(np.sqrt(0.04 + 0.6 / (evidence + 1))),
        growth=_growth(baseline, scales),
        has_lengths=bool(off_span(scales, scales.mean(axis=0) + _TOKENS_ONLY[None])[0] < SAME_LINE),
        target=RunTable.of(params=params, tokens=tokens, flops=[flops]),
        rng=np.random.default_rng(seed),
    )
    return stick, measured


def _growth(baseline: str, scales: Floats) -> Floats:
    """Size and tokens grow alike, unless the ladder is a line: then they grow as it does."""
    even = np.array([0.5, 0.5])
    if off_span(scales, scales.mean(axis=0) + even[None])[0] < 0.01:
        return even
    line = np.linalg.eigh(np.cov(scales.T))[1][:, -1]
    if np.ptp(scales.sum(axis=1)) < 0.5:
        raise InputError(
            f"The runs of {baseline} all cost about the same, so a gap in loss cannot be priced "
            f"in compute. Add {describe_run(*2 * np.exp(scales.mean(axis=0)))}."
        )
    return np.asarray(line / line.sum())


def _axes(cells: RunTable) -> Floats:
    return np.column_stack([np.log(cells.flops), np.log(cells.tokens / cells.params)])


def _factor(log_draws: Floats) -> Estimate:
    return from_draws(np.exp(np.clip(log_draws, -LARGEST, LARGEST)))


def _measure(variant: Variant, cells: RunTable, stick: _Yardstick) -> tuple[Variant, Floats]:
    at_target, slopes = stick.trend(cells, stick.target, stick.growth)
    tokens = stick.trend(cells, stick.target, _TOKENS_ONLY)[0] if stick.has_lengths else None
    spans = np.ptp(_axes(cells), axis=0) > 2 * NO_SPREAD
    by_compute = _factor(slopes[:, 0] * np.log(10)) if spans[0] else None
    clear = by_compute is not None and not by_compute.low <= 1 <= by_compute.high
    by_size = stick.levels(cells, cells.params, _SAME_SIZE)
    measured = variant.replace(
        multiplier=_factor(at_target),
        tokens_multiplier=None if tokens is None else _factor(tokens),
        trend=("grows" if np.median(slopes[:, 0]) > 0 else "fades") if clear else "unclear",
        per_tenfold_compute=by_compute,
        per_doubled_tokens_per_param=_factor(slopes[:, 1] * np.log(2)) if spans[1] else None,
        by_size=by_size,
        by_tokens_per_param=stick.levels(cells, cells.tokens / cells.params, _SAME_RATIO),
        backtest=_backtest(cells, by_size, stick),
    )
    return measured, at_target


def _backtest(cells: RunTable, sizes: tuple[Level, ...], stick: _Yardstick) -> HeldOutSize | None:
    if len(sizes) < 3:
        return None
    label = cluster(cells.params, _SAME_SIZE)
    held = label == label.max()
    predicted = stick.trend(cells.take(~held), cells.take(held), stick.growth)[0]
    return HeldOutSize(
        params=sizes[-1].at, predicted=_factor(predicted), measured=sizes[-1].multiplier
    )


def _bend(name: str, cells: RunTable, noise: float) -> list[str]:
    try:
        held_out = _loss_law(cells).backtest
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
    stick: _Yardstick,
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
