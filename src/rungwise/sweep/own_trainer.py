"""What an own trainer is told of a run, and what a study must respect to use one."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from rungwise.core.errors import InputError
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.shape import Shape
from rungwise.core.trial import SCORE_NAME, Outcome, Trial
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.tasks import Tasks
from rungwise.sweep.execution import TrainerSpec
from rungwise.sweep.ladder import Ladder
from rungwise.sweep.study import Study
from rungwise.sweep.trunks import Lattice, Point

# Filled in at each launch.
PLACES = ("python", "processes", "out_dir", "result", "trial", "resume_from", "save_to")
_HELD_FIXED = ("optimizer", "beta1", "beta2", "epsilon", "clip_norm", "z_loss", "qk_clip")
_SAMPLE_BYTES = 2**16


class Assignment(Record):
    """One run, as it is handed to a trainer."""

    format_version: Literal[1] = 1
    id: str
    settings: dict[str, Any]
    trial: Trial

    @classmethod
    def of(cls, trial: Trial, data: Sequence[str]) -> Self:
        run_id = f"{trial.trunk_id}-{trial.recipe.steps}"
        return cls(id=run_id, settings=settings_of(trial, data), trial=trial)

    @staticmethod
    def path(study_directory: Path, run_id: str) -> Path:
        return study_directory / "trials" / run_id / "trial.json"


def settings_of(trial: Trial, data: Sequence[str]) -> dict[str, Any]:
    """Every setting under a flat name, which a command can use as a placeholder."""
    shape, recipe, rule = trial.shape, trial.recipe, trial.recipe.parametrization
    return {
        **shape.model_dump(exclude={"source_digest"}),
        **({"heads": shape.heads} if isinstance(shape, Shape) else {}),
        **recipe.model_dump(exclude={"parametrization", "schedule", "batch_ramp"}),
        "parametrization": rule.kind,
        "base_width": rule.base_width or shape.width,
        "base_depth": rule.base_depth or shape.depth,
        "seq_len": trial.seq_len,
        "batch_sequences": recipe.batch_tokens // trial.seq_len,
        "tokens": recipe.tokens,
        "warmup_steps": recipe.schedule.warmup_steps,
        "decay_steps": recipe.schedule.decay_steps,
        "decay_start_step": trial.fork_step,
        "seed": trial.seed,
        "precision": trial.precision,
        "data": data[0] if len(data) == 1 else ",".join(data),
        **({"checkpoint": trial.start.checkpoint} if trial.start else {}),
    }


def reported(
    trial: Trial,
    loss: float | None,
    *,
    seconds: float = 0.0,
    curve: Sequence[tuple[int, float]] = (),
    scores: Mapping[str, float] | None = None,
    caveats: Sequence[str] = (),
) -> Outcome:
    """A diverged run is charged in full: when it stopped is not known."""
    return Outcome(
        status="diverged" if loss is None else "finished",
        loss=loss,
        steps=trial.recipe.steps,
        seconds=seconds,
        tokens_per_second=trial.recipe.tokens / seconds if seconds else 0.0,
        curve=tuple(curve),
        scores=checked_scores(scores or {}),
        caveats=tuple(caveats),
    )


def checked_scores(scores: Mapping[str, Any]) -> dict[str, float]:
    for name, score in scores.items():
        if not SCORE_NAME.fullmatch(name):
            raise InputError(f"{name!r} is no score. Name it acc_TASK, bpb_TASK or nll_TASK.")
        most = 1 if name.startswith("acc") else math.inf
        if type(score) is bool or not isinstance(score, int | float) or not 0 <= score <= most:
            raise InputError(
                f"{name} is {score!r:.40}. An accuracy lies from 0 to 1, and a loss above 0."
            )
    return dict(scores)


@dataclass(frozen=True)
class OwnData:
    """Files that only the trainer reads. They are fingerprinted, so that a change is noticed."""

    paths: tuple[str, ...]
    vocab: int
    digest: str
    bytes_per_token = None
    tasks = Tasks()

    @classmethod
    def of(cls, spec: DataSpec) -> Self:
        if spec.vocab is None:
            raise InputError("With [trainer], give data.vocab: a run's cost depends on it.")
        if spec.tasks:
            raise InputError(
                "data.tasks is for the built-in trainer. Let yours report acc_TASK and bpb_TASK "
                "beside its loss."
            )
        digest = hashlib.sha256()
        for path in map(Path, (*spec.paths, *spec.validation_paths)):
            if not path.exists():
                raise InputError(
                    f"There is no {path}. With [trainer], data.paths names what the trainer reads "
                    "or, for remote data, a file that lists it."
                )
            for file in _files_in(path):
                size = file.stat().st_size
                with file.open("rb") as content:
                    digest.update(b"%d:" % size + content.read(_SAMPLE_BYTES))
                    content.seek(max(0, size - _SAMPLE_BYTES))
                    digest.update(content.read())
        return cls(spec.paths, spec.vocab, digest.hexdigest()[:16])

    def require(self, tokens: int, seq_len: int) -> None:
        """How many tokens there are is known to the trainer alone."""


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file())
    return sorted(f for f in files if not any(p.startswith(".") for p in f.relative_to(path).parts))


def without_silent_mup(study: Study) -> Study:
    """A muP rate is for the base width. Applied as it is to a wider model, it is far too high."""
    training = study.training
    if study.trainer is None or study.trainer.applies_mup or training.parametrization == "standard":
        return study
    if "parametrization" in training.model_fields_set:
        raise InputError(
            'training.parametrization is "mup", and the trainer is not known to apply it. Set '
            'trainer.applies_mup = true if it does, or else parametrization = "standard".'
        )
    return study.replace(training=training.replace(parametrization="standard"))


def require_passed(trainer: TrainerSpec, ladder: Ladder) -> None:
    """Refuse a command that would ignore what the study states, or that names what is not."""
    study, width = ladder.study, ladder.widths[0]
    point = Point(lr_log2=0, sequences_log2=0, decay_log2=0)
    lattice = Lattice(ladder=ladder, precision="fp32", data_digest="")
    trial = lattice.trunk(width, point, ladder.lengths_of(width)).trials[0]
    known = [*settings_of(trial, study.data.paths), *PLACES]
    if unknown := sorted(trainer.placeholders - set(known)):
        raise InputError(
            f"trainer.command has {{{unknown[0]}}}, which is no setting of this study. Choose "
            f"from {', '.join(known)}."
        )
    if not trainer.command or "trial" in trainer.placeholders:
        return
    is_deeper = study.ladder.depth not in (None, study.model.depth)
    has_base = trial.recipe.parametrization.base_width is not None
    needed = {
        "depth": is_deeper,
        "base_width": has_base,
        "base_depth": has_base and is_deeper,
        "checkpoint": study.start is not None,
        "precision": study.training.precision is not None,
        "processes": study.executor.processes > 1,
        **{
            name: getattr(trial.recipe, name) != Recipe.model_fields[name].default
            for name in _HELD_FIXED
        },
    }
    for name in needed:
        if needed[name] and name not in trainer.placeholders:
            raise InputError(
                f"trainer.command lacks {{{name}}}, on which this study relies: the trainer would "
                "silently use its own value. Pass it."
            )


def require_variants_passed(study: Study) -> None:
    """Otherwise the variants would be one and the same run."""
    trainer = study.trainer
    if trainer is None or not trainer.command or "trial" in trainer.placeholders:
        return
    passed_as = {
        "paths": {"data"},
        "mlp_ratio": {"mlp_width"},
        "heads_per_kv_head": {"kv_heads"},
        "head_size": {"head_size", "heads"},
        "warmup_share": {"warmup_steps"},
        "decay_share": {"decay_steps", "decay_start_step"},
    }
    for name, changes in study.variants.items():
        for key in (key for _, table in changes for key in table):
            if trainer.placeholders.isdisjoint(names := passed_as.get(key, {key})):
                raise InputError(
                    f"Variant {name} changes {key}, and trainer.command lacks {{{min(names)}}}. "
                    "Pass it."
                )


def unstated(trainer: TrainerSpec) -> list[str]:
    """A caveat on the settings that the plan lists, and that the trainer chose for itself."""
    own = [name for name in (*_HELD_FIXED[:5], "init_std") if name not in trainer.placeholders]
    if not own or "trial" in trainer.placeholders:
        return []
    return [
        f"The trainer was not given {', '.join(own)}. Keep its own values for the target, whatever "
        "the plan's settings say."
    ]
