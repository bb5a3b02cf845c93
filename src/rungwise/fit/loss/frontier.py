"""The best model size per budget, read off the runs: Chinchilla's approaches 1 and 2."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.loss.cells import SAME_SIZE, best_rows, cluster
from rungwise.fit.loss.design import FEWEST_CELLS, Design, describe_run
from rungwise.fit.loss.surface import DRAWS

SAME_BUDGET = 0.1
FEWEST_SIZES = 3
_ENVELOPE_BUDGETS = 400
_PARABOLA_RISE = 0.02  # the walls are lopsided beyond this rise of ln L
_FEWEST_FOR_A_PARABOLA = 5


@dataclass(frozen=True)
class Frontier:
    """ln N = intercept + exponent x ln C, as the fit and then its draws."""

    lines: Floats  # [fit or draw, (intercept, exponent)]
    optima: RunTable  # per budget, the size on the fitted line and the least loss
    unbracketed: int  # budgets whose best size was the smallest or largest tried


def fit_frontier(cells: RunTable, approach: str, rng: np.random.Generator) -> Frontier:
    optima = _envelope(cells) if approach == "envelope" else _parabolas(cells)
    found = [optimum for optimum in optima if optimum is not None]
    if len(found) < FEWEST_CELLS:
        params, tokens = Design(cells).largest
        raise InputError(
            f"The {approach} approach needs {FEWEST_CELLS} budgets whose best size lies between a "
            f"smaller and a larger one, and these runs give {len(found)}. Add runs such as "
            f"{describe_run(params * 2, tokens / 2)} and {describe_run(params / 2, tokens * 2)}, "
            "and likewise at smaller budgets, or use the default loss law."
        )
    log_flops, log_params, log_loss = np.array(found).T
    basis = np.column_stack([np.ones(len(found)), log_flops])
    solver = np.linalg.pinv(basis)
    fitted = basis @ solver @ log_params
    spare = len(found) - 2
    scatter = np.sqrt(((log_params - fitted) ** 2).sum() / rng.chisquare(spare, (DRAWS, 1)))
    redrawn = fitted + scatter * rng.standard_normal((DRAWS, len(found)))
    on_line = RunTable.of(
        params=np.exp(fitted), tokens=np.exp(log_flops - fitted) / 6, loss=np.exp(log_loss)
    )
    return Frontier(np.vstack([fitted, redrawn]) @ solver.T, on_line, len(optima) - len(found))


def _curves(cells: RunTable, log_budgets: Floats) -> tuple[Floats, Floats]:
    """Each size's ln N, and its ln L at each budget; NaN where it was not trained that long."""
    size = cluster(cells.params, SAME_SIZE)
    log_params, losses = [], []
    for label in range(size.max() + 1):
        runs = cells.take(np.flatnonzero(size == label)[np.argsort(cells.tokens[size == label])])
        log_flops = np.log(6 * runs.params * runs.tokens)
        log_params.append(np.log(runs.params).mean())
        losses.append(np.interp(log_budgets, log_flops, np.log(runs.loss), np.nan, np.nan))
    return np.array(log_params), np.array(losses)


def _budget_range(cells: RunTable, count: int) -> Floats:
    log_flops = np.log(6 * cells.params * cells.tokens)
    return np.linspace(log_flops.min(), log_flops.max(), count)


def _envelope(cells: RunTable) -> list[Floats | None]:
    """One point per size, amid the budgets at which it beats a smaller and a larger size."""
    budgets = _budget_range(cells, _ENVELOPE_BUDGETS)
    log_params, losses = _curves(cells, budgets)
    wins: dict[int, list[tuple[float, float, float]]] = {}
    for budget, column in zip(budgets, losses.T, strict=True):
        tried = np.flatnonzero(np.isfinite(column))
        if len(tried) >= FEWEST_SIZES and tried[0] < (best := np.nanargmin(column)) < tried[-1]:
            wins.setdefault(int(best), []).append((budget, log_params[best], column[best]))
    return [np.mean(points, axis=0) for points in wins.values()]


def _parabolas(cells: RunTable) -> list[Floats | None]:
    slices = list(_trained_slices(cells))
    if 2 * sum(points.shape[1] for points in slices) < len(cells):
        slices = list(_interpolated_slices(cells))
    return [_vertex(*points) for points in slices]


def _trained_slices(cells: RunTable) -> Iterator[Floats]:
    """(ln 6ND, ln N, ln L) of the runs that share a budget, by the table's own FLOP count."""
    budget = cluster(cells.flops, SAME_BUDGET)
    for label in np.flatnonzero(np.bincount(budget) >= FEWEST_SIZES):
        runs = cells.take(budget == label)
        yield np.log([6 * runs.params * runs.tokens, runs.params, runs.loss])


def _interpolated_slices(cells: RunTable) -> Iterator[Floats]:
    """The same for a grid of sizes and lengths, at budgets about a factor of two apart."""
    doublings = np.ptp(np.log2(cells.params * cells.tokens))
    budgets = _budget_range(cells, round(doublings) + 1)
    log_params, losses = _curves(cells, budgets)
    for budget, column in zip(budgets, losses.T, strict=True):
        if (tried := np.isfinite(column)).sum() >= FEWEST_SIZES:
            yield np.array([np.full(tried.sum(), budget), log_params[tried], column[tried]])


def _vertex(log_flops: Floats, log_params: Floats, log_loss: Floats) -> Floats | None:
    """A parabola through the valley's floor; an Akima spline where few runs lie that low.

    Porian et al. 2024 (arXiv:2406.19146) use the spline, which steep, uneven walls do not tilt.
    """
    from scipy.interpolate import Akima1DInterpolator

    rows = best_rows([cluster(np.exp(log_params), SAME_SIZE)], log_loss)
    log_flops, log_params, log_loss = log_flops[rows], log_params[rows], log_loss[rows]
    if len(rows) < FEWEST_SIZES:
        return None
    near = log_loss <= log_loss.min() + _PARABOLA_RISE
    sizes = np.linspace(log_params[0], log_params[-1], 2001)
    if near.sum() >= _FEWEST_FOR_A_PARABOLA:
        curve = np.polynomial.Polynomial.fit(log_params[near], log_loss[near], 2)(sizes)
    else:
        curve = Akima1DInterpolator(log_params, log_loss)(sizes)
    if not 0 < (best := int(curve.argmin())) < len(sizes) - 1:
        return None
    return np.array([np.interp(sizes[best], log_params, log_flops), sizes[best], curve[best]])
