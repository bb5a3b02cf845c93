"""Ready token files of nanoGPT, llm.c and Megatron, checked and then mapped where they are."""

import hashlib
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rungwise.core.errors import InputError
from rungwise.corpus.spec import DataSpec
from rungwise.corpus.token_split import TokenFile, hold_out
from rungwise.corpus.tokens import Manifest, Span, TokenStream

LLMC_HEADER_BYTES = 1024
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the magic number
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
VALIDATION_NAME = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)
LARGEST_VOCAB = 1 << 21  # ids beyond it are bytes read with the wrong type
BLOCK_TOKENS = 1 << 18
MOST_BLOCKS = 4096  # a billion tokens are read in full, and more are sampled


def map_token_files(
    spec: DataSpec, files: Sequence[Path], validation_files: Sequence[Path], vocab: int | None
) -> Manifest:
    named = [file for file in files if VALIDATION_NAME.search(file.stem)]
    if not validation_files and len(named) < len(files):
        validation_files = named
    sources = [_open(file, spec) for file in files if file not in validation_files]
    held_out = [_open(file, spec).span for file in validation_files]
    if not sources:
        raise InputError("Every file in paths is also in validation_paths. Keep them apart.")
    spans = [source.span for source in sources] + held_out
    blocks_per_token = MOST_BLOCKS / sum(span.tokens for span in spans)
    scans = [_scan(span, spec, vocab, blocks_per_token) for span in spans]
    vocab = vocab or max(spec.pad_id or 0, *(largest for largest, _ in scans)) + 1
    digests = [digest for _, digest in scans]
    for span, digest in zip(held_out, digests[len(sources) :], strict=True):
        if digest in digests[: len(sources)]:
            raise InputError(f"{span.path} is a copy of a training file. Validate on other text.")
    train, validation = spans[: len(sources)], held_out
    if not held_out:
        train, validation = hold_out(sources, find_copies=blocks_per_token * BLOCK_TOKENS >= 1)
    content = [digests, [span.tokens for span in train + validation], vocab, spec.pad_id]
    return Manifest(
        digest=hashlib.sha256(repr(content).encode()).hexdigest(),
        vocab=vocab,
        pad_id=spec.pad_id,
        bytes_per_token=None,
        train=tuple(train),
        validation=tuple(validation),
    )


def _open(path: Path, spec: DataSpec) -> TokenFile:
    if path.suffix.lower() != ".bin":
        raise InputError(f"{path} is compressed. Unpack it: token files are mapped where they are.")
    if path.with_suffix(".idx").exists():
        return _open_megatron(path, path.with_suffix(".idx"))
    size = path.stat().st_size
    header = np.fromfile(path, "<i4", count=3).tolist()
    if len(header) == 3 and header[0] in LLMC_DTYPES:
        return TokenFile(_span(path, LLMC_DTYPES[header[0]], LLMC_HEADER_BYTES, header[2]))
    dtype = np.dtype(spec.token_dtype)
    if size % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype} ids. "
            "Check token_dtype, and that the file is complete."
        )
    return TokenFile(_span(path, dtype.str, 0, size // dtype.itemsize))


def _open_megatron(path: Path, index: Path) -> TokenFile:
    header = np.fromfile(index, np.uint8, count=MEGATRON_HEADER.size).tobytes()
    magic, version, code, sequences, marks = MEGATRON_HEADER.unpack(
        header.ljust(MEGATRON_HEADER.size, b"\0")
    )
    needed_bytes = MEGATRON_HEADER.size + 12 * sequences + 8 * marks
    known = (magic, version) == (b"MMIDIDX\0\0", 1) and code in MEGATRON_DTYPES
    if not known or not sequences or not marks or index.stat().st_size < needed_bytes:
        raise InputError(
            f"{index} is not a complete Megatron index (version 1) of whole-number ids. "
            "Make it again with Megatron's preprocess_data.py."
        )
    start = MEGATRON_HEADER.size
    lengths = np.memmap(index, "<i4", "r", start, sequences)
    offsets = np.memmap(index, "<i8", "r", start + 4 * sequences, sequences)
    firsts = np.memmap(index, "<i8", "r", start + 12 * sequences, marks)
    dtype = np.dtype(MEGATRON_DTYPES[code])
    tokens = int(offsets[-1]) // dtype.itemsize + int(lengths[-1])
    return TokenFile(_span(path, dtype.str, 0, tokens), (offsets, firsts))


def _span(path: Path, dtype: str, offset_bytes: int, tokens: int) -> Span:
    expected = offset_bytes + tokens * np.dtype(dtype).itemsize
    if (size := path.stat().st_size) != expected:
        raise InputError(
            f"{path} has {size:,} bytes, and its {tokens:,} tokens take {expected:,}. "
            "Copy or make the file again."
        )
    if tokens <= 0:
        raise InputError(f"{path} holds no tokens. Make it again, or leave it out.")
    return Span(path=str(path), dtype=dtype, offset_bytes=offset_bytes, tokens=tokens)


def _scan(
    span: Span, spec: DataSpec, vocab: int | None, blocks_per_token: float
) -> tuple[int, str]:
    """Check a file's ids. Returns the largest, and a digest of what was read."""
    stream = TokenStream([span])
    stride = max(BLOCK_TOKENS, 2 * int(0.5 / blocks_per_token))
    digest = hashlib.sha256()
    smallest, largest = np.inf, 0
    for start in range(0, span.tokens, stride):
        ids = stream.read(start, min(span.tokens, start + BLOCK_TOKENS))
        if start == 0:
            _refuse_halved_ids(ids, span)
        smallest, largest = min(smallest, int(ids.min())), max(largest, int(ids.max()))
        digest.update(ids.data)
    if smallest < 0 or largest >= max(vocab or 0, LARGEST_VOCAB):
        raise InputError(
            f"{span.path}, read as {np.dtype(span.dtype)}, holds ids from {smallest:,} to "
            f"{largest:,}, which no vocabulary has. Check token_dtype."
        )
    if vocab and largest >= vocab:
        raise InputError(
            f"{span.path} holds the id {largest:,}, and the vocabulary is {vocab:,}. "
            f"Set vocab to {largest + 1:,} or more, or leave it out."
        )
    if smallest == largest:
        what = "padding" if largest == spec.pad_id else "the same id, as if it were all padding"
        raise InputError(f"{span.path} holds nothing but {what} ({largest}). Make it again.")
    return largest, digest.hexdigest()


def _refuse_halved_ids(ids: NDArray[Any], span: Span) -> None:
    """An id read with half its width becomes two, and the second is always 0 or tiny."""
    if len(ids) < 32 or ids.itemsize > 4:
        return
    lower, upper = int(ids[::2].max()), int(ids[1::2].max())
    if upper < 32 and lower > 256 * upper:
        wider = {1: "uint16", 2: "uint32", 4: "int64"}[ids.itemsize]
        raise InputError(
            f"{span.path}, read as {ids.dtype}, has {upper} or less at every second place: its ids "
            f'are wider. Set token_dtype to "{wider}".'
        )
