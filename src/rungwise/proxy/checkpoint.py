"""Checkpoints, as safetensors: opening one runs no code.

The data's order and any dropout are functions of the step, so no random state is stored.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rungwise.core.errors import InputError
from rungwise.core.files import drafting
from rungwise.core.runs import Floats
from rungwise.core.sentry import Memory
from rungwise.core.trial import Trial
from rungwise.proxy.learner import State, prefixed, under

FORMAT_VERSION = "1"
_STATE = "weights/", "buffers/", "optimizer/"
_HISTORY = "losses", "grad_norms", "updated"


class DamagedCheckpointError(InputError):
    """The file is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    trial: Trial
    state: State
    history: Floats  # per step made: loss, gradient norm, and 1 unless the guard skipped it
    guard: Memory
    snapshots: dict[int, State]  # the guard's, by step
    noise: Tensor  # per window of steps, a NoiseSample; NaN where none was taken
    seconds: float
    micro_batch_tokens: int

    @property
    def weights(self) -> dict[str, Tensor]:
        return under("weights/", self.state)

    @property
    def furthest_step(self) -> int:
        """The state depends on every step up to here, also on those that were rolled back."""
        return max(len(self.history), self.guard.furthest_step)

    def save(self, path: Path) -> None:
        columns = [torch.tensor(column, dtype=torch.float32) for column in self.history.T]
        tensors = self.state | dict(zip(_HISTORY, columns, strict=True)) | {"noise": self.noise}
        for step, snapshot in self.snapshots.items():
            tensors |= prefixed(f"snapshots/{step}/", snapshot)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "trial": self.trial.model_dump_json(),
            "seconds": repr(self.seconds),
            "micro_batch_tokens": str(self.micro_batch_tokens),
            "guard": self.guard.model_dump_json(),
        }
        metadata["checksum"] = _checksum(tensors, metadata)
        with drafting(path) as draft:
            try:
                save_file(tensors, draft, metadata)
            except SafetensorError as error:
                if code := re.search(r"os error (\d+)", str(error)):
                    raise OSError(int(code[1]), str(error), str(path)) from None
                raise

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, framework="pt") as stored:
                metadata, names = stored.metadata() or {}, stored.keys()
                tensors = {name: stored.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise _damaged(path, str(error)) from None
        if (version := metadata.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} is not a rungwise checkpoint of format {FORMAT_VERSION}: its format "
                f"version is {version}."
            )
        if metadata.pop("checksum", None) != _checksum(tensors, metadata):
            raise _damaged(path, "its checksum differs")
        guard = Memory.model_validate_json(metadata["guard"])
        return cls(
            trial=Trial.model_validate_json(metadata["trial"]),
            state={n: t for n, t in tensors.items() if n.startswith(_STATE)},
            history=torch.stack([tensors[name] for name in _HISTORY], dim=1).double().numpy(),
            guard=guard,
            snapshots={step: under(f"snapshots/{step}/", tensors) for step in guard.snapshots},
            noise=tensors["noise"],
            seconds=float(metadata["seconds"]),
            micro_batch_tokens=int(metadata["micro_batch_tokens"]),
        )


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """safetensors notices a file that is cut short, but not blocks that were never written."""
    checksum = zlib.crc32(repr((sorted(metadata.items()), sorted(tensors))).encode())
    for name in sorted(tensors):
        raw = tensors[name].reshape(-1).view(torch.uint8)
        checksum = zlib.crc32(raw.numpy().data, checksum)
    return str(checksum)


def _damaged(path: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged ({cause}). Delete it to train its run again.")
