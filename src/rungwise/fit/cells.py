"""Runs grouped into cells of one size and one length, with their settings as logarithms."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rungwise.core.runs import Floats, RunTable

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Swept = tuple[bool, bool, bool]

# The three axes: ln rate, ln batch, and ln(rate x decay x steps), the inverse AdamW timescale.
AXES = ("lr", "batch_tokens", "weight_decay")
AXIS_WORDS = ("learning rate", "batch", "weight decay")
LR, BATCH, DECAY = range(3)

NO_DECAY = -30.0  # stands for ln 0
SAME_LENGTH = 0.04  # rounding to whole steps moves a run's tokens by up to this share
SAME_SETTING = 0.03  # tables round their rates: 0.003906 and 0.00391 are one
NO_SPREAD = 0.12  # in ln N and ln D: cells this close together show no slope
SAME_LINE = 0.25  # a target this close to their line needs no slope across it
DIVERGED_RATIO = 1.4
MAX_CELLS = 96
MAX_RUNS = 6000


@dataclass(frozen=True)
class Cells:
    scales: Floats  # per cell: ln N, ln D
    cell: Ints  # per run: its cell
    settings: Floats  # per run: the three axes. NaN means not known
    log_loss: Floats  # per run. NaN means diverged
    trunk: Ints
    row: Ints  # per run: its place in the table
    swept: Swept  # the axes that vary inside a cell, independently of each other

    def __len__(self) -> int:
        return len(self.scales)

    @property
    def finished(self) -> Mask:
        return np.isfinite(self.log_loss)

    @property
    def above_best(self) -> Floats:
        """Each run's log loss above its cell's best."""
        best = np.full(len(self), np.inf)
        np.fmin.at(best, self.cell, self.log_loss)
        return np.asarray(self.log_loss - best[self.cell])

    @property
    def known(self) -> Mask:
        """The runs that state every swept setting."""
        return np.asarray(np.isfinite(self.settings[:, np.array(self.swept)]).all(axis=1))

    def runs(self, rows: Mask) -> Self:
        """Some of the runs, in the cells that still hold any."""
        kept, cell = np.unique(self.cell[rows], return_inverse=True)
        return replace(
            self,
            scales=self.scales[kept],
            cell=cell,
            settings=self.settings[rows],
            log_loss=self.log_loss[rows],
            trunk=self.trunk[rows],
            row=self.row[rows],
        )

    def only(self, cells: Mask) -> Self:
        return self.runs(cells[self.cell])

    def ranges(self, rows: Mask) -> tuple[Floats, Floats]:
        """Per cell and axis, the lowest and highest setting of these runs. NaN without any."""
        low, high = np.full((2, len(self), 3), np.nan)
        np.fmin.at(low, self.cell[rows], self.settings[rows])
        np.fmax.at(high, self.cell[rows], self.settings[rows])
        return low, high

    def spread(self, *, with_diverged: bool = False) -> Floats:
        """Per cell and axis, the range of the settings of its runs."""
        low, high = self.ranges(self.finished | with_diverged)
        return np.asarray(np.nan_to_num(high - low))

    def varied(self, rows: Mask) -> Mask:
        """Per cell and axis, whether these runs differ in a swept setting."""
        low, high = self.ranges(rows)
        return np.asarray((high - low > SAME_SETTING) & self.swept)


def settings_of(table: RunTable) -> Floats:
    """Each run's place on the three axes. An unknown batch counts as constant in the timescale."""
    with np.errstate(divide="ignore", invalid="ignore"):
        rate, batch = np.log(table.lr), np.log(table.batch_tokens)
        decay = np.log(table.weight_decay * table.tokens) + rate - np.nan_to_num(batch)
    return np.column_stack([rate, batch, np.maximum(decay, NO_DECAY)])


def group_cells(table: RunTable) -> Cells:
    """Every run of the table, in its order."""
    cell = _cell_numbers(table)
    counts = np.bincount(cell)
    scales = np.column_stack(
        [np.bincount(cell, np.log(column)) / counts for column in (table.params, table.tokens)]
    )
    settings = settings_of(table)
    log_loss = np.log(np.where(np.isfinite(table.loss) & (table.loss > 0), table.loss, np.nan))
    rows, swept = np.arange(len(table)), _swept_axes(cell, settings)
    cells = Cells(scales, cell, settings, log_loss, table.trunk, rows, swept)
    return replace(cells, log_loss=np.where(_blown_up(cells), np.nan, log_loss))


def sweeps_in(cells: Cells) -> Cells:
    """The cells whose finished runs compare settings."""
    cells = cells.runs(cells.known)
    cells = cells.only(np.asarray(cells.varied(cells.finished).any(axis=1)))
    return thinned(cells, max_cells=MAX_CELLS, spared=np.zeros(len(cells.cell), dtype=bool))


