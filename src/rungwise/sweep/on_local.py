"""Long-lived worker processes on this machine: one per core, or a few per GPU.

Each has a pool of its own, because in a shared pool one death fails the healthy workers too.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, TypeVar

from rungwise.core.errors import InputError, RunError
from rungwise.sweep.execution import ExecutorSpec
from rungwise.sweep.jobs import (
    ATTEMPTS,
    MOST_PER_GPU,
    Failure,
    Hardware,
    Job,
    describe_hardware,
    run_job,
)

_SPAWN = multiprocessing.get_context("spawn")
Result = TypeVar("Result")
Claim = tuple[int, int]  # how many devices, and how many such jobs may share them


class LocalExecutor:
    def __init__(self, spec: ExecutorSpec, *, compile: bool, with_torch: bool) -> None:
        self._spec, self._compile, self._with_torch = spec, compile, with_torch
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._busy: dict[int, tuple[Future[Failure | None], Claim]] = {}
        # Workers end when the writing end closes: by `close`, or by this process's death.
        self._lifeline, self._held = _SPAWN.Pipe(duplex=False)
        self._hardware: Future[Hardware] | None = None

    def warm_up(self) -> Future[Hardware]:
        if self._hardware is None:
            self._hardware = self._submit(
                0, partial(describe_hardware, with_torch=self._with_torch)
            )
        return self._hardware

    def hardware(self) -> Hardware:
        if self.warm_up().exception():
            found = self._retried(partial(describe_hardware, with_torch=self._with_torch))
            self._hardware = Future()
            self._hardware.set_result(found)
        return self.warm_up().result()

    def call(self, function: str, *arguments: object) -> Any:
        self.hardware()
        return self._retried(partial(_call, function, *arguments))

    def _retried(self, work: Callable[[], Result]) -> Result:
        for _ in range(ATTEMPTS):
            with suppress(BrokenProcessPool):
                return self._submit(0, work).result()
        raise RunError(
            "Workers keep ending while they start. In a script, call the sweep under "
            '`if __name__ == "__main__":`. Otherwise, look for a lack of memory.'
        )

    def start(self, waiting: list[Job]) -> dict[Future[Failure | None], list[Job]]:
        spec, hardware, started = self._spec, self.hardware(), {}
        if 0 < hardware.gpus < spec.processes:
            raise InputError(
                f"executor.processes is {spec.processes}, and this machine has {hardware.gpus} "
                "GPU(s). Lower it, or run on a cluster."
            )
        most = spec.workers or hardware.gpus * (spec.trials_per_gpu or MOST_PER_GPU) or _cores()
        devices = hardware.gpus or max(most, spec.processes)
        self._busy = {slot: held for slot, held in self._busy.items() if not held[0].done()}
        for job in waiting:
            claim = job.processes, job.per_gpu(hardware.gpu_bytes) if hardware.gpus else 1
            claims = {slot: claim for slot, (_, claim) in self._busy.items()}
            if len(claims) >= most or (slot := free_slot(claim, claims, devices)) is None:
                break
            threads = job.threads(min(most, _cores()))
            work = partial(_run_and_release, job, slot=slot, threads=threads, compile=self._compile)
            future = self._submit(slot, work)
            self._busy[slot], started[future] = (future, claim), [job]
        return started

    def poll(self) -> None:
        pass

    def close(self, *, gently: bool) -> None:
        if not gently:
            self._held.close()
        with ThreadPoolExecutor(len(self._pools) + 1) as together:  # each takes a while to exit
            for pool in self._pools.values():
                together.submit(pool.shutdown, cancel_futures=True)
        self._held.close()
        self._lifeline.close()

    def _submit(self, slot: int, work: Callable[[], Result]) -> Future[Result]:
        if slot in self._pools:
            with suppress(BrokenProcessPool):
                return self._pools[slot].submit(work)
            self._pools[slot].shutdown()
        self._pools[slot] = ProcessPoolExecutor(1, _SPAWN, _start_worker, (self._lifeline,))
        return self._pools[slot].submit(work)


def free_slot(claim: Claim, claims: Mapping[int, Claim], devices: int) -> int | None:
    """A worker for this claim on the least loaded device, if any has room.

    Worker `slot` trains on device `slot % devices`, and on the following ones if it needs several.

    >>> free_slot((1, 2), {0: (1, 1), 1: (1, 2)}, devices=2)
    3
    """
    loads = [0.0] * devices
    for slot, (processes, sharing) in claims.items():
        for device in range(slot % devices, slot % devices + processes):
            loads[device] += 1 / sharing
    processes, sharing = claim
    firsts = range(0, devices - processes + 1, processes)
    load, slot = min((max(loads[first : first + processes]), first) for first in firsts)
    if load + 1 / sharing > 1 + 1e-9:
        return None
    while slot in claims:
        slot += devices
    return slot


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(lifeline: Connection) -> None:
    def end_with_coordinator() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator answers Ctrl-C
    threading.Thread(target=end_with_coordinator, daemon=True).start()


def _run_and_release(job: Job, **options: Any) -> Failure | None:
    """An idle worker's cache would take GPU memory from a run that is meant to be alone."""
    failure = run_job(job, **options)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        with suppress(RuntimeError):  # a device in error must not hide the job's own failure
            torch.cuda.empty_cache()
    return failure


def _call(function: str, *arguments: object) -> Any:
    return resolve_name(function)(*arguments)
