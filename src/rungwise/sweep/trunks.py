"""Trunks on the search lattice, and the table of runs that they make."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rungwise.core.recipe import Recipe, weight_decay_for
from rungwise.core.records import Record
from rungwise.core.runs import RunTable
from rungwise.core.shape import Shape
from rungwise.core.trial import SCORE_NAME, Outcome, Precision, Trial
from rungwise.sweep.ladder import AnyShape, Ladder

_EXTRA = ("width", "depth", "seed", "active_params", "num_experts", "top_k")


class Point(Record):
    """A place on the lattice. Every coordinate is a power of two, given by its exponent.

    Decay is searched as the inverse AdamW timescale of the longest run, lr x decay x steps, whose
    best value hardly depends on the other two.
    """

    lr_log2: int
    sequences_log2: int
    decay_log2: int
    replica: int = 0  # added to the study's seed


class Trunk(Record):
    """One run at a constant rate, and its branches that decay."""

    point: Point | None = None  # the target lies off the lattice
    trials: tuple[Trial, ...]  # shortest first
    inherited_steps: int = 0  # from the checkpoint that an earlier round left of this trunk
    is_shared: bool = True  # False for a trainer that starts every run from scratch

    @property
    def width(self) -> int:
        return self.trials[0].shape.width

    @property
    def label(self) -> str:
        recipe = self.trials[0].recipe
        return (
            f"width {self.width}, rate {recipe.lr:.3g}, batch {recipe.batch_tokens:,}, "
            f"decay {recipe.weight_decay:.3g}"
        )

    def new_steps(self, steps_made: Iterable[int] | None = None) -> list[int]:
        """Per trial, the steps that it did not inherit from a shorter one."""
        made = steps_made or [trial.recipe.steps for trial in self.trials]
        own, inherited = [], self.inherited_steps
        for trial, steps in zip(self.trials, made, strict=True):
            own.append(max(0, steps - inherited * self.is_shared))
            inherited = min(steps, trial.fork_step)
        return own

    def flops(self, steps_made: Iterable[int] | None = None) -> list[float]:
        per_step = self.trials[0].flops / self.trials[0].recipe.steps
        return [per_step * steps for steps in self.new_steps(steps_made)]


class Round(Record):
    """Trunks that are chosen together, and stored before any of them starts."""

    format_version: Literal[1] = 1
    trunks: tuple[Trunk, ...]
    is_refining: bool = False  # spends leftover budget around the optima, once per extension
    extension: int = 0


@dataclass(frozen=True)
class Finished:
    trunk: Trunk
    outcomes: tuple[Outcome, ...]  # per trial

    @property
    def runs(self) -> list[tuple[Trial, Outcome]]:
        return list(zip(self.trunk.trials, self.outcomes, strict=True))

    @property
    def flops(self) -> float:
        return sum(self.trunk.flops([outcome.steps for outcome in self.outcomes]))

    @property
    def seconds(self) -> float:
        new_steps = self.trunk.new_steps([outcome.steps for outcome in self.outcomes])
        pairs = zip(self.outcomes, new_steps, strict=True)
        return sum(outcome.seconds * steps / outcome.steps for outcome, steps in pairs)


class Lattice(Record):
    """Every trial that a study can make. Stored as study.json."""

    format_version: Literal[1] = 1
    ladder: Ladder
    precision: Precision
    data_digest: str
    extension: int = 0  # how often the study was given more budget, rungs or tokens

    def holds(self, width: int, point: Point) -> bool:
        """Past these limits a run would be meaningless, not merely poor."""
        most_sequences = self.ladder.max_batch_tokens(width) // self.ladder.study.model.seq_len
        steps = self.ladder.reference_tokens(width) / self._batch_tokens(point)
        return (
            -20 <= point.lr_log2 <= 3
            and 1 <= 2.0**point.sequences_log2 <= most_sequences
            and 2**-6 <= 2.0**point.decay_log2 <= steps / 4
        )

    def trunk(self, width: int, point: Point, lengths_tokens: Sequence[int]) -> Trunk:
        lr, batch_tokens = 2.0**point.lr_log2, self._batch_tokens(point)
        longest = self.ladder.reference_tokens(width)
        decay = weight_decay_for(
            timescale=2.0**-point.decay_log2, lr=lr, steps=longest / batch_tokens
        )
        recipes = (
            self.ladder.recipe(
                lr=lr,
                batch_tokens=batch_tokens,
                weight_decay=decay,
                tokens=tokens,
                warmup_of=longest,
            )
            for tokens in lengths_tokens
        )
        trials = tuple(
            self.trial(self.ladder.shape(width), recipe, point.replica) for recipe in recipes
        )
        return Trunk(point=point, trials=trials, is_shared=self.ladder.study.shares_trunks)

    def trial(self, shape: AnyShape, recipe: Recipe, replica: int = 0) -> Trial:
        return Trial(
            shape=shape,
            start=self.ladder.study.start,
            recipe=recipe,
            seq_len=self.ladder.study.model.seq_len,
            seed=self.ladder.study.training.seed + replica,
            precision=self.precision,
            data_digest=self.data_digest,
        )

    def _batch_tokens(self, point: Point) -> int:
        return int(self.ladder.study.model.seq_len * 2.0**point.sequences_log2)


def run_row(trial: Trial, outcome: Outcome | None = None) -> dict[str, Any]:
    """One row of runs.csv. Without an outcome, a run that could be made."""
    recipe, shape = trial.recipe, trial.shape
    return {
        "width": shape.width,
        "depth": shape.depth,
        "params_non_embedding": shape.params_non_embedding,
        "active_params": shape.active_non_embedding,
        **(
            {"num_experts": shape.experts, "top_k": shape.top_k} if isinstance(shape, Shape) else {}
        ),
        "tokens": recipe.tokens,
        "flops": trial.flops,
        "seq_len": trial.seq_len,
        "lr": recipe.lr,
        "batch_tokens": recipe.batch_tokens,
        "weight_decay": recipe.weight_decay,
        "loss": outcome and outcome.stable_loss,
        "status": outcome and outcome.status,
        "seed": trial.seed,
        "trunk": trial.trunk_id,
        **(outcome.scores if outcome else {}),
    }


def run_rows(history: Iterable[Finished]) -> list[dict[str, Any]]:
    return [run_row(*run) for finished in history for run in finished.runs]


def table_of(rows: Sequence[dict[str, Any]]) -> RunTable:
    def column(name: str) -> list[Any]:
        return [math.nan if row.get(name) is None else row[name] for row in rows]

    names = dict.fromkeys(name for row in rows for name in row)
    extra = [name for name in names if name in _EXTRA or SCORE_NAME.fullmatch(name)]
    return RunTable.of(
        params=column("params_non_embedding"),
        params_convention="params_non_embedding",
        extra={name: np.array(column(name)) for name in extra},
        **{
            name: column(name)
            for name in ("tokens", "flops", "lr", "batch_tokens", "weight_decay", "loss", "trunk")
        },
    )
