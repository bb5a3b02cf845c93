"""Files that are whole or absent, whenever the process is killed."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rungwise.core.errors import InputError, RunError


class NotJsonError(InputError):
    """A file that is cut short, or that never was JSON."""


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(
            f"The disk has no room for {path} ({error.strerror}). Earlier files are intact: free "
            "some space, and run the same command again."
        ) from None
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def sole_writer(directory: Path) -> Iterator[None]:
    """Keep a second command out of `directory`. The lock ends with the process."""
    from filelock import FileLock, Timeout  # slow to import, and few commands need it

    directory.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another rungwise process is working in {directory}. Wait for it, or stop it."
        ) from None
    with held:
        yield


def write_whole(path: Path, payload: bytes) -> None:
    with drafting(path) as draft:
        draft.write_bytes(payload)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise NotJsonError(f"{path} is not valid JSON: {error}.") from None
