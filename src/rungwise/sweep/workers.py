"""One polling loop over the executors: it starts jobs, retries lost ones and reports failures."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol, Self

from rungwise.core.errors import InputError, RunError
from rungwise.core.trial import Precision
from rungwise.sweep.execution import ExecutorSpec
from rungwise.sweep.jobs import ATTEMPTS, BEAT_SECONDS, Failure, Hardware, Heartbeat, Job
from rungwise.sweep.on_local import LocalExecutor

_POLL_SECONDS = 0.5
_CLUSTERS = {"ray": ("ray", "RayExecutor"), "slurm": ("submitit", "SlurmExecutor")}

# A future's result is the failure, if any. It raises if the worker was lost.
Running = dict[Future[Failure | None], list[Job]]


class Executor(Protocol):
    def hardware(self) -> Hardware:
        """What a worker has. It is refused here if it cannot see the study's folder."""

    def start(self, waiting: list[Job]) -> Running:
        """Start, or adopt, those of these jobs for which there is room."""

    def poll(self) -> None:
        """Settle the futures that do not settle themselves."""

    def close(self, *, gently: bool) -> None: ...


class Workers:
    def __init__(
        self,
        spec: ExecutorSpec | None = None,
        directory: Path = Path(),
        *,
        count: int | None = None,
        compile: bool = True,
        with_torch: bool = True,
    ) -> None:
        spec = spec or ExecutorSpec()
        self.spec = spec.replace(workers=count) if count else spec
        self._directory = directory.absolute()
        self._options = {"compile": compile, "with_torch": with_torch}
        self._local = LocalExecutor(self.spec, **self._options)
        self._opened: list[Executor] = [self._local]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        for executor in self._opened:
            executor.close(gently=error is None)

    @cached_property
    def _executor(self) -> Executor:
        if (kind := self.spec.kind) != "local":
            library, name = _CLUSTERS[kind]
            if find_spec(library) is None:
                raise InputError(
                    f'executor.kind = "{kind}" needs {library}. In the rungwise checkout, run: '
                    f'pip install ".[{kind}]"'
                )
            cluster = resolve_name(f"rungwise.sweep.on_{kind}:{name}")
            self._opened.append(cluster(self.spec, self._directory, **self._options))
        return self._opened[-1]

    @property
    def precision(self) -> Precision:
        return self._executor.hardware().precision

    def start(self) -> None:
        """Connect, or have the first worker load torch while the caller does something else."""
        if self._executor is self._local:
            self._local.warm_up()

    def call(self, function: str, *arguments: object) -> Any:
        """Run `module:function` in another process of this machine, because it needs torch."""
        return self._local.call(function, *arguments)

    def run(
        self,
        jobs: Sequence[Job],
        on_progress: Callable[[Sequence[Heartbeat]], None] = lambda running: None,
        on_done: Callable[[Job], None] = lambda job: None,
        on_message: Callable[[str], None] = lambda sentence: None,
    ) -> None:
        """Finish every job. After a failure none is started, and the running ones may end."""
        waiting = [replace(job, executor=self.spec) for job in jobs]
        running: Running = {}
        failures: list[Exception] = []
        retries, shown_at = _Retries(), time.monotonic()
        while running or (waiting and not failures):
            if waiting and not failures:
                started = self._executor.start(waiting)
                taken = {id(job) for pack in started.values() for job in pack}
                waiting = [job for job in waiting if id(job) not in taken]
                running |= started
            self._executor.poll()
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                pack = running.pop(future)
                for job in pack:
                    if job.is_finished:
                        on_done(job)
                    elif isinstance(verdict := retries.judge(job, pack, future), Job):
                        on_message(f"  {job.label}: interrupted, and started again.")
                        waiting.insert(0, verdict)
                    else:
                        if running and not failures:
                            on_message(f"{verdict}\nWaiting for the runs that are under way.")
                        failures.append(verdict)
            if time.monotonic() - shown_at > BEAT_SECONDS:
                paths = [job.heartbeat_path for pack in running.values() for job in pack]
                on_progress([beat for beat in map(Heartbeat.read, paths) if beat])
                shown_at = time.monotonic()
        if failures:
            raise failures[0]


class _Retries:
    def __init__(self) -> None:
        self._losses = Counter[tuple[Path, float]]()

    def judge(self, job: Job, pack: list[Job], future: Future[Failure | None]) -> Job | Exception:
        """The job to start in place of this unfinished one, or why to give up."""
        lost = future.exception()
        failure = None if lost else future.result()
        if failure is None:
            # A run that outlasts a cluster's time limit loses many workers, and still advances.
            # So does a pack, while this trunk waits for its turn.
            state = job.files.directory, max(map(_last_stored, pack))
            self._losses[state] += 1
            if self._losses[state] < ATTEMPTS:
                return job
            why = str(lost or "its results did not appear").rstrip(".")
            failure = Failure(
                cause=f"its worker was lost {ATTEMPTS} times, perhaps out of memory or time ({why})"
            )
        if failure.kind in ("input", "explained"):
            return (InputError if failure.kind == "input" else RunError)(failure.cause)
        if failure.kind == "memory" and job.per_gpu(gpu_bytes=2**60) > 1:
            return replace(job, executor=job.executor.replace(trials_per_gpu=1))
        return RunError(
            f"The run at {job.label} failed: {failure.cause.rstrip('.')}.\nNo loss was recorded "
            "for it. Finished runs are kept: remove the cause, and run the same command again."
        )


def _last_stored(job: Job) -> float:
    times = [0.0]
    for pattern in ("*.json", "*.safetensors"):
        for path in job.files.directory.glob(pattern):
            with suppress(FileNotFoundError):
                times.append(path.stat().st_mtime)
    return max(times)
