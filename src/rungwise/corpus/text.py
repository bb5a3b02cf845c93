"""Text to token files: one pass to choose the split and the tokenizer's sample, one to encode."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from rungwise.core.errors import InputError
from rungwise.corpus.encoding import SMALLEST_VOCAB, Encoder, Ids, load_encoder, train_bpe
from rungwise.corpus.sources import read_documents
from rungwise.corpus.spec import DEFAULT_VOCAB, DataSpec
from rungwise.corpus.split import Survey, choose_validation, key_of, survey
from rungwise.corpus.tokens import Manifest, Span

LONGEST_DOCUMENT_CHARS = 1 << 20
PASSAGE_CHARS = 8192
FEWEST_DOCUMENTS = 20  # with fewer, passages are held out instead of whole documents
BATCH_BYTES = 8 << 20
BATCHES_AT_ONCE = min(4, os.cpu_count() or 1)  # to overlap the parts that use only one core
SAMPLE_BYTES_PER_TOKEN_TYPE = 1024
LARGEST_SAMPLE_BYTES = 128 << 20

Reader = Callable[[Sequence[Path]], Iterator[tuple[bytes, bool]]]


def tokenize_text(
    spec: DataSpec,
    files: Sequence[Path],
    validation_files: Sequence[Path],
    tokenizer_file: Path | None,
    directory: Path,
) -> Manifest:
    """Write train.ids, validation.ids and tokenizer.json into `directory`."""
    encoder = load_encoder(tokenizer_file) if tokenizer_file else None
    vocab = _vocab(spec, encoder)
    sample_bytes = min(LARGEST_SAMPLE_BYTES, SAMPLE_BYTES_PER_TOKEN_TYPE * max(vocab, 2048))
    read, found = _survey(spec, files, sample_bytes=0 if encoder else sample_bytes)
    if validation_files:
        held_out = {key_of(text) for text, _ in read(validation_files)}
    else:
        held_out = choose_validation(found)
    if encoder is None:
        sample = (text for key, text in sorted(found.sample.items()) if key not in held_out)
        encoder = train_bpe(sample, vocab)
    encoder.tokenizer.save(str(directory / "tokenizer.json"))

    with ThreadPoolExecutor(BATCHES_AT_ONCE) as pool:
        train = _TokenWriter(directory / "train.ids", encoder, pool)
        validation = _TokenWriter(directory / "validation.ids", encoder, pool)
        _deal(chain(read(validation_files), read(files)), held_out, train, validation)
        validation_span, train_span = validation.finish(), train.finish()
    for side, writer in (("training", train), ("validation", validation)):
        if len(writer.some_ids - {spec.pad_id, encoder.end_id}) < 2:
            raise InputError(
                f"{', '.join(spec.paths)}: with training and validation kept apart, {side} has "
                "no text, or only padding, or one token over and over. Add documents that differ "
                "from one another, and check that the tokenizer suits them."
            )
    content = [train.digest.digest(), validation.digest.digest(), encoder.tokenizer.to_str()]
    return Manifest(
        digest=hashlib.sha256(repr([*content, vocab, spec.pad_id]).encode()).hexdigest(),
        vocab=vocab,
        pad_id=spec.pad_id,
        bytes_per_token=validation.text_bytes / validation_span.tokens,
        train=(train_span,),
        validation=(validation_span,),
    )


def _vocab(spec: DataSpec, encoder: Encoder | None) -> int:
    needed = encoder.vocab if encoder else SMALLEST_VOCAB
    vocab = spec.vocab or (needed if encoder else DEFAULT_VOCAB)
    if vocab < needed:
        raise InputError(
            f"vocab is {vocab:,}, and {spec.tokenizer or 'a byte-level BPE'} needs {needed:,}. "
            "Raise vocab, or leave it out."
        )
    return vocab


def _survey(spec: DataSpec, files: Sequence[Path], *, sample_bytes: int) -> tuple[Reader, Survey]:
    """Cut documents only as finely as it takes to have enough of them to split."""
    for longest in (LONGEST_DOCUMENT_CHARS, PASSAGE_CHARS, PASSAGE_CHARS // 16):
        passage = min(longest, PASSAGE_CHARS)
        read = partial(read_documents, text_field=spec.text_field, longest=longest, passage=passage)
        found = survey((text for text, _ in read(files)), sample_bytes=sample_bytes)
        if len(found.sizes) >= FEWEST_DOCUMENTS:
            break
    if not found.sizes:
        raise InputError(f"{', '.join(spec.paths)}: there is no text. Check the data path.")
    return read, found


class _TokenWriter:
    """Encodes documents in large batches, and appends their ids to a file."""

    def __init__(self, path: Path, encoder: Encoder, pool: ThreadPoolExecutor) -> None:
        self._path = path
        self._encoder = encoder
        self._pool = pool
        self._running: deque[Future[Ids]] = deque()
        self._dtype = np.dtype("<u2" if encoder.vocab <= 1 << 16 else "<u4")
        self._texts: list[bytes] = []
        self._ends: list[bool] = []
        self._waiting_bytes = 0
        self.text_bytes = 0
        self.some_ids: set[int] = set()  # enough of them to tell text from padding
        self.digest = hashlib.sha256()
        path.write_bytes(b"")

    def add(self, text: bytes, ends: bool) -> None:
        self._texts.append(text)
        self._ends.append(ends)
        self._waiting_bytes += len(text)
        self.text_bytes += len(text)
        if self._waiting_bytes >= BATCH_BYTES:
            self._submit(leave_running=BATCHES_AT_ONCE)

    def finish(self) -> Span:
        self._submit(leave_running=0)
        tokens = self._path.stat().st_size // self._dtype.itemsize
        return Span(path=f"../{self._path.name}", dtype=self._dtype.str, tokens=tokens)

    def _submit(self, *, leave_running: int) -> None:
        if self._texts:
            self._running.append(self._pool.submit(self._encoder.encode, self._texts, self._ends))
        self._texts, self._ends, self._waiting_bytes = [], [], 0
        while len(self._running) > leave_running:
            ids = self._running.popleft().result().astype(self._dtype)
            if len(self.some_ids) < 4:
                self.some_ids.update(np.flatnonzero(np.bincount(ids)).tolist())
            self.digest.update(ids.data)
            with self._path.open("ab") as file:
                file.write(ids.data)
                file.flush()
                os.fsync(file.fileno())


def _deal(
    documents: Iterator[tuple[bytes, bool]],
    held_out: set[int],
    train: _TokenWriter,
    validation: _TokenWriter,
) -> None:
    """A held-out document goes to validation once, and its copies go nowhere."""
    unseen = set(held_out)
    for text, ends in documents:
        if (key := key_of(text)) not in held_out:
            train.add(text, ends)
        elif key in unseen:
            unseen.remove(key)
            validation.add(text, ends)
