"""Slurm jobs through submitit. Each holds a few trunks, and outlives its coordinator.

Whether a job lives is asked of squeue: submitit asks sacct, which needs an accounting database.
A job answers in JSON, so that nothing in a study's folder is ever unpickled by a coordinator.
"""

import os
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from shutil import which
from typing import Any, Literal

import submitit
from submitit.core.utils import FailedJobError

from rungwise.core.errors import InputError, RunError
from rungwise.core.records import Record
from rungwise.sweep.execution import ExecutorSpec
from rungwise.sweep.jobs import Failure, Hardware, Job, describe_hardware, hide_gpus, names_in
from rungwise.sweep.workers import Workers

QUEUE_SECONDS = 30.0  # between two questions to the controller, which a whole site shares
_PACK_FLOPS = {1: 10**17, 0: 10**14}  # by GPUs per process: some minutes of work
_CPUS = {1: 4, 0: 1}
_SETUP = [
    'export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',  # Slurm 22.05 and 23.02 do not pass it on
    'unset "${!SLURM_CPU_BIND@}"',  # the cores of a job from which the sweep was started
]


class _Submitted(Record):
    format_version: Literal[1] = 1
    job_id: str
    answer: str  # the name of the file that it writes at its end
    results: tuple[str, ...]  # per trunk, its last result, relative to the study's folder


class _Answer(Record):
    format_version: Literal[1] = 1
    failure: Failure | None = None
    hardware: Hardware | None = None


class SlurmExecutor:
    def __init__(
        self, spec: ExecutorSpec, directory: Path, *, compile: bool, with_torch: bool
    ) -> None:
        if missing := [tool for tool in ("sbatch", "srun", "squeue") if not which(tool)]:
            raise InputError(
                f'executor.kind is "slurm", and there is no {missing[0]} here. Run the sweep on '
                "a login node."
            )
        self._spec, self._directory, self._folder = spec, directory, directory / "slurm"
        self._compile, self._with_torch = compile, with_torch
        self._hardware: Hardware | None = None
        self._open: dict[Future[Any], _Submitted] = {}
        self._earlier = [_Submitted.load(path) for path in sorted(self._folder.glob("*.job"))]
        self._has_worked = bool(self._earlier)
        self._asked_at = time.monotonic()

    def hardware(self) -> Hardware:
        if self._hardware is None:
            submitted = self._submit(partial(_describe, self._with_torch), processes=1)
            future = self._watch(submitted)
            while not future.done():
                time.sleep(0.2)
                self.poll()
            if future.exception():
                raise RunError(
                    f"The first Slurm job gave no answer. See {self._log(submitted)}. If that is "
                    f"missing, the nodes do not see {self._directory}: put --out on a filesystem "
                    "that they share."
                )
            self._hardware, self._has_worked = future.result(), True
        return self._hardware

    def start(self, waiting: list[Job]) -> dict[Future[Failure | None], list[Job]]:
        started: dict[Future[Failure | None], list[Job]] = {}
        left = {self._key(job): job for job in waiting}
        for submitted in [old for old in self._earlier if left.keys() & set(old.results)]:
            self._earlier.remove(submitted)
            if (self._folder / submitted.answer).exists():  # it failed, and may since be cured
                self._forget(submitted)
            else:
                pack = [left.pop(key) for key in submitted.results if key in left]
                started[self._watch(submitted)], self._asked_at = pack, -QUEUE_SECONDS
        if not self._has_worked:
            self.hardware()
        most = self._spec.workers
        packed = packs(list(left.values()), self._spec.pack_flops or _PACK_FLOPS[self._spec.gpus])
        for pack in packed[: max(0, most - len(self._open))] if most else packed:
            work = partial(_train, pack, self._compile, self._with_torch)
            submitted = self._submit(work, processes=pack[0].processes, jobs=pack)
            submitted.save(self._folder / f"{submitted.job_id}.job")
            started[self._watch(submitted)] = pack
        return started

    def poll(self) -> None:
        queued = self._queue()  # first, so that a job which ends just now has its answer read
        for future, submitted in list(self._open.items()):
            path = self._folder / submitted.answer
            is_gone = queued is not None and submitted.job_id not in queued
            if path.exists() or (is_gone and path.name in names_in(self._folder)):
                answer = _Answer.load(path)
                future.set_result(answer.hardware or answer.failure)
            elif is_gone:
                future.set_exception(RunError(f"see {self._log(submitted)}"))
            else:
                continue
            self._forget(self._open.pop(future))

    def close(self, *, gently: bool) -> None:
        """The jobs go on, and the next command adopts them."""

    def _queue(self) -> set[str] | None:
        """None while it is too early to ask, or the controller does not answer."""
        if time.monotonic() - self._asked_at < QUEUE_SECONDS:
            return None
        self._asked_at = time.monotonic()
        query = ["squeue", "--me", "--all", "--noheader", "--format=%i"]
        # A filter such as SQUEUE_PARTITION would make living jobs look lost.
        plain = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
        listed = subprocess.run(query, capture_output=True, text=True, env=plain)
        return None if listed.returncode else set(listed.stdout.split())

    def _submit(
        self, work: Callable[[], _Answer], *, processes: int, jobs: Sequence[Job] = ()
    ) -> _Submitted:
        spec, answer = self._spec, f"{uuid.uuid4().hex}.answer"
        executor = submitit.SlurmExecutor(self._folder)
        own = {key.replace("-", "_"): value for key, value in spec.sbatch.items()}
        executor.update_parameters(
            job_name="rungwise",
            partition=spec.partition,
            time=spec.minutes,
            ntasks_per_node=1,
            cpus_per_task=(spec.cpus or _CPUS[spec.gpus]) * processes,
            gpus_per_node=None if "gres" in own else spec.gpus * processes or None,
            stderr_to_stdout=True,
            wckey=None,
            setup=_SETUP,
            additional_parameters=own,
        )
        try:
            job = executor.submit(_answer, work, self._folder / answer, spec.gpus)
        except FailedJobError as error:
            raise InputError(
                f"Slurm refused a job: {str(error).strip()}\nCheck partition, minutes, cpus, gpus "
                "(0 trains on CPUs) and sbatch under [executor]."
            ) from None
        return _Submitted(job_id=job.job_id, answer=answer, results=tuple(map(self._key, jobs)))

    def _watch(self, submitted: _Submitted) -> Future[Any]:
        future: Future[Any] = Future()
        self._open[future] = submitted
        return future

    def _forget(self, submitted: _Submitted) -> None:
        for name in (f"{submitted.job_id}.job", submitted.answer):
            (self._folder / name).unlink(missing_ok=True)

    def _key(self, job: Job) -> str:
        return str(job.files.result(job.trials[-1]).relative_to(self._directory))

    def _log(self, submitted: _Submitted) -> Path:
        return self._folder / f"{submitted.job_id}_0_log.out"


