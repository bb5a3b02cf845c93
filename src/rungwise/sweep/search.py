"""Which trunks to train next: a pure function of the ladder and of the finished rounds.

Rung by rung from the narrowest, walk the lattice until every length's best run has a neighbour on
each side. `fit` says which neighbours are missing and, when the budget cannot buy them all, which
are worth most at the target.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.recipe import Recipe
from rungwise.core.runs import RunTable
from rungwise.core.trial import starting_lr
from rungwise.fit.design import choose_runs
from rungwise.fit.edges import missing_neighbours
from rungwise.sweep.trunks import (
    Finished,
    Lattice,
    Point,
    Round,
    Trunk,
    run_row,
    run_rows,
    table_of,
)

# Per setting: its coordinate, and the lattice step in doublings. The loss is flattest in decay.
_AXES = {
    "lr": ("lr_log2", 1),
    "batch_tokens": ("sequences_log2", 1),
    "weight_decay": ("decay_log2", 2),
}
_RATE_AND_BATCH, _DECAY = ("lr", "batch_tokens"), ("weight_decay",)
_BRACKETED, _WITHIN_NOISE = "every optimum is bracketed", "what is left is within seed noise"
_REPLICAS = (1, 2)
_REFINING_TRUNKS = 4

Losses = dict[Point, float]  # of one width and length; infinite where the run diverged


@dataclass(frozen=True)
class Search:
    lattice: Lattice
    history: Sequence[Finished]

    def next_round(self, *, may_refine: bool) -> Round:
        """A round without trunks ends the search, until the study is extended."""
        ladder = self.lattice.ladder
        left = ladder.budget_flops - sum(finished.flops for finished in self.history)
        widest = max((finished.trunk.width for finished in self.history), default=0)
        # Narrower rungs are taken up again only with what the wider ones leave over.
        for width in sorted(ladder.widths, key=lambda width: width < widest):
            reserved = sum(
                ladder.expected_trunks(later) * ladder.trunk_flops(later)
                for later in ladder.widths
                if later > max(width, widest)
            )
            if trunks := self._afford(self._wanted(width), left - reserved):
                return Round(trunks=tuple(trunks), extension=self.lattice.extension)
        corners = self._choose(self._corners(), left, _REFINING_TRUNKS) if may_refine else []
        return Round(trunks=tuple(corners), is_refining=True, extension=self.lattice.extension)

    def seed_noise(self) -> float | None:
        """The standard deviation of ln(loss) between seeds, pooled over the run lengths."""
        samples = defaultdict(list)
        for finished in self.history:
            for trial, outcome in finished.runs:
                if (loss := outcome.stable_loss) is not None:
                    samples[trial.shape, trial.recipe].append(math.log(loss))
        variances = [statistics.variance(logs) for logs in samples.values() if len(logs) > 1]
        return math.sqrt(statistics.mean(variances)) if variances else None

    def is_settled(self, width: int) -> bool:
        return self.reason_to_stop(width) in (_BRACKETED, _WITHIN_NOISE)

    def reason_to_stop(self, width: int) -> str:
        losses = self._losses(width, self._reached(width))
        if (best := self.best(width)) is None:
            return (
                "every long run diverged or needed rescue"
                if losses
                else "the budget did not reach it"
            )
        if self._wanted(width):
            return "the budget ran out before every optimum was bracketed"
        if self._frontier(losses, _RATE_AND_BATCH):
            return "the best rate or batch lies at the limit of what can be run"
        is_open = any(_open_edges(losses, best, axes) for axes in (_RATE_AND_BATCH, _DECAY))
        return _WITHIN_NOISE if is_open else _BRACKETED

    def best_recipe(self) -> Recipe:
        """That of the best long run of the widest rung that has one."""
        for width in reversed(self.lattice.ladder.widths):
            if best := self.best(width):
                return self.lattice.trunk(width, best, [self._reached(width)]).trials[0].recipe
        raise InputError(
            "Every long run diverged or needed rescue, at every rate tried. Check the data and "
            "the model."
        )

    def _lengths(self, width: int) -> tuple[int, ...]:
        return self.lattice.ladder.lengths_of(width)

    def _reached(self, width: int) -> int:
        """The longest length that has runs: a horizon added later may have none yet."""
        lengths = self._lengths(width)
        return next((n for n in reversed(lengths) if self._losses(width, n)), lengths[-1])

    def _losses(self, width: int, tokens: int, replica: int = 0) -> Losses:
        return {
            point: outcome.stable_loss or math.inf
            for finished in self.history
            if (point := finished.trunk.point) and point.replica == replica
            if finished.trunk.width == width
            for trial, outcome in finished.runs
            if trial.recipe.tokens == tokens
        }

    def best(self, width: int) -> Point | None:
        losses = self._losses(width, self._reached(width))
        return min(
            (p for p in losses if losses[p] < math.inf), key=losses.__getitem__, default=None
        )

    def _wanted(self, width: int) -> list[Trunk]:
        """The longest runs come first, since their trunks bring the shorter ones along."""
        *shorter, longest = self._lengths(width)
        losses, best = self._losses(width, longest), self.best(width)
        if best is None or not losses:
            return self._trunks(width, dict.fromkeys(self._opening(width, losses), longest))
        points = self._frontier(losses, _RATE_AND_BATCH)
        needed = dict.fromkeys(points or self._frontier(losses, _DECAY), longest)
        if width == self.lattice.ladder.widths[0] and not any(
            done.trunk.point and done.trunk.point.replica for done in self.history
        ):
            needed |= {best.replace(replica=replica): longest for replica in _REPLICAS}
        for tokens in [] if points else reversed(shorter):
            for point in self._frontier(self._losses(width, tokens), _RATE_AND_BATCH):
                needed.setdefault(point, tokens)
        return self._trunks(width, needed)

    def _opening(self, width: int, diverged: Losses) -> list[Point]:
        if diverged:
            lowest = min(diverged, key=lambda point: point.lr_log2)
            return [_moved(lowest, "lr", -steps) for steps in (1, 2)]
        ladder = self.lattice.ladder
        earlier = [best for other in (*ladder.widths, width) if (best := self.best(other))]
        centre = earlier[-1] if earlier else self._guess()
        most_sequences = ladder.max_batch_tokens(width) // ladder.study.model.seq_len
        most_log2 = most_sequences.bit_length() - 1
        centre = centre.replace(sequences_log2=min(centre.sequences_log2, most_log2))
        while centre.decay_log2 > 0 and not self.lattice.holds(width, centre):
            centre = _moved(centre, "weight_decay", -1)
        reach = (-1, 1) if earlier else (-2, -1, 1)
        return [
            centre,
            *(_moved(centre, "lr", steps) for steps in reach),
            *(_moved(centre, "batch_tokens", steps) for steps in (-1, 1)),
        ]

    def _guess(self) -> Point:
        ladder = self.lattice.ladder
        batch_tokens = ladder.lengths_tokens[-1] ** 0.5
        return Point(
            lr_log2=round(
                math.log2(starting_lr(ladder.widths[0], ladder.study.training.optimizer))
            ),
            sequences_log2=max(0, round(math.log2(batch_tokens / ladder.study.model.seq_len))),
            decay_log2=1,
        )

    def _frontier(self, losses: Losses, settings: Sequence[str]) -> list[Point]:
        """What the best run still lacks, unless a run as good within the noise lacks nothing."""
        margin = math.exp(self.seed_noise() or 0.0)
        ranked = sorted((p for p in losses if losses[p] < math.inf), key=losses.__getitem__)

        def lacks(centre: Point) -> list[Point]:
            """An edge stays shut if the last step towards it gained no more than the noise."""
            edges = _open_edges(losses, centre, settings)
            return [
                edge
                for edge in edges
                if losses.get(_mirrored(edge, centre), math.inf) > losses[centre] * margin
            ]

        lacking = [lacks(point) for point in ranked if losses[point] <= losses[ranked[0]] * margin]
        return lacking[0] if lacking and all(lacking) else []

    def _corners(self) -> list[Trunk]:
        """The diagonal neighbours of each best run, which show how rate and batch trade."""
        trunks = []
        for width in self.lattice.ladder.widths:
            if best := self.best(width):
                around = (
                    _moved(_moved(best, "lr", rate), "batch_tokens", batch)
                    for rate, batch in product((-1, 0, 1), repeat=2)
                )
                trunks += self._trunks(width, dict.fromkeys(around, self._reached(width)))
        return trunks

    def _trunks(self, width: int, longest_needed: dict[Point, int]) -> list[Trunk]:
        trunks = []
        for point, longest in longest_needed.items():
            made = [
                n for n in self._lengths(width) if point in self._losses(width, n, point.replica)
            ]
            lengths = [n for n in self._lengths(width) if n <= longest and n not in made]
            if lengths and self.lattice.holds(width, point):
                earlier = self.lattice.trunk(width, point, made).trials
                inherited = earlier[-1].fork_step if earlier else 0
                trunk = self.lattice.trunk(width, point, lengths)
                trunks.append(trunk.replace(inherited_steps=inherited))
        return trunks

    def _afford(self, trunks: list[Trunk], flops: float) -> list[Trunk]:
        if sum(sum(trunk.flops()) for trunk in trunks) <= flops:
            return trunks
        return self._choose(trunks, flops, len(trunks))

    def _choose(self, trunks: list[Trunk], flops: float, count: int) -> list[Trunk]:
        trunks = [trunk for trunk in trunks if sum(trunk.flops()) <= flops]
        if not trunks:
            return []
        ladder = self.lattice.ladder
        candidates = [
            run_row(trial) | {"flops": own_flops, "trunk": number}
            for number, trunk in enumerate(trunks)
            for trial, own_flops in zip(trunk.trials, trunk.flops(), strict=True)
        ]
        chosen = choose_runs(
            table_of(run_rows(self.history)),
            RunTable.of(
                params=ladder.target_shape.params_non_embedding, tokens=ladder.study.target.tokens
            ),
            table_of(candidates),
            budget_flops=flops,
            count=count,
            prior=ladder.prior,
            seed=len(self.history),
        )
        return [trunks[number] for number in chosen]


def _moved(point: Point, setting: str, steps: int) -> Point:
    coordinate, doublings = _AXES[setting]
    return point.replace(**{coordinate: getattr(point, coordinate) + steps * doublings})


def _mirrored(point: Point, centre: Point) -> Point:
    return Point(**{key: 2 * own - getattr(point, key) for key, own in centre})


def _open_edges(points: Losses, centre: Point, settings: Sequence[str]) -> list[Point]:
    columns: dict[str, Any] = {
        setting: np.exp2([getattr(point, coordinate) for point in points])
        for setting, (coordinate, _) in _AXES.items()
    }
    as_if_best = [1 if point == centre else 2 for point in points]
    cell = RunTable.of(params=1, tokens=1, loss=as_if_best, **columns)
    steps = {setting: 2.0 ** _AXES[setting][1] for setting in settings}
    needed = missing_neighbours(cell, steps, aligned=True)
    return [_moved(centre, run.setting, run.direction) for run in needed]
