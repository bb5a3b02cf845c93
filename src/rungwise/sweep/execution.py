"""The study's two optional tables on how its runs are made: [executor] and [trainer]."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rungwise.core.counts import Count
from rungwise.core.records import Record

# ${NAME} and JSON's braces are left alone.
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}")
# What differs between the runs of every ladder, each by any of its names.
_SWEPT = (
    ("width",),
    ("lr",),
    ("batch_tokens", "batch_sequences"),
    ("weight_decay",),
    ("steps", "tokens"),
    ("warmup_steps",),
    ("decay_steps", "decay_start_step"),
    ("seed",),
)
_ONLY_FOR = {"ray": ("address",), "slurm": ("partition", "minutes", "sbatch", "pack_flops")}


class ExecutorSpec(Record):
    """Where the runs are made. It may change between two commands of one study."""

    kind: Literal["local", "ray", "slurm"] = "local"
    workers: PositiveInt | None = None  # the most jobs at once
    gpus: Literal[0, 1] = 1  # to ask a cluster for, per process
    cpus: PositiveInt | None = None  # likewise
    trials_per_gpu: int | None = Field(default=None, ge=1, le=16)  # default: by the trial's size
    processes: PositiveInt = 1  # for the target, on one node
    processes_from_width: Count | None = None  # rungs this wide take as many
    sharding: Literal["ddp", "fsdp"] = "ddp"
    address: str | None = None
    partition: str | None = None
    minutes: PositiveInt = 240  # per job; a run that needs more goes on in the next
    sbatch: dict[str, str | int | Literal[True]] = Field(default_factory=dict)
    pack_flops: Count | None = None  # trunks share a job up to this cost
    silent_minutes: PositiveFloat = 30  # an own trainer that prints nothing for so long has hung
    arguments: tuple[str, ...] = ()  # added to an own trainer's command; they must not move a loss

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.kind == "ray" and not self.address:
            raise ValueError('Ray needs the address of a running cluster, such as "head:6379".')
        for kind, keys in _ONLY_FOR.items():
            for key in keys:
                default = type(self).model_fields[key].get_default(call_default_factory=True)
                if self.kind != kind and getattr(self, key) != default:
                    raise ValueError(f'{key} is for kind = "{kind}". Set that, or leave it out.')
        for key, value in self.sbatch.items():
            if not re.fullmatch(r"[a-z][\w-]*", key) or "\n" in str(value):
                raise ValueError(
                    f"sbatch.{key} is not an option. Give its long name without the dashes, and a "
                    "value of one line."
                )
        return self

    def processes_for(self, width: int, *, is_target: bool) -> int:
        is_wide = self.processes_from_width is not None and width >= self.processes_from_width
        return self.processes if is_target or is_wide else 1


class TrainerSpec(Record):
    """The user's own trainer, in place of the built-in one."""

    command: tuple[str, ...] = ()  # none: the runs are handed out by `ask`
    folder: str = "."  # where the command runs
    applies_mup: bool = False  # otherwise the ladder is in the standard parametrization
    log: str | None = None  # inside {out_dir}; default: what the command prints
    loss: Literal["validation", "training"] = "validation"

    @model_validator(mode="after")
    def _takes_what_is_swept(self) -> Self:
        if not self.command:
            return self
        for names in () if "trial" in self.placeholders else _SWEPT:
            if self.placeholders.isdisjoint(names):
                raise ValueError(
                    f"the command lacks {' or '.join(f'{{{name}}}' for name in names)}, which "
                    "differs between runs: the trainer would silently use its own value. Pass it."
                )
        if len(self.placeholders & {"resume_from", "save_to"}) == 1:
            raise ValueError("{resume_from} and {save_to} go together. Pass both or neither.")
        if self.log and ("result" in self.placeholders or "out_dir" not in self.placeholders):
            raise ValueError("log is a path inside {out_dir}. Pass that, and leave out {result}.")
        return self

    @property
    def placeholders(self) -> set[str]:
        return {name for word in self.command for name in PLACEHOLDER.findall(word)}

    @property
    def resumes(self) -> bool:
        return "resume_from" in self.placeholders

    def located(self, folder: Path) -> Self:
        return self.replace(folder=str(folder.resolve() / Path(self.folder).expanduser()))

    def differences(self, other: Record) -> list[str]:
        """The trainer may move, as the data may."""
        return [change for change in super().differences(other) if not change.startswith("folder ")]
