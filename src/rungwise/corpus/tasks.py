"""Multiple-choice tasks, tokenized once with the data's own tokenizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, model_validator

from rungwise.core.errors import InputError, require_file_within
from rungwise.core.records import MAX_RECORD_BYTES, Record
from rungwise.corpus.sources import json_objects

if TYPE_CHECKING:
    from rungwise.corpus.encoding import Encoder

MOST_QUESTIONS = 2000  # per task: every run of a sweep answers them all


class _Written(Record):
    model_config = ConfigDict(extra="ignore")
    context: str = Field(pattern=r"\S")
    choices: tuple[str, ...] = Field(min_length=2)
    answer: NonNegativeInt

    @model_validator(mode="after")
    def _answerable(self) -> Self:
        if not all(map(str.strip, self.choices)):
            raise ValueError("a choice is empty.")
        if self.answer >= len(self.choices):
            raise ValueError(f"answer counts from 0, and there are {len(self.choices)} choices.")
        return self


class Question(Record):
    context: tuple[int, ...]
    choices: tuple[tuple[int, ...], ...]
    choice_bytes: tuple[int, ...]
    answer: int


class Tasks(Record):
    format_version: Literal[1] = 1
    questions: dict[str, tuple[Question, ...]] = Field(default_factory=dict)

    @property
    def chance(self) -> dict[str, float]:
        return {
            name: sum(1 / len(one.choices) for one in own) / len(own)
            for name, own in self.questions.items()
        }

    def require_fit(self, seq_len: int) -> None:
        """A context is cut from the left, but a choice must be scored whole."""
        for name, own in self.questions.items():
            if (longest := max(len(ids) for one in own for ids in one.choices)) > seq_len:
                raise InputError(
                    f"Task {name} has a choice of {longest:,} tokens, and seq_len is {seq_len:,}. "
                    "Leave that question out, or raise seq_len."
                )


def read_task(path: Path, encoder: "Encoder") -> tuple[Question, ...]:
    require_file_within(path, MAX_RECORD_BYTES, f"{MOST_QUESTIONS:,} questions are enough.")
    written = list(_read(path))
    if not written:
        raise InputError(f"{path} has no question.")
    count = min(len(written), MOST_QUESTIONS)
    picked = [written[number * len(written) // count] for number in range(count)]

    def ids(text: str) -> tuple[int, ...]:
        return tuple(encoder.tokenizer.encode(text, add_special_tokens=False).ids)

    questions = []
    for one in picked:
        # The gap belongs to the choice: that is how a tokenizer splits running text.
        context = one.context.rstrip()
        gap = one.context[len(context) :]
        choices = [gap + c if gap or c[0].isspace() else f" {c}" for c in one.choices]
        questions.append(
            Question(
                context=ids(context),
                choices=tuple(map(ids, choices)),
                choice_bytes=tuple(len(choice.encode()) for choice in choices),
                answer=one.answer,
            )
        )
    return tuple(questions)


def _read(path: Path) -> Iterator[_Written]:
    example = '{"context": "...", "choices": ["...", "..."], "answer": 0}'
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for place, fields in json_objects(lines, path, example):
                yield _Written.parse({key.lower(): value for key, value in fields.items()}, place)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
