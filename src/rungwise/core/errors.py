"""The failures that reach a user as one message."""

from importlib.util import find_spec
from pathlib import Path


class InputError(ValueError):
    """Bad input, or a question that the data cannot answer: the place, the value, the remedy."""


class RunError(RuntimeError):
    """A training run failed for a reason that says nothing about its recipe."""


def require_file_within(path: Path, most_bytes: int, remedy: str) -> None:
    """Refuse a file before it is read. A missing one is left for its reader to report."""
    if path.is_file() and (size := path.stat().st_size) > most_bytes:
        has, limit = (f"{count / 1e6:,.0f} MB" for count in (size, most_bytes))
        raise InputError(f"{path} has {has}, and the limit is {limit}. {remedy}")


def require_train_extra(*modules: str) -> None:
    """Name the extra to install, before an import fails deep inside a command."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f"This needs {module}, which comes with the [train] extra. "
                'In the rungwise checkout, run: pip install ".[train]"'
            )
