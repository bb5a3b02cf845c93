"""The two ends of a transfer, from a plan, a config.json, or a short description."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from rungwise.core.counts import Count
from rungwise.core.errors import InputError
from rungwise.core.named_schedules import ScheduleChoice, ScheduleName
from rungwise.core.parametrization import Parametrization
from rungwise.core.plan import Plan
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record, read_fields, require_record_size
from rungwise.core.schedules import Curve
from rungwise.core.shape import Shape
from rungwise.laws.sizes import ModelCounts
from rungwise.plan.architecture import (
    Architecture,
    architecture_of,
    parse_architecture,
    read_architecture,
)
from rungwise.plan.batch import count_steps, whole_sequences

_TUNED = ("weight_decay", "beta1", "beta2", "epsilon", "clip_norm", "z_loss", "init_std")
_CONTEXT = ("tokenizer", "data", "optimizer", "precision")


class Description(Record):
    """The keys of a description, beside those of `Shape`, which may stand in for `model`."""

    model: str | None = None  # a config.json, relative to the description
    tokens: Count | None = None
    seq_len: Count | None = None
    batch_tokens: Count | None = None
    lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    beta1: float | None = None
    beta2: float | None = None
    epsilon: PositiveFloat | None = None
    clip_norm: NonNegativeFloat | None = None
    z_loss: NonNegativeFloat | None = None
    init_std: PositiveFloat | None = None
    parametrization: Literal["standard", "mup", "completep"] = "standard"
    base_width: Count | None = None
    base_depth: Count | None = None
    schedule: ScheduleName = "cosine"
    warmup_steps: NonNegativeInt | None = None
    decay_share: float | None = None
    decay_curve: Curve | None = None
    floor: float | None = None
    dropout: float | None = Field(default=None, ge=0, lt=1)
    tokenizer: str | None = None
    data: str | None = None
    optimizer: str = "adamw"
    precision: str | None = None


@dataclass(frozen=True, kw_only=True)
class DescribedRun:
    """None is what the file does not say."""

    model: Architecture
    tokens: int | None = None
    seq_len: int | None = None
    batch_tokens: int | None = None
    settings: Recipe | None = None
    dropout: float = 0.0
    context: dict[str, str] = field(default_factory=dict)  # tokenizer, data, optimizer, precision
    assumed: tuple[str, ...] = ()  # settings that the description left to their defaults


def read_described_run(path: str | Path | Plan) -> DescribedRun:
    if isinstance(path, Plan):
        return _from_plan(path, "The plan")
    file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    fields = _read_toml(file) if file.suffix.lower() == ".toml" else read_fields(file)
    if not isinstance(fields, dict):
        raise InputError(f"{file} does not hold keys and values. Give a plan or a config.json.")
    if "model_type" in fields:
        model = parse_architecture(fields, str(file))
        return DescribedRun(model=model, dropout=model.dropout)
    if fields.keys() & {"settings", "format_version"}:
        return _from_plan(Plan.load(file), str(file))
    return _from_description(fields, file)


def _read_toml(file: Path) -> dict[str, Any]:
    require_record_size(file)
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML in UTF-8: {error}.") from None


def _from_plan(plan: Plan, place: str) -> DescribedRun:
    target = plan.target
    if target.shape:
        model = architecture_of(target.shape)
    elif plan.dimensions and target.params:
        counts = ModelCounts(
            params=target.params,
            embedding_params=target.params - (target.params_non_embedding or target.params),
            idle_params=target.params - (target.active_params or target.params),
        )
        model = Architecture(
            counts=counts,
            dimensions=plan.dimensions,
            vocab=0,
            kv_values_per_token=0,
            shape=None,
            design={},
        )
    else:
        raise InputError(f"{place} does not give the model's width and depth. Plan with --model.")
    return DescribedRun(
        model=model,
        tokens=plan.settings.tokens,
        seq_len=target.seq_len,
        batch_tokens=plan.settings.batch_tokens,
        settings=plan.settings,
        context={
            "optimizer": plan.settings.optimizer,
            "QK-clip": f"{plan.settings.qk_clip:g}" if plan.settings.qk_clip else "off",
        },
    )


def _from_description(fields: dict[str, Any], file: Path) -> DescribedRun:
    sizes = {key: value for key, value in fields.items() if key in Shape.model_fields}
    said = Description.parse({key: fields[key] for key in fields if key not in sizes}, str(file))
    if bool(said.model) == bool(sizes):
        raise InputError(
            f'{file}: give either model = "config.json", or width, depth, head_size, kv_heads, '
            "mlp_width and vocab."
        )
    if said.model:
        model = read_architecture(file.parent / said.model)
    else:
        model = architecture_of(Shape.parse(sizes, str(file)))
    usual = ("weight_decay", "beta1", "beta2", "epsilon", "schedule", "warmup_steps")
    return DescribedRun(
        model=model,
        tokens=said.tokens,
        seq_len=said.seq_len,
        batch_tokens=said.batch_tokens,
        settings=_settings(said, file) if said.lr else None,
        dropout=model.dropout if said.dropout is None else said.dropout,
        context={key: value for key in _CONTEXT if (value := getattr(said, key))},
        assumed=tuple(key for key in usual if key not in said.model_fields_set),
    )


def _settings(said: Description, file: Path) -> Recipe:
    if not (said.tokens and said.batch_tokens and said.seq_len):
        raise InputError(f"{file}: a rate means nothing without tokens, batch_tokens and seq_len.")
    whole_sequences(said.batch_tokens, said.seq_len)
    steps = count_steps(said.tokens, said.batch_tokens)
    choice = said.model_dump(include={"warmup_steps", "decay_share", "decay_curve", "floor"})
    schedule = ScheduleChoice.parse(choice | {"name": said.schedule}, str(file))
    rule = said.model_dump(include={"base_width", "base_depth"}) | {"kind": said.parametrization}
    fields = said.model_dump(include={"lr", "batch_tokens", *_TUNED}, exclude_none=True) | {
        "parametrization": Parametrization.parse(rule, str(file)),
        "steps": steps,
        "schedule": schedule.build(steps, warmup_steps=steps // 20),
    }
    return Recipe.parse(fields, str(file))
