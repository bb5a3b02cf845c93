"""One Ray task per trunk. Ray ends the tasks when their coordinator dies."""

import logging
import uuid
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rungwise.core.errors import InputError, RunError
from rungwise.sweep.execution import ExecutorSpec
from rungwise.sweep.jobs import Failure, Hardware, Job, describe_hardware, hide_gpus, run_job


class RayExecutor:
    def __init__(
        self, spec: ExecutorSpec, directory: Path, *, compile: bool, with_torch: bool
    ) -> None:
        self._spec, self._directory, self._cpus = spec, directory, spec.cpus or 1
        self._compile, self._with_torch = compile, with_torch
        self._tasks: dict[Future[Failure | None], Any] = {}
        self._hardware: Hardware | None = None
        self._is_ours = not ray.is_initialized()  # else the caller has connected, and stays so
        if self._is_ours and spec.address in ("local", "auto"):
            raise InputError(
                f"With executor.address = {spec.address!r}, Ray would start a cluster or search "
                'for one. Give the address of a running cluster, such as "head:6379".'
            )
        try:
            if self._is_ours:
                ray.init(address=spec.address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"No Ray cluster answers at executor.address = {spec.address!r} ({error}). Start "
                "it, or correct the address."
            ) from None
        # A process cannot leave its GPU, so it serves one task. On CPUs it keeps what it compiled.
        remote = ray.remote(max_retries=0, max_calls=1 if spec.gpus else 0)
        self._remote = remote(_call if spec.gpus else _call_on_cpus)

    def hardware(self) -> Hardware:
        if self._hardware is None:
            self._require_shared_folder()
            describe = partial(describe_hardware, with_torch=self._with_torch)
            task = self._remote.options(num_cpus=0, num_gpus=self._spec.gpus / 100).remote(describe)
            self._hardware = _answer(task)
        return self._hardware

    def start(self, waiting: list[Job]) -> dict[Future[Failure | None], list[Job]]:
        gpu_bytes, started = self.hardware().gpu_bytes, {}
        self._tasks = {future: task for future, task in self._tasks.items() if not future.done()}
        room = self._spec.workers - len(self._tasks) if self._spec.workers else len(waiting)
        for job in waiting[:room]:
            cpus = self._cpus * job.processes
            gpus = self._spec.gpus * job.processes / job.per_gpu(gpu_bytes)
            work = partial(run_job, job, slot=0, threads=job.threads(cpus), compile=self._compile)
            task = self._remote.options(num_cpus=cpus, num_gpus=gpus).remote(work)
            future = task.future()
            self._tasks[future], started[future] = task, [job]
        return started

    def poll(self) -> None:
        pass

    def close(self, *, gently: bool) -> None:
        for future, task in self._tasks.items():
            if not future.done():
                ray.cancel(task, force=True)
        if self._is_ours:
            ray.shutdown()

    def _require_shared_folder(self) -> None:
        """Ray would queue forever a task that no node can hold, so that is refused too."""
        spec = self._spec

        def holds(node: dict[str, Any], processes: int) -> bool:
            wanted = {"CPU": self._cpus * processes, "GPU": spec.gpus * processes}
            return all(node["Resources"].get(name, 0) >= wanted[name] for name in wanted)

        nodes = [node for node in ray.nodes() if node["Alive"] and holds(node, 1)]
        if not any(holds(node, spec.processes) for node in nodes):
            raise InputError(
                f"No node of the Ray cluster has {self._cpus * spec.processes} CPU(s) and "
                f"{spec.gpus * spec.processes} GPU(s). Start one, or lower executor.cpus, "
                "processes or gpus (0 trains on CPUs)."
            )
        # A folder of the same name on a node's own disk does not hold this file.
        mark = self._directory / f".seen-{uuid.uuid4().hex}"
        mark.touch()
        try:
            places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
            tasks = [
                self._remote.options(num_cpus=0, scheduling_strategy=place).remote(mark.exists)
                for place in places
            ]
            for node, task in zip(nodes, tasks, strict=True):
                if not _answer(task):
                    raise InputError(
                        f"The Ray node {node['NodeManagerHostname']} does not see "
                        f"{self._directory}. Put --out on a filesystem that every node mounts "
                        "at the same path."
                    )
        finally:
            mark.unlink()


def _answer(task: Any) -> Any:
    try:
        return ray.get(task)
    except RayError as error:
        raise RunError(
            f"A Ray worker could not start: {str(error).strip().splitlines()[-1]} Every node "
            "needs this version of rungwise and, for the built-in trainer, its [train] extra."
        ) from None


def _call(work: Any) -> Any:
    return work()


def _call_on_cpus(work: Any) -> Any:
    hide_gpus()
    return work()
