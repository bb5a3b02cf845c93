"""The baseline's loss law as a price for loss, and each variant's multipliers by it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.estimates import Estimate
from rungwise.core.runs import Floats, RunTable
from rungwise.decide.comparison import HeldOutSize, Level, Variant
from rungwise.decide.fitting import from_draws
from rungwise.decide.multiplier import DRAWS, LARGEST, Pair, log_scales
from rungwise.decide.tuning import Tuned
from rungwise.fit.cells import NO_SPREAD, SAME_LINE, off_span
from rungwise.fit.loss import LossFit, fit_loss
from rungwise.fit.loss.cells import cluster
from rungwise.fit.loss.design import describe_run
from rungwise.fit.loss.surface import USUAL_NOISE

_LEVEL_SPREAD, _TREND_SPREAD = 2.0, 0.15  # priors on ln multiplier, and on its slopes
_DRIFT = 0.03  # of ln multiplier, per e-fold beyond the runs
_SAME_SIZE, _SAME_RATIO = 0.3, 0.6  # runs this close together make one level
_TOKENS_ONLY = np.array([0.0, 1.0])


@dataclass(frozen=True, kw_only=True)
class Yardstick:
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


def loss_law(cells: RunTable) -> LossFit:
    return fit_loss(replace(cells, params=np.exp(log_scales(cells)[:, 0])))


def make_yardstick(
    baseline: str, tuned: Mapping[str, Tuned], target: tuple[float, float] | None, seed: int
) -> tuple[Yardstick, float | None]:
    cells = tuned[baseline].cells
    try:
        law = loss_law(cells)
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
    stick = Yardstick(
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


def measure(variant: Variant, cells: RunTable, stick: Yardstick) -> tuple[Variant, Floats]:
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


def _backtest(cells: RunTable, sizes: tuple[Level, ...], stick: Yardstick) -> HeldOutSize | None:
    if len(sizes) < 3:
        return None
    label = cluster(cells.params, _SAME_SIZE)
    held = label == label.max()
    predicted = stick.trend(cells.take(~held), cells.take(held), stick.growth)[0]
    return HeldOutSize(
        params=sizes[-1].at, predicted=_factor(predicted), measured=sizes[-1].multiplier
    )
