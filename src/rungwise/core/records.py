"""Frozen records that go to JSON and come back the same."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from rungwise.core.errors import InputError
from rungwise.core.files import read_json, write_whole


class Record(BaseModel):
    """Immutable, strict about unknown keys, and free of NaN, so that its JSON is strict too."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, fields: object, place: str) -> Self:
        """Validate a user's values; `place` names where they came from."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"{place}: {describe_invalid(error)}") from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        fields = read_json(Path(path))
        known = cls.model_fields.get("format_version")
        stored = fields.get("format_version") if isinstance(fields, dict) else None
        if known and isinstance(stored, int) and stored > known.default:
            raise InputError(
                f"{path} has format version {stored}, and this rungwise reads up to "
                f"{known.default}. Upgrade rungwise."
            )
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
