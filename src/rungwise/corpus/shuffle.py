"""A shuffle of any length that needs no table: a Feistel network with cycle walking."""

import numpy as np
from numpy.typing import NDArray

ROUNDS = 6


def shuffled(
    positions: NDArray[np.int64], size: int, *, seed: int, epoch: int
) -> NDArray[np.int64]:
    """The items that a seeded permutation of range(size) has at `positions`.

    >>> sorted(shuffled(np.arange(5), 5, seed=0, epoch=0).tolist())
    [0, 1, 2, 3, 4]
    """
    keys = np.random.SeedSequence([seed % 2**64, epoch]).generate_state(ROUNDS, np.uint64)
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    items = _feistel(positions.astype(np.uint64), half_bits, keys)
    # The network permutes a power of four. Walking on until back in range keeps it one-to-one.
    while (outside := np.flatnonzero(items >= size)).size:
        items[outside] = _feistel(items[outside], half_bits, keys)
    return items.astype(np.int64)


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer: every input bit moves every output bit."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _feistel(
    items: NDArray[np.uint64], half_bits: int, keys: NDArray[np.uint32 | np.uint64]
) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = items >> shift, items & mask
    for key in keys:
        left, right = right, left ^ (mixed(right + key) & mask)
    return np.asarray((left << shift) | right)
