"""Validation for token files that come without any."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rungwise.corpus.shuffle import mixed
from rungwise.corpus.split import validation_size
from rungwise.corpus.tokens import Ids, Span, TokenStream

HELD_OUT_STRETCHES = 32
SHORTEST_STRETCH_TOKENS = 8192
FINGERPRINT_TOKENS = 16

Stretch = tuple[int, int]  # the first token, and the one after the last


@dataclass(frozen=True)
class TokenFile:
    span: Span
    # Megatron only: each sequence's first byte, and each document's first sequence.
    index: tuple[Ids, Ids] | None = None

    def document_edge(self, token: int, *, within: int) -> int:
        """The next start of a document, if one is marked that near."""
        if self.index is None:
            return token
        offsets, firsts = self.index
        size = np.dtype(self.span.dtype).itemsize
        sequence = firsts[firsts.searchsorted(offsets.searchsorted(token * size))]
        edge = int(offsets[sequence]) // size if sequence < len(offsets) else self.span.tokens
        return edge if edge - token <= within else token

    def document_edges(self) -> Ids:
        starts = np.zeros(1, np.int64)
        if self.index is not None:
            offsets, firsts = self.index
            starts = offsets[firsts[firsts < len(offsets)]] // np.dtype(self.span.dtype).itemsize
        return np.union1d(starts, [0, self.span.tokens])


def hold_out(sources: Sequence[TokenFile], *, find_copies: bool) -> tuple[list[Span], list[Span]]:
    """Training and validation spans. A marked document that has a copy stays in training."""
    stretches = _spread_stretches(sources)
    if find_copies and all(source.index for source in sources):
        stretches = _without_copies(sources, stretches)
    train, validation = [], []
    for source, held_out in zip(sources, stretches, strict=True):
        done = 0
        for first, stop in held_out:
            train.append(source.span.part(done, first))
            validation.append(source.span.part(first, stop))
            done = stop
        train.append(source.span.part(done, source.span.tokens))
    return [span for span in train if span.tokens], [span for span in validation if span.tokens]


def _spread_stretches(sources: Sequence[TokenFile]) -> list[list[Stretch]]:
    """Per file. Long, to cut few documents, and spread, as files are often sorted by source."""
    total = sum(source.span.tokens for source in sources)
    wanted = validation_size(total)
    count = int(np.clip(wanted // SHORTEST_STRETCH_TOKENS, 1, HELD_OUT_STRETCHES))
    length = max(1, int(wanted / count))
    starts = np.arange(1, count + 1) * total // count - length
    stretches = []
    for source in sources:
        tokens = source.span.tokens
        inside = starts[(starts > -length) & (starts < tokens)]
        wanted_edges = np.clip(inside[:, None] + [0, length], 0, tokens).flat
        edges = [source.document_edge(int(edge), within=length) for edge in wanted_edges]
        stretches.append(list(zip(edges[::2], edges[1::2], strict=True)))
        starts -= tokens
    return stretches


def _without_copies(
    sources: Sequence[TokenFile], stretches: Sequence[Sequence[Stretch]]
) -> list[list[Stretch]]:
    edges = [source.document_edges() for source in sources]
    prints = [_fingerprints(source.span, at) for source, at in zip(sources, edges, strict=True)]
    distinct, counts = np.unique(np.concatenate(prints), return_counts=True)
    kept: list[list[Stretch]] = []
    for at, fingerprints, held_out in zip(edges, prints, stretches, strict=True):
        copied = np.isin(fingerprints, distinct[counts > 1])
        copy_starts, copy_stops = at[:-1][copied], at[1:][copied]
        kept.append([])
        for first, stop in held_out:
            inside = (copy_stops > first) & (copy_starts < stop)
            gaps = zip([first, *copy_stops[inside]], [*copy_starts[inside], stop], strict=True)
            kept[-1] += [(int(start), int(end)) for start, end in gaps if start < end]
    return kept


def _fingerprints(span: Span, edges: Ids) -> NDArray[np.uint64]:
    """From each document's length and a few of its ids. Copies always agree; others rarely do."""
    ids = TokenStream([span]).read(0, span.tokens)
    lengths = np.diff(edges)
    fingerprints = mixed(lengths.astype(np.uint64))
    for step in range(FINGERPRINT_TOKENS):
        picked = ids[edges[:-1] + lengths * step // FINGERPRINT_TOKENS]
        fingerprints = mixed(fingerprints + picked.astype(np.uint64))
    return fingerprints
