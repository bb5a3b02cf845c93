"""A run that is yet to be made, and what came of it."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from rungwise.core.counts import Count
from rungwise.core.estimates import Estimate
from rungwise.core.parametrization import Optimizer
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.shape import OwnShape, Shape

Precision = Literal["bf16", "fp32"]
Sharding = Literal["ddp", "fsdp"]
SCORE_NAME = re.compile(r"(acc|bpb|nll)_[a-z0-9_]+")  # accuracy, or loss on the right answers
WARMUP_SHARE, DECAY_SHARE = 0.05, 0.2  # of a run, unless the user says otherwise


class Start(Record):
    """Trained weights to go on from."""

    checkpoint: str
    freeze: tuple[str, ...] = ()  # names of parameters or modules, with * as a wildcard
    digest: str = ""  # of the weights; a sweep fills it in


class Trial(Record):
    """All that decides the result of one run of the built-in trainer."""

    shape: Shape | OwnShape
    start: Start | None = None
    recipe: Recipe
    seq_len: Count
    seed: NonNegativeInt = 0
    precision: Precision
    data_digest: str
    guard: bool = True

    @model_validator(mode="after")
    def _whole_sequences(self) -> Self:
        if self.recipe.batch_tokens % self.seq_len:
            raise ValueError(
                f"A batch of {self.recipe.batch_tokens} tokens is not a whole number of "
                f"sequences of {self.seq_len}. Use a multiple of {self.seq_len}."
            )
        if self.recipe.qk_clip and (isinstance(self.shape, OwnShape) or self.shape.qk_norm):
            raise ValueError(
                "qk_clip needs the built-in model without qk_norm, which would undo it. "
                "Leave one of them out."
            )
        return self

    @property
    def fork_step(self) -> int:
        """Up to this step, the run does not depend on its own length."""
        schedule = self.recipe.schedule
        return self.recipe.steps - schedule.decay_steps if schedule.kind == "wsd" else 0

    def history_id(self, step: int) -> str:
        """Two trials with the same id have the same weights after `step` steps."""
        # Without defaults, a setting that a later release adds renames nothing.
        fields = self.model_dump(mode="json", exclude_defaults=True)
        if self.fork_step and step <= self.fork_step:
            del fields["recipe"]["steps"]
            schedule = fields["recipe"].setdefault("schedule", {})
            schedule.pop("decay_steps", None)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def trunk_id(self) -> str:
        return self.history_id(0)

    @property
    def flops(self) -> int:
        return self.recipe.tokens * self.shape.flops_per_token(self.seq_len)


class Intervention(Record):
    """One act of the guard. Steps count from 1."""

    kind: Literal["skip", "rollback", "rate cut"]
    step: int
    to_step: int | None = None  # of a rollback; the batches in between are left out
    lr_factor: float | None = None  # after a rate cut, of the planned rate

    def __str__(self) -> str:
        match self.kind:
            case "skip":
                return f"Skipped the update of step {self.step:,}."
            case "rollback":
                return f"Rolled back from step {self.step:,} to {self.to_step:,}, onto new batches."
            case "rate cut":
                return f"At step {self.step:,}, cut the rate to {self.lr_factor:g} of the plan's."


class Outcome(Record):
    format_version: Literal[1] = 1
    status: Literal["finished", "rescued", "diverged"]  # rescued: the guard had to step in
    loss: float | None  # validation, in nats per token
    steps: int  # fewer than planned if the run diverged
    seconds: float  # in optimizer steps, a shared trunk's included
    tokens_per_second: float
    curve: tuple[tuple[int, float], ...]  # tokens seen, mean training loss since the last point
    noise_scale_tokens: Estimate | None = None  # of the gradient, in the run's second half
    interventions: tuple[Intervention, ...] = ()
    scores: dict[str, float] = Field(default_factory=dict)  # acc_TASK and bpb_TASK
    caveats: tuple[str, ...] = ()

    @property
    def stable_loss(self) -> float | None:
        """What a search may go by: settings that needed rescue count as unstable."""
        return self.loss if self.status == "finished" else None


@dataclass(frozen=True)
class TrunkFiles:
    """The folder of the trials that share a trunk."""

    directory: Path

    def result(self, trial: Trial) -> Path:
        return self.directory / f"{trial.recipe.steps}-steps.json"

    def checkpoint(self, trial: Trial) -> Path:
        return self.result(trial).with_suffix(".safetensors")

    def metrics_log(self, trial: Trial) -> Path:
        return self.directory / f"{trial.recipe.steps}-steps.metrics.jsonl"

    @property
    def trunk_checkpoint(self) -> Path:
        return self.directory / "trunk.safetensors"

    def remove_checkpoints(self) -> None:
        """All but the trunk's, from which a longer horizon can go on."""
        for pattern in ("*-steps.safetensors", ".*.draft", ".tmp*"):  # the last: safetensors' own
            for path in self.directory.glob(pattern):
                path.unlink(missing_ok=True)


def default_init_std(width: int) -> float:
    """The usual 0.02 at width 1,024, with the same activations at any other width."""
    return float(0.64 / width**0.5)


def starting_lr(width: int, optimizer: Optimizer = "adamw") -> float:
    """A rough rate for a model of this width: where a search starts, not an optimum."""
    if optimizer == "sgd":
        return 0.5
    return max(0.5 / width, 3e-4) / (8 if optimizer == "lion" else 1)
