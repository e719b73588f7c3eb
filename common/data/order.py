"""Which sample stands at each position of an endless stream of shuffled epochs."""

from functools import lru_cache

import numpy as np

from common.step.seeds import seed_for

_ROUNDS = 8
# Permuting this many costs hardly more than permuting one.
_BLOCK = 2048


class SampleOrder:
    """Shuffled epochs."""

    def epoch_size(self, count: int) -> int:
        return count

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        return sample_indices(seed, count, positions)


def uniform_at(key: int, positions: range) -> np.ndarray:
    """A number in [0, 1) for each position."""
    counters = np.arange(positions.start, positions.stop, dtype=np.uint64)
    return (_mix(_mix(counters + np.uint64(1)) + np.uint64(key)) >> np.uint64(11)) / 2.0**53


def sample_indices(seed: int, count: int, positions: range) -> np.ndarray:
    """Every `count` positions hold each sample once. Time and memory do not depend on `count`."""
    parts, position = [np.empty(0, np.int64)], positions.start
    while position < positions.stop:
        epoch, offset = divmod(position, count)
        block, skipped = divmod(offset, _BLOCK)
        parts.append(_block_of(seed, count, epoch, block)[skipped:][: positions.stop - position])
        position += len(parts[-1])
    return np.concatenate(parts)


@lru_cache(maxsize=4)
def _block_of(seed: int, count: int, epoch: int, block: int) -> np.ndarray:
    offsets = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, count))
    return _permute(offsets, count, seed_for(seed, "order", epoch))


def _permute(offsets: np.ndarray, count: int, key: int) -> np.ndarray:
    """A Feistel network permutes a range of 4**n; values beyond `count` go through it again."""
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    values = _feistel(offsets.astype(np.uint64), half_bits, key)
    while (outside := values >= count).any():
        values[outside] = _feistel(values[outside], half_bits, key)
    return values.astype(np.int64)


def _feistel(values: np.ndarray, half_bits: int, key: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for round_key in _mix(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(key)):
        left, right = right, left ^ (_mix(right + round_key) & mask)
    return (left << shift) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
