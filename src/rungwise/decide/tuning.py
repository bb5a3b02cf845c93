"""Each variant at its own best settings, and whether those were searched for properly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from rungwise.core.runs import Floats, RunTable
from rungwise.decide.columns import active_params, numbers
from rungwise.fit.cells import AXES, AXIS_WORDS, SAME_SETTING, Ints, group_cells
from rungwise.fit.edges import missing_neighbours
from rungwise.fit.loss.cells import best_rows, cluster
from rungwise.fit.loss.design import describe_run
from rungwise.fit.loss.surface import USUAL_NOISE

MOST_OPEN_SHARE = 1 / 3  # of the cells that sweep a setting
_LUCK_DRAWS = 400


@dataclass(frozen=True, kw_only=True)
class Tuned:
    runs: int
    cells: RunTable  # the best settings of each size and length; `params` are the active ones
    seed_squares: float  # of ln L about the mean of its repeats
    seed_freedom: int
    seeded_models: int  # the extra seeds of each size, summed: branches of one run share its luck
    swept: frozenset[str]
    open_edges: dict[str, list[str]]  # per setting: the runs to add, largest first
    mostly_open: frozenset[str]


def tuned_cells(table: RunTable) -> Tuned:
    grouped = group_cells(table)
    recipe, log_loss, repeats, squares = _seed_means(table, grouped.cell, grouped.log_loss)
    freedom = int((np.maximum(repeats, 1) - 1).sum())
    noise = np.sqrt(squares / freedom) if freedom else 0.0
    first = np.unique(recipe, return_index=True)[1]
    active = active_params(table)
    counted_all = np.isclose(table.flops, 6 * table.params * table.tokens)
    flops = np.where(counted_all, 6 * active * table.tokens, table.flops)
    recipes = replace(
        replace(table, params=active, flops=flops).take(first), loss=np.exp(log_loss), extra={}
    )
    swept = [name for name, varies in zip(AXES, grouped.swept, strict=True) if varies]
    rows, luck = [], []
    edges: dict[str, list[tuple[int, str | None]]] = {name: [] for name in swept}
    for number in np.argsort(-grouped.scales.sum(axis=1)):
        members = np.flatnonzero(grouped.cell[first] == number)
        finished = members[np.isfinite(log_loss[members])]
        if len(finished):
            rows.append(finished[log_loss[finished].argmin()])
            luck.append(_luck(log_loss[finished], noise / np.sqrt(repeats[finished])))
            cell = recipes.take(members)
            for name in swept:
                tried = getattr(cell, name)
                if (count := len(set(cluster(tried[tried >= 0], SAME_SETTING)))) > 1:
                    edges[name].append((count, _open_edge(cell, name, noise or USUAL_NOISE)))
    best = recipes.take(np.array(rows, dtype=np.int64))
    return Tuned(
        runs=len(table),
        cells=replace(best, loss=best.loss * np.exp(luck)),
        seed_squares=squares,
        seed_freedom=freedom,
        seeded_models=sum(
            int(repeats[recipes.params == size].max(initial=1)) - 1
            for size in np.unique(recipes.params[repeats > 1])
        ),
        swept=frozenset(swept),
        open_edges={name: [run for _, run in found if run] for name, found in edges.items()},
        mostly_open=frozenset(name for name, found in edges.items() if _mostly_open(found)),
    )


def tuning_faults(name: str, variants: Mapping[str, Tuned]) -> list[str]:
    """Why this variant counts as under-tuned, with the runs to add. Empty if it does not."""
    tuned, faults = variants[name], []
    for setting, words in zip(AXES, AXIS_WORDS, strict=True):
        rivals = [other for other, rival in variants.items() if setting in rival.swept]
        if setting in tuned.mostly_open:
            needed = tuned.open_edges[setting]
            faults.append(
                f"Its best {words} is at the edge of those tried in {len(needed)} of its cells. "
                f"Add {'; '.join(needed[:3])}."
            )
        elif rivals and setting not in tuned.swept:
            cell = tuned.cells.take(np.array([len(tuned.cells) // 2]))
            faults.append(
                f"Its {words} was never varied, and that of {rivals[0]} was. Add half and twice "
                f"the {words} at {describe_run(cell.params[0], cell.tokens[0])}."
            )
    return faults


def _mostly_open(edges: list[tuple[int, str | None]]) -> bool:
    """Two values can bracket nothing: beside fuller sweeps, they are spot checks."""
    judged = [run for count, run in edges if count > 2] or [run for _, run in edges]
    return sum(map(bool, judged)) > MOST_OPEN_SHARE * len(judged)


def _seed_means(
    table: RunTable, cell: Ints, log_loss: Floats
) -> tuple[Ints, Floats, Floats, float]:
    """Each run's recipe; per recipe, the mean ln L and the seeds; and the squares about it."""
    settings = np.column_stack([cell, *(np.nan_to_num(getattr(table, name)) for name in AXES)])
    recipe = np.unique(settings, axis=0, return_inverse=True)[1].ravel()
    seeds = numbers(table, "seed")
    seed = np.unique(np.zeros(len(table)) if seeds is None else seeds, return_inverse=True)[1]
    # Runs that share a seed and a recipe differ in some other setting, so the best one counts.
    rows = best_rows([recipe, seed], log_loss)
    rows = rows[np.isfinite(log_loss[rows])]
    repeats = np.bincount(recipe[rows], minlength=recipe.max() + 1).astype(np.float64)
    sums = np.bincount(recipe[rows], log_loss[rows], minlength=len(repeats))
    means = np.where(repeats > 0, sums / np.maximum(repeats, 1), np.nan)
    return recipe, means, repeats, float(((log_loss[rows] - means[recipe[rows]]) ** 2).sum())


def _luck(log_loss: Floats, noise: Floats) -> float:
    """How far noise alone lowers the least of these losses: more tries would look better."""
    shakes = np.random.default_rng(0).standard_normal((_LUCK_DRAWS // 2, len(noise))) * noise
    return float(log_loss.min() - (log_loss + np.vstack([shakes, -shakes])).min(axis=1).mean())


def _open_edge(cell: RunTable, setting: str, noise: float) -> str | None:
    """The run to add, if the loss still falls by more than noise at the last value tried."""
    needed = missing_neighbours(cell, {setting: 2.0})
    values, best = getattr(cell, setting), int(np.nanargmin(cell.loss))
    others = np.nan_to_num(cell.loss, nan=np.inf)[
        ~np.isclose(values, values[best], SAME_SETTING, 0)
    ]
    if not needed or np.log(others.min(initial=np.inf) / cell.loss[best]) < noise:
        return None
    value = getattr(needed[0], setting)
    shown = f"{value:,.0f}" if setting == "batch_tokens" else f"{value:.3g}"
    return f"{setting} {shown} at {describe_run(cell.params[0], cell.tokens[0])}"
