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
from rungwise.core.trial import Trial

FORMAT_VERSION = "1"


class DamagedCheckpointError(InputError):
    """The file is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    trial: Trial
    weights: dict[str, Tensor]
    optimizer_state: dict[str, Tensor]
    losses: Tensor  # one per step made
    noise: Tensor  # per window of steps, a NoiseSample; NaN where none was taken
    seconds: float

    def save(self, path: Path) -> None:
        tensors = {"losses": self.losses, "noise": self.noise}
        for prefix, part in (("weights", self.weights), ("optimizer", self.optimizer_state)):
            tensors |= {f"{prefix}/{name}": tensor.contiguous() for name, tensor in part.items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "trial": self.trial.model_dump_json(),
            "seconds": repr(self.seconds),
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

        def under(prefix: str) -> dict[str, Tensor]:
            return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

        return cls(
            trial=Trial.model_validate_json(metadata["trial"]),
            weights=under("weights/"),
            optimizer_state=under("optimizer/"),
            losses=tensors["losses"],
            noise=tensors["noise"],
            seconds=float(metadata["seconds"]),
        )


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """safetensors notices a file that is cut short, but not blocks that were never written."""
    checksum = zlib.crc32(repr((sorted(metadata.items()), sorted(tensors))).encode())
    for name in sorted(tensors):
        raw = tensors[name].detach().cpu().reshape(-1).view(torch.uint8)
        checksum = zlib.crc32(raw.numpy().data, checksum)
    return str(checksum)


def _damaged(path: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged ({cause}). Delete it to train its run again.")
