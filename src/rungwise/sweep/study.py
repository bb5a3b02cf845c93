"""The study file: what the user states about data, architecture, target and budget."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from rungwise.core.counts import Count
from rungwise.core.errors import InputError
from rungwise.core.parametrization import MuonScaling, Optimizer
from rungwise.core.records import Record
from rungwise.core.shape import Shape
from rungwise.core.trial import DECAY_SHARE, WARMUP_SHARE, Precision, Start
from rungwise.corpus.spec import STDLIB, DataSpec
from rungwise.plan.architecture import read_architecture
from rungwise.sweep.execution import ExecutorSpec, TrainerSpec

MAX_VARIANTS = 12
_AS_IN_SHAPE = (
    *("qk_norm", "tied_embeddings", "rope_theta"),
    *("experts", "top_k", "shared_experts", "attention", "softmax_every"),
)


class Architecture(Record):
    """What the rungs and the target have in common."""

    source: str | None = None  # a config.json or module:function, in place of the built-in model
    depth: Count
    head_size: Count
    seq_len: Count
    mlp_ratio: PositiveFloat = 3.0
    heads_per_kv_head: Count = 1
    qk_norm: bool = False
    tied_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    experts: Count = 1
    top_k: Count = 1
    shared_experts: NonNegativeInt = 0
    attention: Literal["softmax", "linear", "hybrid"] = "softmax"
    softmax_every: Count = 4

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        for key in ("mlp_ratio", *_AS_IN_SHAPE):
            if self.source and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for the built-in model. With source, leave it out.")
        return self

    @property
    def width_step(self) -> int:
        return self.head_size * self.heads_per_kv_head

    def built_in(self, width: int, depth: int, vocab: int) -> Shape:
        sizes = {
            "width": width,
            "depth": depth,
            "head_size": self.head_size,
            "kv_heads": width // self.width_step,
            "mlp_width": max(1, round(self.mlp_ratio * width)),
            "vocab": vocab,
        }
        return Shape.parse(sizes | self.model_dump(include=set(_AS_IN_SHAPE)), "The model")


class Target(Record):
    width: Count
    tokens: Count


class Budget(Record):
    """For the ladder alone: training the target is extra."""

    flops: Count | None = None
    target_runs: PositiveFloat | None = None

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if (self.flops is None) == (self.target_runs is None):
            raise ValueError("give either flops or target_runs.")
        return self


class LadderChoices(Record):
    """What is left out is laid out from the budget."""

    widths: tuple[Count, ...] | None = Field(default=None, min_length=2, max_length=12)
    depth: Count | None = None  # of the rungs; default: the target's
    longest_tokens: Count | None = None
    lengths: int = Field(default=3, ge=2, le=8)
    layout: Literal["grid", "isoflop"] = "grid"  # isoflop: wider rungs are shorter, at equal cost


class Training(Record):
    optimizer: Optimizer = "adamw"
    muon_scaling: MuonScaling = "rms"
    qk_clip: PositiveFloat | None = None
    parametrization: Literal["mup", "standard"] = "mup"
    warmup_share: float = Field(default=WARMUP_SHARE, ge=0, lt=1)
    decay_share: float = Field(default=DECAY_SHARE, gt=0, lt=1)
    beta1: float = Field(default=0.9, ge=0, lt=1)
    beta2: float = Field(default=0.95, ge=0, lt=1)
    clip_norm: NonNegativeFloat = 1.0
    z_loss: NonNegativeFloat = 0.0
    seed: NonNegativeInt = 0
    precision: Precision | None = None


class Changes(Record):
    """What sets one variant apart: keys of the study's own tables."""

    data: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)


