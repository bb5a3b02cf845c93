"""Frozen records that go to JSON and come back the same."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rungwise.core.errors import InputError, require_file_within
from rungwise.core.files import read_json, write_whole

MAX_RECORD_BYTES = 100_000_000
_OTHER_FILES = {  # by a key that gives each away
    "model_type": "It is a model's config: plan for it with `rungwise plan --model FILE`.",
    "optima": "It is a fit: plan from it with `rungwise plan --fit FILE`.",
    "predictions": "It is what `rungwise fit --json` prints, which no command reads.",
    "settings": "It is a plan.",
}


class Record(BaseModel):
    """Immutable, strict about unknown keys, and free of NaN, so that its JSON is strict too."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    stored_as: ClassVar[str] = ""  # what its file is, for a user who names another

    @classmethod
    def parse(cls, fields: object, place: str) -> Self:
        """Validate a user's values; `place` names where they came from."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"{place}: {describe_invalid(error)}") from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        fields = read_fields(Path(path))
        known = cls.model_fields.get("format_version")
        stored = fields.get("format_version") if isinstance(fields, dict) else None
        if known and isinstance(stored, int) and stored > known.default:
            raise InputError(
                f"{path} has format version {stored}, and this rungwise reads up to "
                f"{known.default}. Upgrade rungwise."
            )
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        keys = fields.keys() if isinstance(fields, dict) else set()
        if cls.stored_as and len(required - keys) > len(required) / 2:
            found = next((f" {_OTHER_FILES[key]}" for key in _OTHER_FILES if key in keys), "")
            raise InputError(f"{path} is not {cls.stored_as}.{found.replace('FILE', str(path))}")
        return cls.parse(fields, str(path))

    def save(self, path: str | Path) -> None:
        write_whole(Path(path), self.model_dump_json(indent=2).encode() + b"\n")

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return self.parse({**dict(self), **changes}, type(self).__name__)

    def differences(self, other: "Record") -> list[str]:
        """What changes from this record to `other`, key by key."""
        changes = []
        for key, old in self:
            new = getattr(other, key, None)
            if isinstance(old, Record) and isinstance(new, type(old)):
                changes += [f"{key}.{change}" for change in old.differences(new)]
            elif old != new:
                changes.append(f"{key} was {old}, now {new}")
        return changes


def require_record_size(path: Path) -> None:
    require_file_within(
        path, MAX_RECORD_BYTES, "Name the plan, fit or config, not weights or data."
    )


def read_fields(path: Path) -> Any:
    require_record_size(path)
    return read_json(path)


def describe_invalid(error: ValidationError) -> str:
    """The first few faults, each with its key and value."""
    faults = []
    for fault in error.errors()[:3]:
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            faults.append(f"{key} is missing.")
        elif fault["type"] == "extra_forbidden":
            faults.append(f"{key} is not a known key.")
        elif fault["type"] == "value_error":
            faults.append(f"{key}: {fault['ctx']['error']}".removeprefix(": "))
        else:
            faults.append(f"{key or 'the content'} is {fault['input']!r:.60}: {fault['msg']}.")
    return " ".join(faults)
