"""What trainers print: a pattern per field, so that fields may come and go."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rungwise.core.runs import Floats
from rungwise.readers.logs.series import Indices, Metric, Records, RunLog

SAMPLE_BYTES = 2_000_000  # a dump of arguments, or of the source, may come first
_VALUE = r"(?P<value>[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|[nN]a[nN]|[iI]nf))"
_STEP = r"(?P<step>\d+)"


@dataclass(frozen=True)
class Dialect:
    name: str
    step: str  # marks a training line
    fields: dict[Metric, str]
    validation: str
    facts: dict[str, str] = field(default_factory=dict)  # said once, or the same on every line
    omits_nan_loss: bool = False


DIALECTS = (
    Dialect(
        "Megatron",
        rf"iteration +{_STEP}/ *\d+ \|",
        {
            "loss": rf"lm loss: *{_VALUE}",
            "lr": rf"learning rate: *{_VALUE}",
            "grad_norm": rf"grad norm: *{_VALUE}",
        },
        rf"validation loss at iteration {_STEP}(?: on validation set)? \| lm loss value: {_VALUE}",
        {
            "planned_steps": r"iteration +\d+/ *(\d+) \|",
            "batch_sequences": r"global batch size: *(\d+)",
            "samples": r"consumed samples: *(\d+)",
            "seq_len": r" seq_length \.+ (\d+)",
            "clip_norm": r" clip_grad \.+ (\d+\.?\d*)",
        },
        omits_nan_loss=True,
    ),
    Dialect(
        "llm.c",
        rf"s:{_STEP} trl:",
        {"loss": f"trl:{_VALUE}", "lr": f"lr:{_VALUE}", "grad_norm": f"norm:{_VALUE}"},
        rf"s:{_STEP} tel:{_VALUE}",
    ),
    Dialect(
        "nanoGPT",
        rf"iter {_STEP}: loss",
        {"loss": f": loss {_VALUE}"},
        rf"step {_STEP}: train loss [^,]+, val loss {_VALUE}",
        {"batch_tokens": r"tokens per iteration will be: (\d[\d,]*)"},
    ),
    Dialect(
        "nanoGPT",  # its speedrun forks
        rf"step:{_STEP}/\d+ train_loss",
        {"loss": f"train_loss:{_VALUE}"},
        rf"step:{_STEP}/\d+ val_loss:{_VALUE}",
        {"planned_steps": r"step:\d+/(\d+) "},
    ),
    Dialect(
        "nanoGPT",  # build-nanogpt's log.txt
        rf"^{_STEP} train ",
        {"loss": f" train {_VALUE}"},
        rf"^{_STEP} val {_VALUE}",
    ),
    Dialect(
        "torchtitan",
        rf"step: +{_STEP} +(?:\x1b\[[\d;]*m)?loss:",
        {
            "loss": rf"loss: *{_VALUE}",
            "lr": rf"lr: *{_VALUE}",
            "grad_norm": rf"grad_norm: *{_VALUE}",
        },
        rf"validate step: +{_STEP} +(?:\x1b\[[\d;]*m)?loss: *{_VALUE}",
        {
            "planned_steps": r"total steps (\d+)",
            "batch_sequences": r"global batch size (\d+)",
            "seq_len": r"sequence length (\d+)",
        },
    ),
    Dialect(
        "llm.c or nanoGPT console",
        rf"step +{_STEP}(?:/ *\d+)?[^|\n]*\| (?:train )?loss",
        {
            "loss": rf"loss:? +{_VALUE}",
            "lr": rf"\| lr:? +{_VALUE}",
            "grad_norm": rf"norm:? +{_VALUE}",
        },
        rf"^val(?:idation)? loss:? {_VALUE}",
        {
            "planned_steps": r"step +\d+/ *(\d+)",
            "batch_tokens": r"total_batch_size=(\d+)",
        },
    ),
)


def read_text(data: bytes, name: str, source: str) -> Records | None:
    """None if no trainer that we know printed this."""
    if not (encoding := json.detect_encoding(data)).endswith("8"):
        data = data.decode(encoding, "replace").encode()
    data = data.replace("\xa0".encode(), b" ")  # as copied from a web page
    head, tail = data[:SAMPLE_BYTES], data[-SAMPLE_BYTES:]
    ends = _lines(head + b"\n" + tail)
    for dialect in DIALECTS:
        marks = dialect.step, *[dialect.validation] * (_STEP in dialect.validation)
        if any(pc.any(pc.match_substring_regex(ends, mark)).as_py() for mark in marks):
            return _read(dialect, data, name, source, _facts(dialect, head, tail))
    return None


def _lines(data: bytes) -> Any:
    """The lines, without copying them. A progress bar ends its own with a carriage return."""
    codes = np.frombuffer(data, np.uint8)
    controls = np.flatnonzero(codes <= ord("\r"))
    breaks = controls[np.isin(codes[controls], list(b"\r\n"))]
    offsets = np.concatenate([[0], breaks + 1, [len(data)]])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _extract(lines: Any, pattern: str) -> tuple[Indices, dict[str, Floats]]:
    """The lines that match, and the number in each named group."""
    found = pc.extract_regex(lines, pattern)
    rows = np.flatnonzero(np.asarray(found.is_valid()))
    found = found.drop_null()
    groups = {group.name: found.field(group.name).cast(pa.float64()) for group in found.type}
    return rows, {name: np.asarray(numbers) for name, numbers in groups.items()}


def _read(
    dialect: Dialect, data: bytes, name: str, source: str, facts: dict[str, float]
) -> Records:
    lines = _lines(data)
    patterns = dialect.step, dialect.validation, *dialect.fields.values()
    with ThreadPoolExecutor() as pool:
        (training, marked), (validating, validation), *fields = pool.map(
            lambda pattern: _extract(lines, pattern), patterns
        )
    step = np.full(len(lines), np.nan)
    step[training] = marked["step"]
    is_training = np.isfinite(step)
    is_training[validating] = False
    # With no line end, the writer may have been killed in the middle of a number.
    is_training[-1] &= len(training) < 2 or len(lines[-1].as_py()) >= 0.9 * len(
        lines[training[-2]].as_py().rstrip()
    )
    before = np.concatenate([[0], marked["step"]])[np.searchsorted(training, validating)]
    step[validating] = validation.get("step", before)
    metrics: dict[Metric, tuple[Indices, Floats]] = {"val_loss": (validating, validation["value"])}
    for metric, (rows, groups) in zip(dialect.fields, fields, strict=True):
        metrics[metric] = rows[is_training[rows]], groups["value"][is_training[rows]]
    training = np.flatnonzero(is_training)
    if dialect.omits_nan_loss and len(metrics["loss"][0]):
        losses = np.full(len(lines), np.nan)
        losses[metrics["loss"][0]] = metrics["loss"][1]
        metrics["loss"] = training, losses[training]
    length = facts.get("seq_len", 0)
    if length and "samples" in facts:
        metrics["tokens"] = training[-1:], np.full(len(training[-1:]), facts["samples"] * length)
    about = RunLog(
        name=name,
        sources=(source,),
        format=dialect.name,
        planned_steps=facts.get("planned_steps"),
        batch_tokens=facts.get("batch_tokens") or facts.get("batch_sequences", 0) * length or None,
        clip_norm=facts.get("clip_norm"),
    )
    return Records(about, step, metrics)


def _facts(dialect: Dialect, head: bytes, tail: bytes) -> dict[str, float]:
    """What the log said last of each."""
    said = {
        fact: re.findall(pattern.encode(), tail) or re.findall(pattern.encode(), head)
        for fact, pattern in dialect.facts.items()
    }
    return {fact: float(found[-1].replace(b",", b"")) for fact, found in said.items() if found}
