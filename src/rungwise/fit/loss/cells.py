"""From a table of runs to one loss per model size and run length."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rungwise.core.runs import Floats, RunTable

SAME_SIZE = 0.01
SAME_LENGTH = 0.02  # whole steps of different batches round one length differently
MAX_CELLS = 1000
_ALWAYS_KEPT = 100
_UNSTABLE_SEED = 0.05  # this far above its twin, a run blew up

# Less of a resource cannot raise ln L faster than this slope, nor more of it by this margin.
_STEEPEST_SLOPE = 0.4
_MARGIN = 0.25


def cluster(values: Floats, tolerance: float) -> NDArray[np.int64]:
    """Labels, rising with the values, shared by values within a relative tolerance.

    >>> cluster(np.array([100.0, 200.0, 100.5]), 0.01).tolist()
    [0, 1, 0]
    """
    distinct, starts, position = np.unique(values), [], 0
    while position < len(distinct):
        starts.append(distinct[position])
        position = int(np.searchsorted(distinct, starts[-1] * (1 + tolerance), side="right"))
    return np.searchsorted(starts, values, side="right") - 1


def best_rows(labels: list[NDArray[np.int64]], loss: Floats) -> NDArray[np.int64]:
    """The row with the least loss among those that share every label."""
    order = np.lexsort([loss, *reversed(labels)])
    return order[np.any([np.diff(label[order], prepend=-1) != 0 for label in labels], axis=0)]


def average_seeds(table: RunTable, *also_by: Floats) -> RunTable:
    """One run per setting, with the mean loss of its seeds: their least would be too hopeful.

    Only a seed column shows a repeat. Other twins may differ in a setting that is not listed.
    """
    seeds = next((cells for name, cells in table.extra.items() if name.lower() == "seed"), None)
    if seeds is None or not len(table):
        return table
    settings = [table.params, table.tokens, table.lr, table.batch_tokens, table.weight_decay]
    columns = np.nan_to_num([*settings, *also_by], nan=-1).T
    setting = np.unique(columns, axis=0, return_inverse=True)[1].ravel()
    seed = np.unique(seeds.astype(str), return_inverse=True)[1]
    best, rows = best_rows([setting], table.loss), best_rows([setting, seed], table.loss)
    rows = rows[table.loss[rows] <= (1 + _UNSTABLE_SEED) * table.loss[best][setting[rows]]]
    mean = np.bincount(setting[rows], table.loss[rows]) / np.bincount(setting[rows])
    return replace(table.take(best), loss=np.asarray(mean, dtype=float))


def best_cells(table: RunTable, *also_by: Floats) -> RunTable:
    """The best run of each size and length. Every loss must be finite."""
    settings = np.array([table.lr, table.batch_tokens])
    sweeps = np.isfinite(
        settings
    ).any()  # without settings, near neighbours are runs in their own right
    labels = [cluster(table.params, SAME_SIZE * sweeps)]
    labels += [cluster(values, SAME_LENGTH * sweeps) for values in (table.tokens, *also_by)]
    return table.take(best_rows(labels, table.loss))


def thin(cells: RunTable, rng: np.random.Generator) -> RunTable:
    """At most MAX_CELLS: the largest, and a sample of the rest. Then the form limits the error."""
    if len(cells) <= MAX_CELLS:
        return cells
    order = np.argsort(-cells.params * cells.tokens)
    sample = rng.choice(order[_ALWAYS_KEPT:], MAX_CELLS - _ALWAYS_KEPT, replace=False)
    return cells.take(np.sort(np.concatenate([order[:_ALWAYS_KEPT], sample])))


def implausible(cells: RunTable) -> NDArray[np.bool_]:
    """Cells whose loss no law could reconcile with the others', such as a blow-up to 10.8."""
    x, y, loss = np.log([cells.params, cells.tokens, cells.loss])
    shortfall = np.maximum(x - x[:, None], 0) + np.maximum(y - y[:, None], 0)
    too_high = loss[:, None] - loss > _MARGIN + _STEEPEST_SLOPE * shortfall
    dropped = np.zeros(len(cells), dtype=bool)
    above, below = too_high.sum(axis=1), too_high.sum(axis=0)
    while above.any():
        # A loss is far likelier to be too high; too low needs most of the table against it.
        low = below.max() > max(above.max(), (~dropped).sum() / 2)
        worst = int(below.argmax() if low else above.argmax())
        above, below = above - too_high[:, worst], below - too_high[worst]
        too_high[worst] = too_high[:, worst] = False
        above[worst] = below[worst] = 0
        dropped[worst] = True
    return dropped
