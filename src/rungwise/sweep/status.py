"""Where a sweep stands, read from its folder without a lock."""

from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import Field

from rungwise.core.errors import InputError
from rungwise.core.files import NotJsonError
from rungwise.core.recipe import Recipe
from rungwise.core.records import Record
from rungwise.core.trial import Outcome
from rungwise.sweep.jobs import Heartbeat
from rungwise.sweep.store import Store
from rungwise.sweep.trunks import Finished, Lattice

_STATES = ("running", "waiting", "finished")


class BestRun(Record):
    """The lowest loss among the longest stable runs of the widest rung that has any."""

    width: int
    loss: float
    recipe: Recipe


class Status(Record):
    state: Literal["running", "waiting", "finished"]  # waiting: queued, between rounds or stopped
    runs_finished: int
    runs_unstable: int  # of those: diverged, or rescued by the guard
    runs_open: int  # of the present round
    spent_flops: float  # on the ladder's finished runs
    budget_flops: float
    running: tuple[Heartbeat, ...]
    best: BestRun | None
    plan: Path | None  # once it is written
    variants: dict[str, "Status"] = Field(default_factory=dict)  # those that have begun


def sweep_status(out: str | Path) -> Status:
    store = Store(Path(out))
    if lattice := store.stored_lattice():
        return _status(store, lattice)
    begun = sorted(store.directory.glob(f"variants/*/{store.lattice_path.name}"))
    if not begun:
        raise InputError(
            f"{out} holds no sweep that has begun. Give the folder of --out; a new sweep appears "
            "once its data is prepared and its first worker has answered."
        )
    variants = {path.parent.name: sweep_status(path.parent) for path in begun}
    totals = ("runs_finished", "runs_unstable", "runs_open", "spent_flops", "budget_flops")
    plan = store.plan_path if store.plan_path.exists() else None
    states = [each.state for each in variants.values()] + ["waiting"] * (not plan)
    return Status(
        state=min(states, key=_STATES.index),
        running=tuple(beat for each in variants.values() for beat in each.running),
        plan=plan,
        variants=variants,
        best=None,
        **{name: sum(getattr(each, name) for each in variants.values()) for name in totals},
    )


def _status(store: Store, lattice: Lattice) -> Status:
    history, planned = [], 0
    for number in count(1):
        if (chosen := store.stored_round(number)) is None:
            break
        for trunk in chosen.trunks:
            planned += len(trunk.trials)
            files, outcomes = store.files(trunk.trials[0]), []
            with suppress(NotJsonError):  # the sweep makes that run again
                for path in map(files.result, trunk.trials):
                    if not path.exists():
                        break
                    outcomes.append(Outcome.load(path))
            if outcomes:
                made = trunk.replace(trials=trunk.trials[: len(outcomes)])
                history.append(Finished(made, tuple(outcomes)))
    runs = [run for finished in history for run in finished.runs]
    stable = [
        BestRun(width=trial.shape.width, loss=loss, recipe=trial.recipe)
        for finished in history
        for trial, outcome in finished.runs
        if (loss := outcome.stable_loss) and trial.seed == lattice.ladder.study.training.seed
    ]
    beats = map(Heartbeat.read, sorted(store.directory.glob("running/*.json")))
    running = tuple(filter(None, beats))
    plan = store.plan_path if store.plan_path.exists() else None
    return Status(
        state="running" if running else "finished" if plan else "waiting",
        runs_finished=len(runs),
        runs_unstable=sum(outcome.stable_loss is None for _, outcome in runs),
        runs_open=planned - len(runs),
        spent_flops=sum(finished.flops for finished in history),
        budget_flops=lattice.ladder.budget_flops,
        running=running,
        best=max(stable, key=lambda run: (run.width, run.recipe.tokens, -run.loss), default=None),
        plan=plan,
    )