def thinned(cells: Cells, *, max_cells: int, spared: Mask) -> Cells:
    """What a fit of a few exponents can use: `max_cells` with `spared` runs, as many without."""
    has_spared = np.bincount(cells.cell, spared) > 0
    kept = np.zeros(len(cells.cell), dtype=bool)
    for numbers in (np.flatnonzero(has_spared), np.flatnonzero(~has_spared)):
        if len(numbers):  # cells are numbered by size, then length, so even steps cover both
            steps = np.linspace(0, len(numbers) - 1, max_cells).round().astype(int)
            kept |= np.isin(cells.cell, numbers[steps])
    if (kept & ~spared).sum() > MAX_RUNS:
        # The best runs of a cell locate its optimum, and a sample of the rest its walls.
        order = np.lexsort((cells.log_loss, cells.cell))
        rank = np.argsort(order) - np.searchsorted(cells.cell[order], cells.cell)
        each = MAX_RUNS // (2 * min(len(cells), max_cells))
        stride = np.ceil(np.bincount(cells.cell) / each)[cells.cell]
        kept &= spared | (rank < each) | (rank % stride == 0)
    return cells.runs(kept)


def join_tables(first: RunTable, second: RunTable) -> RunTable:
    """Trunks stay apart. Of the other columns, those that both tables have are kept."""
    names = ("params", "tokens", "flops", "lr", "batch_tokens", "weight_decay", "loss")
    columns: dict[str, Any] = {
        name: np.append(getattr(first, name), getattr(second, name)) for name in names
    }
    trunk = np.append(first.trunk, second.trunk + first.trunk.max(initial=0) + 1)
    shared = first.extra.keys() & second.extra.keys()
    extra = {name: np.append(first.extra[name], second.extra[name]) for name in shared}
    return replace(second, **columns, trunk=trunk, extra=extra)


def features(scales: Floats, reference: Floats) -> Floats:
    """What a power law is linear in: 1, ln(N / N0), ln(D / D0)."""
    offsets = scales - reference
    return np.concatenate([np.ones_like(offsets[..., :1]), offsets], axis=-1)


def off_span(scales: Floats, points: Floats) -> Floats:
    """How far each point lies from these scales, in directions along which they do not spread."""
    if not len(scales):
        return np.full(len(points), np.inf)
    middle = scales.mean(axis=0)
    directions = np.linalg.eigh((scales - middle).T @ (scales - middle))[1]
    unseen = directions[:, np.ptp(scales @ directions, axis=0) < NO_SPREAD]
    return np.asarray(np.linalg.norm((points - middle) @ unseen, axis=1))


def _cell_numbers(table: RunTable) -> Ints:
    # Mixtures of experts of one total size differ in their active size.
    active = np.unique(table.extra.get("active_params", table.params), return_inverse=True)[1]
    order = np.lexsort((table.tokens, active, table.params))
    numbers = np.zeros(len(table), dtype=np.int64)
    number, model, shortest = -1, None, 0.0
    for row, *this_model, tokens in zip(
        order, table.params[order], active[order], table.tokens[order], strict=True
    ):
        if this_model != model or tokens > shortest * (1 + SAME_LENGTH):
            number, model, shortest = number + 1, this_model, tokens
        numbers[row] = number
    return numbers


def _swept_axes(cell: Ints, settings: Floats) -> Swept:
    """A rate that follows the batch by a rule, or a decay that follows both, is not swept."""
    swept = [False, False, False]
    for axis in (BATCH, LR, DECAY):
        columns = [*np.flatnonzero(swept), axis]
        known = np.isfinite(settings[:, columns]).all(axis=1)
        if not known.any():
            continue
        values, group = settings[known][:, columns], cell[known]
        sums = np.column_stack([np.bincount(group, column) for column in values.T])
        within = values - sums[group] / np.bincount(group)[group, None]
        explained = within[:, :-1] @ np.linalg.lstsq(within[:, :-1], within[:, -1])[0]
        swept[axis] = bool(np.abs(within[:, -1] - explained).max() > SAME_SETTING + SAME_LENGTH)
    return swept[LR], swept[BATCH], swept[DECAY]


def _blown_up(cells: Cells) -> Mask:
    """Far above the best run of the same size, at this length or a shorter one."""
    best = np.full(len(cells), np.inf)
    np.fmin.at(best, cells.cell, cells.log_loss)
    new_size = np.flatnonzero(np.abs(np.diff(cells.scales[:, 0])) > 1e-9) + 1
    best = np.concatenate([np.minimum.accumulate(size) for size in np.split(best, new_size)])
    return np.asarray(cells.log_loss > best[cells.cell] + np.log(DIVERGED_RATIO))
