"""Which documents are held out. The choice follows their content, so copies stay together."""

import hashlib
import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median

VALIDATION_SHARE = 0.02
SMALL_CORPUS_SHARE = 0.1
ENOUGH_TOKENS = 65_536  # a small corpus gives more than its share, to reach this
BYTES_PER_TOKEN = 4  # roughly: the split comes before the tokenizer
MOST_CANDIDATES = 50_000
SAMPLE_BYTES_PER_DOCUMENT = 8192


def validation_size(total_tokens: float) -> float:
    """2%, and up to 10% of a small corpus.

    >>> validation_size(1e9), validation_size(1e6), validation_size(1e5)
    (20000000.0, 65536, 10000.0)
    """
    enough = min(ENOUGH_TOKENS, SMALL_CORPUS_SHARE * total_tokens)
    return max(VALIDATION_SHARE * total_tokens, enough)


def key_of(document: bytes) -> int:
    return int.from_bytes(hashlib.sha256(document.strip()).digest()[:8])


@dataclass
class Survey:
    """What one pass over the text finds, in bounded memory."""

    total_bytes: int = 0
    sizes: dict[int, int] = field(default_factory=dict)  # bytes, for the lowest keys
    sample: dict[int, bytes] = field(default_factory=dict)  # openings, for the highest keys


def survey(documents: Iterable[bytes], *, sample_bytes: int) -> Survey:
    found = Survey()
    candidates: list[int] = []  # heaps, each with the first key to give up on top
    sampled: list[int] = []
    for document in documents:
        key = key_of(document)
        found.total_bytes += len(document)
        if key not in found.sizes:
            heapq.heappush(candidates, -key)
        found.sizes[key] = found.sizes.get(key, 0) + len(document)
        if len(candidates) > MOST_CANDIDATES:
            del found.sizes[-heapq.heappop(candidates)]
        if key not in found.sample:
            heapq.heappush(sampled, key)
            found.sample[key] = document[:SAMPLE_BYTES_PER_DOCUMENT]
            sample_bytes -= len(found.sample[key])
        while sample_bytes < 0:
            sample_bytes += len(found.sample.pop(heapq.heappop(sampled)))
    return found


def choose_validation(found: Survey) -> set[int]:
    """Keys in a random order until there is enough text, leaving one at least for training."""
    wanted = BYTES_PER_TOKEN * validation_size(found.total_bytes / BYTES_PER_TOKEN)
    # One very long document would make the validation loss a measure of itself.
    longest = max(wanted / 8, median(found.sizes.values()))
    chosen: set[int] = set()
    for key, size in sorted(found.sizes.items()):
        if wanted > 0 and size <= longest and len(chosen) + 1 < len(found.sizes):
            chosen.add(key)
            wanted -= size
    return chosen
