"""What a worker does, under any executor. It loads the trainer by name, and reports in files."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from shutil import which
from typing import Literal

from rungwise.core.errors import InputError, RunError
from rungwise.core.records import Record
from rungwise.core.trial import Precision, Trial, TrunkFiles
from rungwise.sweep.execution import ExecutorSpec, TrainerSpec

ATTEMPTS = 3  # in a row that store nothing, when a worker is lost
BEAT_SECONDS = 2.0
MOST_PER_GPU = 4
_STALE_SECONDS = 30 * BEAT_SECONDS
_STEP_FLOPS_PER_THREAD = 10**10  # on less, threads mostly wait for each other
_WIDTH_THAT_FILLS_A_GPU = 1024
_MICRO_BATCH_TOKENS, _CUDA_CONTEXT_BYTES = 32_768, 2**30  # both generous


class Hardware(Record):
    gpus: int
    gpu_bytes: int = 0
    precision: Precision


class Failure(Record):
    """Why a job ended without its results. It says nothing about the recipe."""

    cause: str
    kind: Literal["input", "memory", "explained", "other"] = "other"


@dataclass(frozen=True)
class Job:
    """The trials of one trunk."""

    label: str
    trials: Sequence[Trial]
    files: TrunkFiles
    data: tuple[str, ...]  # the corpus's folder, or the paths that an own trainer reads
    is_target: bool = False  # trained alone, on the cores that it can use, and its weights are kept
    trainer: TrainerSpec | None = None
    executor: ExecutorSpec = field(default_factory=ExecutorSpec)

    @property
    def study_directory(self) -> Path:
        return self.files.directory.parents[1]

    @property
    def heartbeat_path(self) -> Path:
        return self.study_directory / "running" / f"{self.files.directory.name}.json"

    @property
    def processes(self) -> int:
        return self.executor.processes_for(self.trials[0].shape.width, is_target=self.is_target)

    @property
    def is_finished(self) -> bool:
        stored = names_in(self.files.directory)
        return all(self.files.result(trial).name in stored for trial in self.trials)

    def threads(self, cores: int) -> int:
        step_flops = self.trials[0].flops // self.trials[0].recipe.steps
        useful = step_flops // _STEP_FLOPS_PER_THREAD if self.is_target else 1
        return max(1, min(useful, cores) // self.processes)

    def per_gpu(self, gpu_bytes: int) -> int:
        """How many such jobs may share a GPU: narrow ones that together fill at most half of it."""
        if self.is_target or self.processes > 1:
            return 1
        if self.executor.trials_per_gpu or self.trainer:  # its appetite is unknown
            return self.executor.trials_per_gpu or 1
        shape, batch_tokens = self.trials[0].shape, self.trials[0].recipe.batch_tokens
        per_token = 40 * shape.width * shape.depth + 8 * shape.vocab
        activations = per_token * min(batch_tokens, _MICRO_BATCH_TOKENS)
        fitting = gpu_bytes // 2 // (_CUDA_CONTEXT_BYTES + 20 * shape.params + activations)
        return max(1, min(fitting, _WIDTH_THAT_FILLS_A_GPU // shape.width, MOST_PER_GPU))


class Heartbeat(Record):
    """A running job's sign of life. It is only shown: no decision rests on it."""

    format_version: Literal[1] = 1
    label: str
    host: str
    tokens_seen: int
    tokens: int

    @classmethod
    def read(cls, path: Path) -> "Heartbeat | None":
        with suppress(InputError, OSError):
            if time.time() - path.stat().st_mtime < _STALE_SECONDS:
                return cls.load(path)
        return None


def names_in(folder: Path) -> set[str]:
    """Listed, because NFS remembers for up to a minute that a file it was asked for is missing."""
    return {path.name for path in folder.glob("*")}


def hide_gpus() -> None:
    """Neither Ray nor every Slurm site hides those that were not asked for."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def describe_hardware(*, with_torch: bool) -> Hardware:
    if not with_torch:
        gpus = len(visible_gpus())
        return Hardware(gpus=gpus, precision="bf16" if gpus else "fp32")
    hardware = resolve_name("rungwise.proxy.hardware")
    properties, gpus = resolve_name("torch.cuda:get_device_properties"), hardware.gpu_count()
    gpu_bytes = min((properties(gpu).total_memory for gpu in range(gpus)), default=0)
    return Hardware(gpus=gpus, gpu_bytes=gpu_bytes, precision=hardware.best_precision())


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them, found without torch."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name not in ("", "-1")]
    if not which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True)
    return [] if found.returncode else found.stdout.split()


def run_job(job: Job, *, slot: int, threads: int, compile: bool) -> Failure | None:
    """Train what the trunk lacks, from GPU number `slot` on."""
    from filelock import FileLock

    try:
        # A job of a killed coordinator may still be at this trunk. Then its results are used.
        with FileLock(job.files.directory / ".lock"), _beating(job) as pulse:
            if job.trainer:
                train = resolve_name("rungwise.sweep.command:train_trunk")
                train(job, slot=slot, threads=threads, on_progress=pulse.report)
            else:
                resolve_name("rungwise.proxy.api:train_trunk")(
                    job.trials,
                    job.files,
                    Path(job.data[0]),
                    slot=slot,
                    threads=threads,
                    compile=compile,
                    keep_weights=job.is_target,
                    on_progress=pulse.report,
                    processes=job.processes,
                    sharding=job.executor.sharding,
                )
    except InputError as error:
        return Failure(cause=str(error), kind="input")
    except Exception as error:
        cause = str(error) if isinstance(error, RunError | OSError) else repr(error)
        is_memory = isinstance(error, MemoryError) or "out of memory" in cause.lower()
        return Failure(cause=cause, kind="memory" if is_memory else "other")
    return None


@dataclass
class _Pulse:
    tokens_seen: int = 0

    def report(self, tokens_seen: int) -> None:
        self.tokens_seen = tokens_seen


@contextmanager
def _beating(job: Job) -> Iterator[_Pulse]:
    pulse, ended, path = _Pulse(), threading.Event(), job.heartbeat_path
    host, tokens = socket.gethostname(), job.trials[-1].recipe.tokens

    def beat() -> None:
        while not ended.is_set():
            now = Heartbeat(
                label=job.label, host=host, tokens_seen=pulse.tokens_seen, tokens=tokens
            )
            with suppress(OSError):  # not synced either: a lost beat costs nothing
                path.parent.mkdir(exist_ok=True)
                path.with_suffix(".draft").write_text(now.model_dump_json(), encoding="utf-8")
                path.with_suffix(".draft").replace(path)
            ended.wait(BEAT_SECONDS)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield pulse
    finally:
        ended.set()
        thread.join()
        path.unlink(missing_ok=True)
