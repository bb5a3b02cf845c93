"""The trainer's two entry points: one run for a user, and one trunk for a sweep's worker."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import distributed

from rungwise.core.errors import InputError
from rungwise.core.files import sole_writer
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.sentry import MOST_RATE_CUTS
from rungwise.core.shape import Shape
from rungwise.core.trial import Outcome, Precision, Sharding, Trial, TrunkFiles
from rungwise.corpus.tokens import Corpus
from rungwise.proxy.hardware import (
    best_precision,
    claim_device,
    explaining_shortages,
    gpu_count,
    releasing_the_cpu,
)
from rungwise.proxy.launch import launch
from rungwise.proxy.loop import train_trial
from rungwise.proxy.readiness import LoopOptions, require_shardable
from rungwise.proxy.team import Team

Send = Callable[[str, Any], None]


class _Task(Record):
    trial: Trial
    result: Path
    checkpoint: Path
    trunk_checkpoint: Path | None = None
    metrics_log: Path | None = None


class _Work(Record):
    """All that a rank needs to know."""

    tasks: tuple[_Task, ...]
    corpus_directory: Path
    processes: PositiveInt
    sharding: Sharding
    threads: PositiveInt | None
    compile: bool
    slot: int = 0
    micro_batch_tokens: PositiveInt | None = None
    set_damaged_aside: bool = False
    most_rate_cuts: int = MOST_RATE_CUTS


@releasing_the_cpu()
def train(
    corpus: Corpus,
    shape: Shape,
    recipe: Recipe,
    *,
    seq_len: int,
    out: str | Path,
    seed: int = 0,
    precision: Precision | None = None,
    threads: int | None = None,
    compile: bool = True,
    micro_batch_tokens: int | None = None,
    guard: bool = True,
    processes: int = 1,
    sharding: Sharding = "ddp",
    on_progress: Callable[[int], None] = lambda tokens_seen: None,
    on_notice: Callable[[str], None] = lambda sentence: None,
) -> Outcome:
    """Train one model into the folder `out`. The same call resumes an interrupted run.

    Under torchrun, every rank makes this call, and they train together.
    """
    trial = Trial.parse(
        {
            "shape": shape,
            "recipe": recipe,
            "seq_len": seq_len,
            "seed": seed,
            "precision": precision or best_precision(),
            "data_digest": corpus.digest,
            "guard": guard,
        },
        "The run",
    )
    task = _Task(
        trial=trial,
        result=Path(out, "result.json"),
        checkpoint=Path(out, "checkpoint.safetensors"),
        metrics_log=Path(out, "metrics.jsonl"),
    )
    settings = {
        "tasks": [task],
        "corpus_directory": corpus.directory,
        "processes": processes,
        "sharding": sharding,
        "threads": threads,
        "compile": compile,
        "micro_batch_tokens": micro_batch_tokens,
    }
    work = _Work.parse(settings, "The run")
    if processes > 1 and not threads:
        work = work.replace(threads=max(1, torch.get_num_threads() // processes))
    listeners: dict[str, Callable[[Any], None]] = {"progress": on_progress, "notice": on_notice}
    if not distributed.is_torchelastic_launched():
        with sole_writer(Path(out)):
            _start(work, corpus, listeners)
            return Outcome.load(task.result)
    if processes > 1:
        raise InputError("torchrun has already started the processes. Leave processes out.")
    with sole_writer(Path(out)) if is_leader() else nullcontext():
        return _join(work, corpus, "env://", lambda name, value: listeners[name](value))[0]


def is_leader() -> bool:
    """False on the ranks of a torchrun that leave reporting to the first."""
    return not distributed.is_torchelastic_launched() or os.environ["RANK"] == "0"


def train_trunk(
    trials: Sequence[Trial],
    files: TrunkFiles,
    corpus_directory: Path,
    *,
    slot: int,
    threads: int,
    compile: bool,
    keep_weights: bool,
    on_progress: Callable[[int], None],
    processes: int = 1,
    sharding: Sharding = "ddp",
) -> None:
    """Train the runs of one trunk that have no result yet, shortest first.

    Each of the `processes` takes `threads` threads, and one GPU from number `slot` on.
    """
    tasks = tuple(
        _Task(
            trial=trial,
            result=files.result(trial),
            checkpoint=files.checkpoint(trial),
            trunk_checkpoint=None if keep_weights else files.trunk_checkpoint,
            metrics_log=files.metrics_log(trial) if keep_weights else None,
        )
        for trial in sorted(trials, key=lambda trial: trial.recipe.steps)
        if not files.result(trial).exists()
    )
    work = _Work(
        tasks=tasks,
        corpus_directory=corpus_directory,
        processes=processes,
        sharding=sharding,
        threads=threads,
        compile=compile,
        slot=slot,
        set_damaged_aside=True,
        # A search learns nothing more from a rate that has to be cut.
        most_rate_cuts=MOST_RATE_CUTS if keep_weights else 0,
    )
    if tasks:
        listeners = {"progress": on_progress, "notice": lambda sentence: None}
        _start(work, Corpus.open(corpus_directory), listeners)
    if not keep_weights:
        files.remove_checkpoints()


@explaining_shortages()
def _start(work: _Work, corpus: Corpus, listeners: dict[str, Callable[[Any], None]]) -> None:
    if work.processes == 1:
        _perform(work, corpus, Team(), lambda name, value: listeners[name](value))
        return
    if 0 < (gpus := gpu_count()) < work.processes:
        raise InputError(f"{work.processes} processes need a GPU each. Use at most {gpus}.")
    _require_possible(work)
    launch(f"{__name__}:_as_rank", work.model_dump_json(), work.processes, listeners)


def _require_possible(work: _Work) -> None:
    if work.sharding == "fsdp":
        for task in work.tasks:
            require_shardable(task.trial)


def _as_rank(request: str, init_method: str, send: Send) -> None:
    work = _Work.model_validate_json(request)
    _join(work, Corpus.open(work.corpus_directory), init_method, send)


def _join(work: _Work, corpus: Corpus, init_method: str, send: Send) -> list[Outcome]:
    _require_possible(work)
    team = Team(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    work = work.replace(slot=work.slot + int(os.environ["LOCAL_RANK"]))
    is_ours = not distributed.is_initialized()
    if is_ours:
        # The optimizer imports this later, and its default arguments would keep the group alive.
        import_module("torch.distributed.nn")
        backend = "nccl" if claim_device(slot=work.slot).type == "cuda" else "gloo"
        distributed.init_process_group(backend, init_method, world_size=team.size, rank=team.rank)
    outcomes = _perform(work, corpus, team, send if team.leads else lambda name, value: None)
    # It has no tensors: a thread of the group that frees one while Python exits aborts the process.
    distributed.barrier()
    if is_ours:
        distributed.destroy_process_group()
    return outcomes


@explaining_shortages()
def _perform(work: _Work, corpus: Corpus, team: Team, send: Send) -> list[Outcome]:
    options = LoopOptions(
        device=claim_device(slot=work.slot, threads=work.threads),
        team=team,
        sharding=work.sharding,
        compile=work.compile,
        micro_batch_tokens=work.micro_batch_tokens,
        set_damaged_aside=work.set_damaged_aside,
        most_rate_cuts=work.most_rate_cuts,
        on_progress=lambda tokens_seen: send("progress", tokens_seen),
        on_notice=lambda sentence: send("notice", sentence),
    )
    outcomes = []
    for task in work.tasks:
        outcome = train_trial(
            task.trial,
            corpus,
            options,
            checkpoint=task.checkpoint,
            trunk_checkpoint=task.trunk_checkpoint,
            metrics_log=task.metrics_log,
        )
        if team.leads:
            outcome.save(task.result)
        outcomes.append(outcome)
    return outcomes
