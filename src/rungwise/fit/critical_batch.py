"""The critical batch size, from the tokens that each batch needs to reach one loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rungwise.core.estimates import Estimate
from rungwise.core.records import Record
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.cells import SAME_LENGTH, SAME_SIZE, best_cells, cluster
from rungwise.fit.loss.surface import DRAWS
from rungwise.fit.loss.trust import NORMAL_QUANTILE, draw_variance, log_normal

CONVENTION = (
    "McCandlish et al. 2018: at equal loss, tokens = least_tokens x (1 + batch / critical batch). "
    "At the critical batch a run takes twice the least tokens and twice the fewest steps."
)
FEWEST_BATCHES = 3
LEAST_EXTRA_TOKENS = 1.15  # unless the largest batch costs this much, the bend is not seen
SAME_LOSS = 1e-3
BLOWN_UP = 1.5  # times the median loss of the size
_LOSS_LEVELS = 9
_MOST_SIZES = 20
_USUAL_SCATTER = 0.05  # of ln tokens about the curve; counts as one residual
_EXPONENT_DOUBT = 0.05
_LOG_CRITICAL_GRID = np.linspace(-7, 4, 441)  # about the largest batch


class EqualLoss(Record):
    """The trade between steps and tokens, for one model size at one loss."""

    params: float
    loss: float
    least_tokens: float
    batch_tokens: Estimate


class CriticalBatch(Record):
    """The critical batch in tokens, as measured, and as a power of the least tokens."""

    batch_tokens: Estimate  # for a run of `least_tokens`, amid those measured
    least_tokens: float
    exponent: Estimate | None  # None where the losses measured are too close together
    measured: tuple[EqualLoss, ...]
    convention: str = CONVENTION
    caveats: tuple[str, ...] = ()

    def predict(self, least_tokens: float) -> Estimate | None:
        """The critical batch of a run that would need this many tokens at a small batch."""
        reach = np.log(least_tokens / self.least_tokens)
        if self.exponent is None:
            return self.batch_tokens if abs(reach) < np.log(2) else None
        level_sd = np.log(self.batch_tokens.high / self.batch_tokens.value) / NORMAL_QUANTILE
        slope_sd = (self.exponent.high - self.exponent.value) / NORMAL_QUANTILE
        log_batch = np.log(self.batch_tokens.value) + self.exponent.value * reach
        return log_normal(log_batch, level_sd**2 + (slope_sd * reach) ** 2)


@dataclass(frozen=True)
class _Level:
    params: float
    loss: float
    batches: Floats
    log_tokens: Floats
    series: NDArray[np.int64]  # which (size, batch) each point was read from

    def fit(self, shifts: Floats) -> tuple[Floats, Floats, Floats]:
        """Per row of shifts to ln tokens: ln critical batch, ln least tokens, squared error."""
        candidates = np.log(self.batches.max()) + _LOG_CRITICAL_GRID
        extra = np.log1p(self.batches / np.exp(candidates)[:, None])
        least = (self.log_tokens + shifts[:, self.series])[:, None, :] - extra
        errors = least.var(axis=2) * len(self.batches)
        rows, best = np.arange(len(shifts)), errors.argmin(axis=1)
        return candidates[best], least[rows, best].mean(axis=1), errors[rows, best]


def fit_critical_batch(table: RunTable, *, seed: int = 0) -> CriticalBatch | None:
    """None unless three batches reach one loss at one size, the largest at a clear cost."""
    runs = table.take(np.isfinite(table.loss) & (table.batch_tokens > 0))
    cells = best_cells(runs, runs.batch_tokens)
    levels = list(_levels(cells))
    if not levels:
        return None
    rng = np.random.default_rng(seed)
    none = np.zeros((1, max(level.series.max() for level in levels) + 1))
    squares = sum(level.fit(none)[2][0] for level in levels) + _USUAL_SCATTER**2
    spare = sum(len(level.batches) - 2 for level in levels) + 1
    # Every level read from the runs of one size and batch moves with them.
    shifts = np.sqrt(squares / spare) * rng.standard_normal((DRAWS, none.size))
    fits = np.array([level.fit(np.vstack([none, shifts]))[:2] for level in levels])
    log_critical, log_least = fits[:, 0].T, fits[:, 1, 0]
    variances = draw_variance(log_critical) + 0.01**2
    measured = tuple(
        EqualLoss(
            params=level.params,
            loss=level.loss,
            least_tokens=np.exp(least),
            batch_tokens=log_normal(critical, variance),
        )
        for level, least, critical, variance in zip(
            levels, log_least, log_critical[0], variances, strict=True
        )
    )
    pivot, batch_tokens, exponent = _power_law(log_least, log_critical, variances, rng)
    return CriticalBatch(
        batch_tokens=batch_tokens,
        least_tokens=np.exp(pivot),
        exponent=exponent,
        measured=measured,
        caveats=_caveats(runs, cells, exponent),
    )


def _power_law(
    log_least: Floats, log_critical: Floats, variances: Floats, rng: np.random.Generator
) -> tuple[float, Estimate, Estimate | None]:
    weights = 1 / (variances + np.median(variances))
    pivot = float(np.average(log_least, weights=weights))
    has_slope = len(log_least) >= 3 and np.ptp(log_least) > np.log(2)
    basis = np.vander(log_least - pivot, 1 + has_slope, increasing=True)
    solver = np.linalg.solve(basis.T * weights @ basis, basis.T * weights)
    residuals = log_critical[0] - basis @ solver @ log_critical[0]
    misfit = residuals * rng.standard_normal(log_critical.shape)
    misfit[0] = 0
    lines = (log_critical + misfit) @ solver.T
    spread = draw_variance(lines)
    level = log_normal(lines[0, 0], spread[0] + np.average(residuals**2, weights=weights))
    if not has_slope:
        return pivot, level, None
    slope, margin = lines[0, 1], NORMAL_QUANTILE * np.sqrt(spread[1] + _EXPONENT_DOUBT**2)
    return pivot, level, Estimate(value=slope, low=slope - margin, high=slope + margin)


def _levels(cells: RunTable) -> Iterator[_Level]:
    size, batch = cluster(cells.params, SAME_SIZE), cluster(cells.batch_tokens, SAME_LENGTH)
    series = np.unique(size * (batch.max(initial=0) + 1) + batch, return_inverse=True)[1]
    for label in np.argsort(-np.bincount(size), kind="stable")[:_MOST_SIZES]:
        sound = (size == label) & (cells.loss < BLOWN_UP * np.median(cells.loss[size == label]))
        runs, labels = cells.take(sound), series[sound]
        members = np.unique(labels)
        curves = [runs.take(labels == member) for member in members]
        batches = np.array([curve.batch_tokens[0] for curve in curves])
        losses = np.quantile(runs.loss, np.linspace(0.1, 0.9, _LOSS_LEVELS), method="nearest")
        losses = losses[np.unique(cluster(losses, 2 * SAME_LOSS), return_index=True)[1]]
        floor = _straightening_floor(best_cells(runs))
        needed = np.array([_log_tokens_to_reach(curve, losses, floor) for curve in curves])
        for loss, log_tokens in zip(losses, needed.T, strict=True):
            reached = np.flatnonzero(np.isfinite(log_tokens))
            # Below the best batch more tokens are needed again, which this trade does not describe.
            rising = reached[log_tokens[reached].argmin() :] if reached.size else reached
            if len(rising) >= FEWEST_BATCHES and _shows_the_bend(
                batches[rising], log_tokens[rising]
            ):
                yield _Level(
                    runs.params[0], loss, batches[rising], log_tokens[rising], members[rising]
                )


def _shows_the_bend(batches: Floats, log_tokens: Floats) -> bool:
    """Whether larger batches both cost tokens and still save steps."""
    extra_tokens = log_tokens[-1] - log_tokens[0]
    steps_saved = np.log(batches[-1] / batches[0]) - extra_tokens
    return bool(min(extra_tokens, steps_saved) > np.log(LEAST_EXTRA_TOKENS))


def _straightening_floor(best: RunTable) -> float:
    """The E that makes ln(loss - E) most nearly a line in ln tokens, for fair interpolation."""
    floors = best.loss.min() * np.linspace(0, 0.98, 50)
    if len(best) < 3:
        return float(floors[40])
    heights = np.log(best.loss - floors[:, None])
    squares = np.polyfit(np.log(best.tokens), heights.T, 1, full=True)[1]
    return float(floors[(squares / (heights.var(axis=1) + 1e-30)).argmin()])


def _log_tokens_to_reach(curve: RunTable, losses: Floats, floor: float) -> Floats:
    """Interpolated between this batch's runs; NaN beyond them."""
    order = np.argsort(curve.tokens)
    falling = order[curve.loss[order] <= np.minimum.accumulate(curve.loss[order])][::-1]
    known = curve.loss[falling]
    within = (losses > known[0] * (1 - SAME_LOSS)) & (losses < known[-1] * (1 + SAME_LOSS))
    found = np.interp(np.log(losses - floor), np.log(known - floor), np.log(curve.tokens[falling]))
    return np.where(within, found, np.nan)


def _caveats(runs: RunTable, cells: RunTable, exponent: Estimate | None) -> tuple[str, ...]:
    caveats = []
    if len(runs) < 2 * len(cells):
        caveats.append(
            "Most batch sizes have one run per length. Unless each had its own best learning "
            "rate, the critical batch is understated."
        )
    if exponent is None:
        caveats.append(
            "The critical batch grows with the length of a run, and is known here at one length "
            "only. Repeat the batch sizes on four times the tokens."
        )
    return tuple(caveats)
