"""What to train on, as the user states it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from rungwise.core.counts import Count
from rungwise.core.records import Record

STDLIB = "stdlib"  # as a path: the interpreter's own standard library
DEFAULT_VOCAB = 2048
TaskName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]  # part of a column's name


class DataSpec(Record):
    paths: tuple[str, ...] = Field(min_length=1)  # files or folders
    validation_paths: tuple[str, ...] = ()  # none: hold out a part of `paths`
    tokenizer: str | None = None  # a tokenizer.json or its folder; None trains a byte-level BPE
    vocab: Count | None = None  # the BPE's size, or the model's vocabulary for ready ids
    text_field: str = "text"  # in JSON Lines and Parquet
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"  # headerless
    pad_id: NonNegativeInt | None = None  # targets with this id do not count in the loss
    max_epochs: PositiveFloat = 1.0
    tasks: dict[TaskName, str] = Field(default_factory=dict)  # files of multiple-choice questions
