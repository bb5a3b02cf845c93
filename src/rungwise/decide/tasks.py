"""Which columns of a run table are tasks, and what guessing scores on each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats, RunTable
from rungwise.decide.columns import numbers
from rungwise.readers.columns import plain_name

# One over the number of choices; 0 where the answer is written out.
CHANCE = {
    **dict.fromkeys(("mmlu", "hellaswag", "arceasy", "arcchallenge", "openbookqa", "sciq"), 0.25),
    **dict.fromkeys(("piqa", "boolq", "winogrande", "winograd", "copa"), 0.5),
    **dict.fromkeys(("socialiqa", "siqa"), 1 / 3),
    **dict.fromkeys(("csqa", "commonsenseqa"), 0.2),
    **dict.fromkeys(("lambada", "lambadaopenai", "gsm8k", "triviaqa", "squad", "humaneval"), 0.0),
}
_ACCURACY = re.compile(r"acc(?:uracy)?_(.+)|(.+)_acc(?:uracy)?|(acc(?:uracy)?)")
_METRICS = ("bpb", "nll", "ce", "loss")


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    accuracy: Floats  # per row of the table, from 0 to 1
    metric: str  # the column of the task's own loss, or else "loss"
    loss: Floats
    chance: float | None


def find_tasks(table: RunTable, wanted: Sequence[str], chance: Mapping[str, float]) -> list[Task]:
    matches = ((_ACCURACY.fullmatch(plain_name(column)), column) for column in table.extra)
    columns = {next(filter(None, match.groups())): column for match, column in matches if match}
    if not columns:
        raise InputError(
            "The table has no accuracy. Add a column such as acc_mmlu, and beside it the loss on "
            "the right answers, as bpb_mmlu or nll_mmlu."
        )
    levels = {plain_name(name): level for name, level in chance.items()}
    for name in (*map(plain_name, wanted), *levels):
        if name not in columns:
            raise InputError(f"The table has no task {name!r}. It has: {', '.join(columns)}.")
        if not 0 <= levels.get(name, 0) < 1:
            raise InputError(f"The chance of {name}, {levels[name]:g}, is no share like 0.25.")
    return [
        _task(table, name, columns[name], levels.get(name, CHANCE.get(name.replace("_", ""))))
        for name in dict.fromkeys(map(plain_name, wanted)) or columns
    ]


def _task(table: RunTable, name: str, column: str, chance: float | None) -> Task:
    accuracy = numbers(table, column)
    assert accuracy is not None
    if (faulty := (accuracy < 0) | (accuracy > 100)).any():
        raise InputError(
            f"{column} holds {accuracy[faulty][0]:g}. Give accuracies from 0 to 1, or in percent."
        )
    if (accuracy > 1).any():
        accuracy = accuracy / 100
    for metric in (form for kind in _METRICS for form in (f"{kind}_{name}", f"{name}_{kind}")):
        if (loss := numbers(table, metric)) is not None and np.isfinite(loss).any():
            if (loss <= 0).any():
                raise InputError(f"{metric} holds {np.nanmin(loss):g}. A loss must be positive.")
            return Task(name=name, accuracy=accuracy, metric=metric, loss=loss, chance=chance)
    return Task(name=name, accuracy=accuracy, metric="loss", loss=table.loss, chance=chance)
