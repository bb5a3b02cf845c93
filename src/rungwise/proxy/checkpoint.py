"""Checkpoints, as safetensors: opening one runs no code.

There is no dropout, and the data's order is a function of the step, so weights, moments and the
losses so far are the whole state.
"""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rungwise.core.errors import InputError
from rungwise.core.files import drafting
from rungwise.core.trial import Trial

FORMAT_VERSION = "1"


@dataclass(frozen=True)
class Checkpoint:
    optimizer_state: dict[str, Tensor]
    losses: Tensor  # one per step made
    seconds: float

    def save(self, path: Path, trial: Trial) -> None:
        metadata = {
            "format_version": FORMAT_VERSION,
            "trial": trial.model_dump_json(),
            "seconds": repr(self.seconds),
        }
        with drafting(path) as draft:
            save_file({**self.optimizer_state, "losses": self.losses}, draft, metadata)

    @classmethod
    def load(cls, path: Path, trial: Trial) -> "Checkpoint":
        """Refuses a checkpoint that `trial` would not have reached by itself."""
        try:
            with safe_open(path, framework="pt") as stored:
                metadata, names = stored.metadata() or {}, stored.keys()
                tensors = {name: stored.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise InputError(
                f"{path} is damaged ({error}). Delete it to train this run again."
            ) from None
        if (version := metadata.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this rungwise reads {FORMAT_VERSION}."
            )
        losses = tensors.pop("losses")
        maker = Trial.model_validate_json(metadata["trial"])
        if maker.history_id(len(losses)) != trial.history_id(len(losses)):
            raise InputError(
                f"{path} belongs to a run with other settings "
                f"({'; '.join(maker.differences(trial))}). Use another output folder."
            )
        return cls(tensors, losses, float(metadata["seconds"]))
