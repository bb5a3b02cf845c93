"""Ask and tell: the same search, for runs that the user makes in any way they like."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import SerializeAsAny

from rungwise.core.errors import InputError
from rungwise.core.files import sole_writer
from rungwise.core.records import Record
from rungwise.core.trial import Outcome, Precision
from rungwise.sweep.execution import TrainerSpec
from rungwise.sweep.jobs import Job
from rungwise.sweep.own_trainer import Assignment, reported
from rungwise.sweep.result import SweepResult
from rungwise.sweep.run import conduct
from rungwise.sweep.store import Store
from rungwise.sweep.study import Study, read_study
from rungwise.sweep.workers import Workers


class Asked(Record):
    trials: tuple[dict[str, Any], ...]  # each one's id and settings; none once the sweep is over
    result: SerializeAsAny[SweepResult] | None  # then this is there


def ask(study: Study | str | Path, out: str | Path, *, verify: bool = False) -> Asked:
    """The runs of the present round that have no result. Asking again changes nothing."""
    study = study if isinstance(study, Study) else read_study(study)
    if study.trainer is None:
        study = study.replace(trainer=TrainerSpec())
    store = Store(Path(out))
    with sole_writer(store.directory), _HandOut() as pool:
        try:
            return Asked(trials=(), result=conduct(study, store, pool, verify=verify))
        except _Pause as pause:
            return Asked(trials=pause.args, result=None)


def tell(
    out: str | Path,
    run_id: str,
    *,
    loss: float | None = None,
    diverged: bool = False,
    scores: Mapping[str, float] | None = None,
) -> Outcome:
    """Record a run's final validation loss, or that it diverged. Telling it again is harmless."""
    if diverged == (loss is not None):
        raise InputError("Give either the loss or diverged. For a crash, tell nothing: run again.")
    if loss is not None and not 0 < loss < math.inf:
        raise InputError(f"The loss is {loss}. Give a positive number, or diverged in its place.")
    is_id = re.fullmatch(r"[0-9a-f]+-[0-9]+", run_id)
    candidates = (Path(out), *Path(out).glob("variants/*"))
    paths = {folder: Assignment.path(folder, run_id) for folder in candidates}
    folders = [folder for folder, path in paths.items() if is_id and path.exists()]
    if not folders:
        raise InputError(f"{out} has handed out no run {run_id!r}. Use an id that `ask` printed.")
    for folder in folders:  # variants that share a run share its result
        trial = Assignment.load(paths[folder]).trial
        result = Store(folder).files(trial).result(trial)
        with FileLock(paths[folder].with_name(".lock")):
            if not result.exists():
                reported(trial, loss, scores=scores).save(result)
            outcome = Outcome.load(result)
        if outcome.loss != loss or (scores and scores != outcome.scores):
            raise InputError(
                f"Run {run_id} is recorded with {outcome.loss or 'a divergence'}"
                f"{f' and {outcome.scores}' * bool(outcome.scores or scores)}, and later runs "
                f"may rest on that. If it is wrong, delete {result} and tell again."
            )
    return outcome


class _Pause(Exception):
    """Holds the runs without which the search cannot go on."""


class _HandOut(Workers):
    @property
    def precision(self) -> Precision:
        return "bf16"

    def run(self, jobs: Sequence[Job], *listeners: object, **named: object) -> None:
        wanted = []
        for job in jobs:
            for trial in job.trials:
                if not job.files.result(trial).exists():
                    assignment = Assignment.of(trial, job.data)
                    assignment.save(Assignment.path(job.study_directory, assignment.id))
                    wanted.append({"id": assignment.id, **assignment.settings})
        if wanted:
            raise _Pause(*wanted)
