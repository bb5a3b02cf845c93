"""Long-lived worker processes, one per core or GPU.

Each has a pool of its own, because in a shared pool one death fails the healthy workers too. The
trainer is named by a string, so this process never imports torch.
"""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from rungwise.core.errors import InputError, RunError
from rungwise.core.trial import Precision, Trial, TrunkFiles

ATTEMPTS = 3  # per trunk, when its worker is killed
_STEP_FLOPS_PER_THREAD = 10**10  # on less, threads mostly wait for each other
_POLL_SECONDS = 0.5
_SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Job:
    """The trials of one trunk."""

    label: str
    trials: Sequence[Trial]
    files: TrunkFiles
    corpus_directory: Path
    is_target: bool = False  # trained alone, on the cores that it can use, and its weights are kept


class Workers:
    def __init__(self, *, count: int | None = None, compile: bool = True) -> None:
        self._compile = compile
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._tokens_seen = _SPAWN.RawArray("q", 4096)
        # Workers end when the writing end closes: by `__exit__`, or by this process's death.
        self._lifeline, self._held = _SPAWN.Pipe(duplex=False)
        self._wanted = count
        self._hardware: Future[tuple[int, Precision]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
        self._lifeline.close()

    @property
    def precision(self) -> Precision:
        return self._describe()[1]

    @property
    def count(self) -> int:
        return min(self._wanted or self._describe()[0] or _cores(), len(self._tokens_seen))

    def start(self) -> Future[tuple[int, Precision]]:
        """Have the first worker load torch, while the caller does something else."""
        self._hardware = self._hardware or self._pool(0).submit(_describe_hardware)
        return self._hardware

    def call(self, function: str, *arguments: object) -> Any:
        """Run `module:function` in a worker, because it needs torch."""
        self._describe()
        return self._pool(0).submit(_call, function, *arguments).result()

    def run(
        self,
        jobs: Sequence[Job],
        on_progress: Callable[[int, Job, int], None] = lambda slot, job, tokens_seen: None,
        on_done: Callable[[Job], None] = lambda job: None,
    ) -> None:
        """Finish every job. Results travel through the files."""
        waiting, deaths = deque(jobs), Counter[Path]()
        running: dict[Future[None], tuple[int, Job]] = {}
        while waiting or running:
            busy = {slot for slot, _ in running.values()}
            for slot in [slot for slot in range(self.count) if slot not in busy][: len(waiting)]:
                job = waiting.popleft()
                running[self._submit(slot, job)] = slot, job
            finished, _ = wait(running, timeout=_POLL_SECONDS, return_when=FIRST_COMPLETED)
            for slot, job in running.values():
                on_progress(slot, job, self._tokens_seen[slot])
            for future in finished:
                slot, job = running.pop(future)
                error = future.exception()
                if isinstance(error, BrokenProcessPool):
                    self._pools.pop(slot).shutdown()
                    deaths[job.files.directory] += 1
                    if deaths[job.files.directory] < ATTEMPTS:
                        waiting.appendleft(job)
                        continue
                if error:
                    raise _explain(error, job) from error
                on_done(job)

    def _describe(self) -> tuple[int, Precision]:
        try:
            return self.start().result()
        except BrokenProcessPool:
            raise RunError(
                "A worker ended while starting. In a script, call the sweep under "
                '`if __name__ == "__main__":`. Otherwise, run the same command again.'
            ) from None

    def _submit(self, slot: int, job: Job) -> Future[None]:
        self._tokens_seen[slot] = 0
        step_flops = job.trials[0].flops // job.trials[0].recipe.steps
        useful = max(1, step_flops // _STEP_FLOPS_PER_THREAD) if job.is_target else 1
        threads = min(useful, self.count, _cores())
        try:
            return self._pool(slot).submit(_train, job, slot, threads, self._compile)
        except BrokenProcessPool as error:  # it died while idle
            failed: Future[None] = Future()
            failed.set_exception(error)
            return failed

    def _pool(self, slot: int) -> ProcessPoolExecutor:
        if slot not in self._pools:
            shared = self._lifeline, self._tokens_seen
            self._pools[slot] = ProcessPoolExecutor(1, _SPAWN, _start_worker, shared)
        return self._pools[slot]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _explain(error: BaseException, job: Job) -> Exception:
    if isinstance(error, InputError):
        return InputError(str(error))
    died = isinstance(error, BrokenProcessPool)
    cause = f"its worker died {ATTEMPTS} times, perhaps out of memory" if died else repr(error)
    return RunError(
        f"The run at {job.label} failed: {cause}. No loss was recorded for it. Finished runs are "
        "kept: remove the cause, and run the same command again."
    )


# What follows runs in the workers.

_shared: dict[str, Any] = {}


def _start_worker(lifeline: Connection, tokens_seen: Any) -> None:
    def end_with_coordinator() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator answers Ctrl-C
    threading.Thread(target=end_with_coordinator, daemon=True).start()
    _shared["tokens_seen"] = tokens_seen


def _call(function: str, *arguments: object) -> Any:
    return resolve_name(function)(*arguments)


def _describe_hardware() -> tuple[int, Precision]:
    hardware = resolve_name("rungwise.proxy.hardware")
    return hardware.gpu_count(), hardware.best_precision()


def _train(job: Job, slot: int, threads: int, compile: bool) -> None:
    def report(tokens_seen: int) -> None:
        _shared["tokens_seen"][slot] = tokens_seen

    resolve_name("rungwise.proxy.api:train_trunk")(
        job.trials,
        job.files,
        job.corpus_directory,
        slot=slot,
        threads=threads,
        compile=compile,
        keep_weights=job.is_target,
        on_progress=report,
    )