def packs(jobs: Sequence[Job], most_flops: float) -> list[list[Job]]:
    """Trunks of one width share a job, and so its wait in the queue and its compilation."""
    packed: list[list[Job]] = []
    for job in jobs:
        for pack in packed:
            is_alike = pack[0].trials[0].shape == job.trials[0].shape and not job.is_target
            together = sum(each.trials[-1].flops for each in (*pack, job))
            if is_alike and pack[0].executor == job.executor and together <= most_flops:
                pack.append(job)
                break
        else:
            packed.append([job])
    return packed


# What follows runs on the nodes.


def _answer(work: Callable[[], _Answer], path: Path, gpus: int) -> None:
    # submitit would outlast scancel, and requeue on its own. Retries are the coordinator's.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if not gpus:
        hide_gpus()
    work().save(path)


def _describe(with_torch: bool) -> _Answer:
    return _Answer(hardware=describe_hardware(with_torch=with_torch))


def _train(pack: Sequence[Job], compile: bool, with_torch: bool) -> _Answer:
    """A sweep in small, on what Slurm has granted."""
    spec, processes = pack[0].executor, pack[0].processes
    here = ExecutorSpec(
        workers=None if spec.gpus else (spec.cpus or 1) * processes,
        processes=processes,
        processes_from_width=1,
        **spec.model_dump(include={"trials_per_gpu", "sharding", "silent_minutes", "arguments"}),
    )
    try:
        with Workers(here, compile=compile, with_torch=with_torch) as pool:
            pool.run(pack)
    except (InputError, RunError) as error:
        is_input = isinstance(error, InputError)
        return _Answer(failure=Failure(cause=str(error), kind="input" if is_input else "explained"))
    return _Answer()
