"""Logs that are one JSON object: the Hugging Face Trainer's state, and rungwise's own result."""

from collections import Counter
from itertools import chain, compress
from operator import itemgetter
from typing import Any

import numpy as np

from rungwise.core.errors import InputError
from rungwise.core.runs import Floats
from rungwise.core.trial import Outcome
from rungwise.readers.logs.series import Indices, Metric, Records, RunLog, choose_metrics


def read_trainer_state(state: dict[str, Any], name: str, source: str, loss: str | None) -> Records:
    try:
        history = [entry for entry in state["log_history"] if "step" in entry]
        points = Counter(chain.from_iterable(history))
        del points["train_loss"]  # the mean over the whole run
        chosen = choose_metrics(points, loss)
        metrics = {metric: _column(history, key) for metric, key in chosen.items()}
        step = _column(history, "step")[1]
        planned = float(state.get("max_steps") or 0)
        done = float(state.get("global_step") or 0)
        tokens = float(state.get("num_input_tokens_seen") or 0)  # 0 means not tracked
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{source}: log_history must be a list of objects that hold numbers ({error}). "
            "Give the trainer_state.json that the Trainer wrote."
        ) from None
    metrics.pop("tokens", None)
    if tokens and done:
        step = np.append(step, done)
        metrics["tokens"] = np.array([len(step) - 1]), np.array([tokens])
    sets = [key for key in points if "val_loss" in choose_metrics({key: 1})]
    several = len(sets) > 1 and "val_loss" in chosen
    about = RunLog(
        name=name,
        sources=(source,),
        format="Hugging Face Trainer",
        planned_steps=planned or None,
        batch_tokens=tokens / done if tokens and done else None,
        ended="finished" if done >= planned > 0 else None,
        caveats=(f"Of {len(sets)} evaluation sets, {chosen['val_loss']} is read.",)
        if several
        else (),
    )
    return Records(about, step, metrics)


def _column(history: list[dict[str, Any]], key: str) -> tuple[Indices, Floats]:
    has_key = [key in entry for entry in history]
    values = map(itemgetter(key), compress(history, has_key))
    return np.flatnonzero(has_key), np.array([*values], dtype=np.float64)


def read_outcome(fields: dict[str, Any], name: str, source: str) -> Records:
    outcome = Outcome.parse(fields, source)
    # A run that died at once has no curve.
    tokens, losses = np.array(outcome.curve or [(0, np.nan)], dtype=np.float64).T
    rows = np.arange(len(tokens))
    metrics: dict[Metric, tuple[Indices, Floats]] = {"loss": (rows, losses)}
    finished = outcome.status != "diverged"
    if finished and outcome.loss is not None:
        metrics |= {"val_loss": (rows[-1:], np.array([outcome.loss])), "tokens": (rows, tokens)}
    per_step = tokens[-1] / max(outcome.steps, 1)
    about = RunLog(
        name=name,
        sources=(source,),
        format="rungwise",
        step_unit="tokens",
        units_per_step=max(per_step, 1),
        batch_tokens=per_step if finished else None,
        ended="finished" if finished else "diverged",
        caveats=outcome.caveats,
    )
    return Records(about, tokens, metrics)
