"""TensorBoard's event files.

The tensorboard package decodes one event at a time in Python and brings gRPC with it. Scalars need
only six protobuf fields, so all records are walked at once here instead.
"""

import struct
from array import array
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rungwise.core.runs import Floats
from rungwise.readers.logs.series import Indices, Records, RunLog, choose_metrics

Bytes = NDArray[np.uint8]
_CHUNK_RECORDS = 1 << 15  # stays in the processor's cache
_EVENT_STEP, _EVENT_SUMMARY, _SUMMARY_VALUE, _VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = (
    2, 5, 1, 1, 2, 8,
)  # fmt: skip
_TENSOR_DTYPE, _TENSOR_DATA = 1, (4, 5, 6)  # raw content, floats, doubles
_FLOAT_BYTES = {1: 4, 2: 8}  # by dtype


class _Fields(NamedTuple):
    message: Indices  # which of the messages holds the field
    number: Indices
    start: Indices
    end: Indices
    integer: Indices  # the value, of a varint field

    def only(self, *numbers: int) -> "_Fields":
        rows = np.flatnonzero(np.isin(self.number, numbers))
        return _Fields(*(column[rows] for column in self))


def is_event_file(data: bytes) -> bool:
    return b"brain.Event:" in data[12:64]


def read_events(data: bytes, name: str, source: str, loss: str | None) -> Records:
    starts, ends = _frames(data)
    codes = np.frombuffer(data, np.uint8)
    chunks = [
        _scalars(codes, starts[first : first + _CHUNK_RECORDS], ends[first:][:_CHUNK_RECORDS])
        for first in range(0, max(len(starts), 1), _CHUNK_RECORDS)
    ]
    step, value, tag_start, tag_end = map(np.concatenate, zip(*chunks, strict=True))
    bounds = np.append(np.column_stack([tag_start, tag_end]), len(data))
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    spans = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
    tags = spans.take(np.arange(0, len(spans), 2)).dictionary_encode()
    names = [tag.decode(errors="replace") for tag in tags.dictionary.to_pylist()]
    tag = np.asarray(tags.indices)
    chosen = choose_metrics(dict(zip(names, np.bincount(tag).tolist(), strict=True)), loss)
    rows = {metric: np.flatnonzero(tag == names.index(name)) for metric, name in chosen.items()}
    unread = len(data) - (int(ends[-1]) + 4 if len(ends) else 0)
    caveats = (f"{source} ends in {unread:,} bytes that are no whole record.",) if unread else ()
    about = RunLog(name=name, sources=(source,), format="TensorBoard", caveats=caveats)
    return Records(about, step, {metric: (at, value[at]) for metric, at in rows.items()})


def _frames(data: bytes) -> tuple[Indices, Indices]:
    """A record is a length of 8 bytes, a checksum of 4, the payload and a checksum of 4."""
    length_at, offsets, offset, size = struct.Struct("<Q").unpack_from, array("q"), 0, len(data)
    while offset + 16 <= size and (length := length_at(data, offset)[0]):
        if offset + length + 16 > size:
            break
        offsets.append(offset)
        offset += length + 16
    offsets.append(offset)
    bounds = np.array(offsets)
    return bounds[:-1] + 12, bounds[1:] - 4


def _varints(codes: Bytes, at: Indices) -> tuple[Indices, Indices]:
    """The integers that start at these offsets, and where each ends."""
    byte = codes.take(at, mode="clip")
    value, end = (byte & 0x7F).astype(np.int64), at + 1
    going = np.flatnonzero(byte > 0x7F)
    for shift in range(7, 64, 7):
        if not len(going):
            break
        byte = codes.take(end[going], mode="clip")
        value[going] |= (byte & 0x7F).astype(np.int64) << shift
        end[going] += 1
        going = going[byte > 0x7F]
    return value, end


def _walk(codes: Bytes, at: Indices, limit: Indices) -> _Fields:
    """Every field of these protobuf messages. A damaged one ends where it stops making sense."""
    message = np.arange(len(at))
    found = []
    while True:
        key, start = _varints(codes, at)
        wire = key & 7
        fixed = (wire & 1).astype(bool)
        integer, after = _varints(codes, np.where(fixed, 1, start))  # byte 1 is part of a length
        start = np.where(wire == 2, after, start)
        end = np.where(fixed, start + 9 - wire, after + integer * (wire == 2))
        fields = message, key >> 3, start, end, integer
        sound = (end <= limit) & (end >= start) & (key > 7)
        found.append(fields if sound.all() else tuple(column[sound] for column in fields))
        more = np.flatnonzero(sound & (end < limit))
        if not len(more):
            return _Fields(*map(np.concatenate, zip(*found, strict=True)))
        message, at, limit = message[more], end[more], limit[more]


def _scalars(
    codes: Bytes, starts: Indices, ends: Indices
) -> tuple[Floats, Floats, Indices, Indices]:
    """Per scalar, in the order of writing: its step, its value and the bounds of its tag."""
    events = _walk(codes, starts, ends)
    steps, summaries = events.only(_EVENT_STEP), events.only(_EVENT_SUMMARY)
    step = np.zeros(len(starts))  # protobuf leaves a zero out
    step[steps.message] = steps.integer
    entries = _walk(codes, summaries.start, summaries.end).only(_SUMMARY_VALUE)
    parts = _walk(codes, entries.start, entries.end)
    value, is_scalar = np.zeros(len(entries.start)), np.zeros(len(entries.start), dtype=bool)

    def fill(entry: Indices, start: Indices, size: int) -> None:
        raw = codes.take(start[:, None] + np.arange(size), mode="clip")
        value[entry], is_scalar[entry] = raw.view(f"<f{size}")[:, 0], True

    simple, tensors = parts.only(_VALUE_SIMPLE), parts.only(_VALUE_TENSOR)
    fill(simple.message, simple.start, 4)
    inner = _walk(codes, tensors.start, tensors.end)
    dtypes, content = inner.only(_TENSOR_DTYPE), inner.only(*_TENSOR_DATA)
    for dtype, size in _FLOAT_BYTES.items():
        typed = np.isin(content.message, dtypes.message[dtypes.integer == dtype])
        single = typed & (content.end - content.start == size)
        fill(tensors.message[content.message[single]], content.start[single], size)
    tags = parts.only(_VALUE_TAG)
    rows = np.flatnonzero(is_scalar[tags.message])
    rows = rows[np.argsort(tags.start[rows], kind="stable")]
    entry = tags.message[rows]
    event = summaries.message[entries.message[entry]]
    return step[event], value[entry], tags.start[rows], tags.end[rows]