class Study(Record):
    data: DataSpec
    model: Architecture
    target: Target
    budget: Budget
    ladder: LadderChoices = LadderChoices()
    training: Training = Training()
    start: Start | None = None
    executor: ExecutorSpec = ExecutorSpec()
    trainer: TrainerSpec | None = None
    variants: dict[str, Changes] = Field(default_factory=dict)  # the first is the baseline

    @property
    def shares_trunks(self) -> bool:
        """Whether a longer run goes on from a shorter one's fork, or pays for every step."""
        return self.trainer is None or self.trainer.resumes

    def variant(self, name: str) -> Self:
        """The study of one variant alone."""
        tables = {key: dict(getattr(self, key)) | own for key, own in self.variants[name] if own}
        return self.parse(dict(self) | tables | {"variants": {}}, f"variants.{name}")

    @model_validator(mode="after")
    def _variants_compare(self) -> Self:
        if self.variants and not 2 <= len(self.variants) <= MAX_VARIANTS:
            raise ValueError(
                f"list 2 to {MAX_VARIANTS} variants. An empty table, such as [variants.baseline], "
                "is the study as it stands."
            )
        for name, changes in self.variants.items():
            if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,59}", name):
                raise ValueError(
                    f"variant {name!r} names a folder: use lower-case letters, digits, _ . and -."
                )
            is_fixed = self.data.tokenizer and self.data.validation_paths
            if changes.data and not (is_fixed and changes.data.keys() <= {"paths", "max_epochs"}):
                raise ValueError(
                    f"variant {name} changes the data, and losses compare only on one tokenizer "
                    "and validation set. Give data.tokenizer and data.validation_paths, and let "
                    "variants change only data.paths and data.max_epochs."
                )
        return self

    @model_validator(mode="after")
    def _widths_fit(self) -> Self:
        for width in (self.target.width, *(self.ladder.widths or ())):
            if width % self.model.width_step:
                raise ValueError(
                    f"width {width} is not a multiple of head_size x heads_per_kv_head, "
                    f"{self.model.width_step}."
                )
        if self.start and (self.ladder.widths or self.ladder.depth):
            raise ValueError(
                "a checkpoint has one size: with [start], leave out ladder.widths and depth."
            )
        return self


def read_study(path: str | Path) -> Study:
    """Paths in the file are relative to the file."""
    path = Path(path)
    try:
        fields = _lower_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Text and counts such as "7B" need quotes.'
        ) from None

    def locate(name: str) -> str:
        return name if name == STDLIB else str(path.resolve().parent / Path(name).expanduser())

    def source_at(source: str) -> str:
        return locate(source) if ":" not in source or ".py:" in source else source

    model = fields.get("model")
    if isinstance(model, dict) and isinstance(source := model.get("source"), str):
        model["source"] = source_at(source)
        if ":" not in source:
            _fill_from_config(fields, Path(model["source"]))
    study = Study.parse(fields, str(path))
    variants = {}
    for name, changes in study.variants.items():
        own = study.variant(name)
        if "paths" in changes.data:
            changes = changes.replace(data=changes.data | {"paths": [*map(locate, own.data.paths)]})
        if own.model.source and "source" in changes.model:
            changes = changes.replace(model=changes.model | {"source": source_at(own.model.source)})
        variants[name] = changes
    start = study.start and study.start.replace(checkpoint=locate(study.start.checkpoint))
    data = study.data.replace(
        paths=tuple(map(locate, study.data.paths)),
        validation_paths=tuple(map(locate, study.data.validation_paths)),
        tokenizer=study.data.tokenizer and locate(study.data.tokenizer),
        tasks={name: locate(file) for name, file in study.data.tasks.items()},
    )
    trainer = study.trainer and study.trainer.located(path.resolve().parent)
    return study.replace(data=data, start=start, trainer=trainer, variants=variants)


def _fill_from_config(fields: dict[str, Any], config: Path) -> None:
    """Sizes that the study leaves out are the config's own."""
    model, target, data = fields["model"], fields.get("target"), fields.get("data")
    if not isinstance(target, dict) or not isinstance(data, dict):
        return
    if {"depth", "head_size"} <= model.keys() and "width" in target:
        return
    native = read_architecture(config)
    model.setdefault("depth", native.dimensions.depth)
    model.setdefault("head_size", native.dimensions.head_size)
    target.setdefault("width", native.dimensions.width)
    if "tokenizer" in data:
        data.setdefault("vocab", native.vocab)


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {
        key.lower(): _lower_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
    if len(lowered) < len(table):
        raise InputError(f"Two of these keys differ only in letter case: {', '.join(table)}.")
    return lowered


def write_example_study(path: str | Path) -> None:
    """The commented study that the demo runs. An existing file is never replaced."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(files(__package__).joinpath("example.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} exists already. Name another file, or delete it.") from None
