"""A prepared corpus: memory-mapped ids, served as sequences in an order that never moves."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from rungwise.core.counts import format_count
from rungwise.core.errors import InputError
from rungwise.core.records import Record
from rungwise.corpus.shuffle import shuffled
from rungwise.corpus.tasks import Tasks

MANIFEST, TASKS = "corpus.json", "tasks.json"
ORDER_BLOCK = 4096  # sequences whose place in the shuffle is worked out at once
OPEN_FILES = 128  # each memory map holds a file descriptor

Ids = NDArray[np.int64]


class Span(Record):
    """A stretch of ids in a file."""

    path: str  # absolute, or relative to the manifest's folder
    dtype: str
    offset_bytes: int = 0
    tokens: int

    def part(self, start: int, stop: int) -> "Span":
        offset_bytes = self.offset_bytes + start * np.dtype(self.dtype).itemsize
        return Span(
            path=self.path, dtype=self.dtype, offset_bytes=offset_bytes, tokens=stop - start
        )


class Manifest(Record):
    format_version: Literal[1] = 1
    digest: str
    vocab: int
    pad_id: int | None
    bytes_per_token: float | None  # of the validation text, to turn its loss into bits per byte
    train: tuple[Span, ...]
    validation: tuple[Span, ...]
    max_epochs: float = 1.0


class TokenStream:
    """Spans, read as if they were one array."""

    def __init__(self, spans: Sequence[Span], directory: Path = Path()) -> None:
        self._spans = spans
        self._directory = directory
        self._starts = np.cumsum([0, *(span.tokens for span in spans)])
        self._ids = lru_cache(OPEN_FILES)(self._map)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        index = int(self._starts.searchsorted(start, side="right")) - 1
        parts = []
        while start < stop:
            origin = int(self._starts[index])
            parts.append(self._ids(index)[start - origin : stop - origin])
            start += len(parts[-1])
            index += 1
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def windows(self, starts: Ids, length: int) -> Ids:
        if len(self._spans) == 1:
            return np.asarray(self._ids(0)[starts[:, None] + np.arange(length)], np.int64)
        rows = np.empty((len(starts), length), np.int64)
        for row, start in zip(rows, starts.tolist(), strict=True):
            row[:] = self.read(start, start + length)
        return rows

    def _map(self, index: int) -> NDArray[Any]:
        span = self._spans[index]
        path = self._directory / span.path
        try:
            return np.asarray(np.memmap(path, span.dtype, "r", span.offset_bytes, span.tokens))
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot map {path} ({error}). It has moved or changed since the data were "
                "prepared: put it back, or prepare them again in a new folder."
            ) from None


class Corpus:
    """Training and validation ids. A sequence is `seq_len + 1` ids: inputs, and targets one on."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory = directory
        self.vocab = manifest.vocab
        self.pad_id = manifest.pad_id
        self.digest = manifest.digest
        if (tasks := directory / TASKS).exists():
            self.digest = hashlib.sha256(self.digest.encode() + tasks.read_bytes()).hexdigest()
        self.bytes_per_token = manifest.bytes_per_token
        self.max_epochs = manifest.max_epochs
        self._train = TokenStream(manifest.train, directory)
        self._validation = TokenStream(manifest.validation, directory)
        self.train_tokens = len(self._train)
        self.validation_tokens = len(self._validation)

    @classmethod
    def open(cls, directory: str | Path) -> Self:
        return cls(Path(directory), Manifest.load(Path(directory) / MANIFEST))

    @cached_property
    def tasks(self) -> Tasks:
        return Tasks.load(path) if (path := self.directory / TASKS).exists() else Tasks()

    def usable_tokens(self, seq_len: int) -> int:
        """The longest run that stays within `max_epochs`."""
        return int(self.max_epochs * _sequences_in(self._train, seq_len, "training")) * seq_len

    def require(self, tokens: int, seq_len: int) -> None:
        """Refuse a run that would see the data more often than the user allowed."""
        if tokens > self.usable_tokens(seq_len):
            per_epoch = _sequences_in(self._train, seq_len, "training") * seq_len
            epochs = math.ceil(10 * math.ceil(tokens / seq_len) * seq_len / per_epoch) / 10
            raise InputError(
                f"A run of {format_count(tokens)} tokens needs up to {epochs:g} passes over the "
                f"{format_count(per_epoch)} training tokens, and max_epochs is "
                f"{self.max_epochs:g}. Add data, shorten the run, or set max_epochs to {epochs:g} "
                "to accept repeats, which change the loss and the best recipe."
            )

    def train_sequences(self, first: int, count: int, *, seq_len: int, seed: int) -> Ids:
        """Sequences `first` onward of the seed's order, shaped [count, seq_len + 1]."""
        self.require((first + count) * seq_len, seq_len)
        per_epoch = _sequences_in(self._train, seq_len, "training")
        picked = np.empty(count, np.int64)
        filled = 0
        while filled < count:
            epoch, position = divmod(first + filled, per_epoch)
            block, within = divmod(position, ORDER_BLOCK)
            items = _order_block(per_epoch, seed, epoch, block)[within : within + count - filled]
            picked[filled : filled + len(items)] = items
            filled += len(items)
        return self._checked(self._train.windows(picked * seq_len, seq_len + 1))

    def validation_sequences(self, max_count: int, *, seq_len: int) -> Ids:
        """The same sequences on every call, spread evenly over the validation text."""
        available = _sequences_in(self._validation, seq_len, "validation")
        count = min(max_count, available)
        picked = np.arange(count) * available // max(count, 1)
        return self._checked(self._validation.windows(picked * seq_len, seq_len + 1))

    def _checked(self, ids: Ids) -> Ids:
        # Very large token files are only sampled when they are prepared.
        if ids.view(np.uint64).max(initial=0) >= self.vocab:
            raise InputError(
                f"The data hold ids from {ids.min():,} to {ids.max():,}, and the vocabulary is "
                f"{self.vocab:,}. Set vocab to the size of the tokenizer that made them."
            )
        return ids


def _sequences_in(stream: TokenStream, seq_len: int, side: str) -> int:
    if len(stream) <= seq_len:
        raise InputError(
            f"The {side} data have {len(stream):,} tokens, too few for one sequence of "
            f"{seq_len:,}. Add data, or shorten the sequences."
        )
    return (len(stream) - 1) // seq_len


@lru_cache(16)
def _order_block(size: int, seed: int, epoch: int, block: int) -> Ids:
    positions = np.arange(block * ORDER_BLOCK, min(size, (block + 1) * ORDER_BLOCK))
    return shuffled(positions, size, seed=seed, epoch=epoch)
