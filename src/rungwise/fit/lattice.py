"""Candidates for a user who has no list: a ladder of scales, with settings around the optimum."""

from itertools import product

import numpy as np

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.fit.cells import BATCH, DECAY, LR, Cells, features, group_cells, sweeps_in
from rungwise.fit.priors import SQUARE_ROOT_RULE, usual_settings
from rungwise.fit.surface import fit_surface

TOP_SHARE = 1 / 40  # of the budget, for one run at the ladder's middle top
LARGEST_SHARE = 1 / 8
SMALLEST_PARAMS = 20_000
FEWEST_STEPS = 100
SMALLEST_BATCH = 128
KNOWN_CELLS = 12
NEAR = np.log(1.45)  # a size or length this close to one that was run is replaced by it


def lattice(table: RunTable, targets: RunTable, budget_flops: float, prior: str) -> RunTable:
    """Depends on the budget and the targets, so that each round offers the same scales."""
    cells = group_cells(table)
    scales = _ladder(cells, targets, budget_flops)
    rate_unit = next(iter(table.lr[table.lr > 0]), 1e-3)
    lengths = table.extra.get("seq_len", np.ones(1))
    batch_unit = max([1.0, *lengths[lengths > 0]]) if lengths.dtype.kind == "f" else 1.0
    decays = np.unique(table.weight_decay[table.weight_decay >= 0])
    has_batch = not len(table) or np.isfinite(table.batch_tokens).any()
    rows = []
    for (params, tokens), centre in zip(
        scales, _centres(cells, np.log(scales), prior), strict=True
    ):
        middle = np.clip(np.exp(centre[BATCH]), SMALLEST_BATCH, tokens / FEWEST_STEPS)
        batches = _around(middle, batch_unit, 2) if has_batch else np.array([np.nan])
        too_large, too_small = tokens / batches < FEWEST_STEPS, batches < batch_unit
        for batch in batches[~(too_large | too_small | (batches < SMALLEST_BATCH))]:
            ridge = centre[LR] + SQUARE_ROOT_RULE * np.nan_to_num(np.log(batch) - centre[BATCH])
            for rate in _around(np.exp(ridge), rate_unit, 3):
                decay = np.exp(centre[DECAY]) * np.nan_to_num(batch, nan=1) / (rate * tokens)
                options = _decays(decay, decays, swept=cells.swept[DECAY])
                rows += [(params, tokens, float(f"{rate:.4g}"), batch, one) for one in options]
    if not rows:
        raise InputError(
            f"A budget of {format_count(budget_flops)} FLOPs is too small for a ladder of runs. "
            "The budget is the total in 6ND FLOPs, such as 1e20."
        )
    n, d, lr, batch_tokens, weight_decay = np.array(rows).T
    return RunTable.of(
        params=n, tokens=d, lr=lr, batch_tokens=batch_tokens, weight_decay=weight_decay
    )


def _around(value: float, unit: float, steps: int) -> Floats:
    return np.asarray(
        unit * 2.0 ** (np.round(np.log2(value / unit)) + np.arange(-steps, steps + 1))
    )


def _decays(best: float, used: Floats, *, swept: bool) -> list[float]:
    if swept:
        return list(_around(best, 0.1, 2)[::2])
    if len(used) > 1:  # the table follows a rule
        return [float(f"{best:.3g}")]
    return list(used) or [np.nan]


def _ladder(cells: Cells, targets: RunTable, budget_flops: float) -> Floats:
    """Halvings of the target's size and length, and the cells that already have runs."""
    target = np.array([targets.params.max(), targets.tokens.max()])
    halvings = max(1, round(np.log2(6 * target.prod() / (TOP_SHARE * budget_flops)) / 2))
    fewest_tokens_per_param = min(4.0, target[1] / target[0] / 2)
    runs = np.bincount(cells.cell, minlength=len(cells))
    known = cells.scales[np.argsort(-runs, kind="stable")]
    scales = list(np.exp(known[:KNOWN_CELLS]).round())
    for steps in product(range(halvings - 1, halvings + 4), repeat=2):
        scale = np.array([float(f"{count:.3g}") for count in target / 2.0 ** np.array(steps)])
        for column in (0, 1):  # a size first, then one of that size's lengths
            pool = known[np.abs(known[:, 0] - np.log(scale[0])) < 1e-3] if column else known
            gaps = np.abs(pool[:, column] - np.log(scale[column]))
            if (gaps < NEAR).any():
                scale[column] = np.exp(pool[np.argmin(gaps), column]).round()
        if scale[0] >= SMALLEST_PARAMS and scale[1] >= fewest_tokens_per_param * scale[0]:
            scales.append(scale)
    unique = np.unique(np.reshape(scales, (-1, 2)), axis=0)
    return np.asarray(unique[6 * unique.prod(axis=1) <= LARGEST_SHARE * budget_flops])


def _centres(cells: Cells, scales: Floats, prior: str) -> Floats:
    if len(sweeps := sweeps_in(cells)):
        surface = fit_surface(sweeps, prior)
        return surface.valley.optimum(features(scales, surface.reference))
    usual = np.array([usual_settings(scale, prior) for scale in scales]).reshape(-1, 3)
    if not len(cells):
        return usual
    usual_there = np.array([usual_settings(scale, prior) for scale in cells.scales])
    offsets = np.nan_to_num(cells.settings - usual_there[cells.cell])
    if cells.finished.any():
        return np.asarray(usual + np.median(offsets[cells.finished], axis=0))
    usual[:, LR] += offsets[:, LR].min() - np.log(8)  # every run diverged
    return usual
