"""Which sample stands at each position of an endless stream, as a function of that position."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from common.errors import Refusal
from common.state.progress import EarlierBatch, ListedEpoch
from common.step.seeds import seed_for

_ROUNDS = 8
# Permuting this many costs hardly more than permuting one.
_BLOCK = 2048
# Micro-batches whose samples are sorted together. More would pad less, but mix less too.
_GROUPED = 64


class SampleOrder:
    """Shuffled epochs."""

    # Whether samples are lost and repeated if the dataset's items change places between epochs.
    minds_reordering = True

    @property
    def digest(self) -> str | None:
        """Of an order that the user's code makes, which the ranks must agree on."""
        return None

    def epoch_size(self, count: int) -> int:
        return count

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        return sample_indices(seed, count, positions)

    def rows(
        self, seed: int, count: int, start: int, share: Sequence[int], size: int
    ) -> list[np.ndarray]:
        """Those of some micro-batches of the batch at `start`, computed in one go."""
        first = share[0]
        span = range(start + first * size, start + (share[-1] + 1) * size)
        indices = self.indices(seed, count, span, size)
        return [indices[(index - first) * size :][:size] for index in share]

    def some_rows(self, count: int, start: int, size: int) -> np.ndarray:
        """Samples that may be read together, for a look at the data."""
        return sample_indices(0, count, range(start, start + size))

    def begins_epoch(self, position: int, per_step: int, count: int) -> bool:
        return position % (self.epoch_size(count) or 1) < per_step

    def evened(self, position: int) -> int:
        """What the position would be if all epochs were of one size."""
        return position

    def announce(self, position: int) -> None:
        """A step begins there. The script's own code for it has not run yet."""

    def enter(self, position: int) -> bool:
        """An attempt or an epoch begins there. Returns whether its rows are known only now."""
        return False

    def place_at(self, position: int) -> ListedEpoch | None:
        """What a resume needs besides the position."""
        return None


class AsBegun(SampleOrder):
    """The rest of an epoch in the order that another batch size gave it, and then the usual one."""

    def __init__(self, earlier: SampleOrder, sizes: EarlierBatch, usual: SampleOrder) -> None:
        self.earlier, self.sizes, self.usual = earlier, sizes, usual
        self.minds_reordering = usual.minds_reordering

    def epoch_size(self, count: int) -> int:
        return self.usual.epoch_size(count)

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        split = min(max(self.sizes.end, positions.start), positions.stop)
        early, late = range(positions.start, split), range(split, positions.stop)
        rest = self.earlier.indices(seed, count, early, self.sizes.micro_batch)
        return np.concatenate([rest, self.usual.indices(seed, count, late, micro_batch)])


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


class InOrder(SampleOrder):
    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        return np.arange(positions.start, positions.stop, dtype=np.int64) % count


class Weighted(SampleOrder):
    """As torch's WeightedRandomSampler: an epoch is `draws` samples."""

    def __init__(
        self, weights: Any, count: int, draws: int | None = None, replacement: bool = True
    ) -> None:
        self.weights = _one_each(weights, count, "weights")
        self.draws = draws or count
        self.replacement, self.minds_reordering = replacement, not replacement
        if np.count_nonzero(self.weights) < (1 if replacement else self.draws):
            raise Refusal("Too few samples have a weight above 0.", "Check the weights.")
        self._ends = self.weights.cumsum() / self.weights.sum()
        self._epoch = lru_cache(2)(self._draw_epoch)

    def epoch_size(self, count: int) -> int:
        return self.draws

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        if self.replacement:
            points = uniform_at(seed_for(seed, "weighted"), positions) * self._ends[-1]
            return self._ends.searchsorted(points, side="right")
        places = (divmod(position, self.draws) for position in positions)
        return np.array([self._epoch(seed, epoch)[offset] for epoch, offset in places], np.int64)

    def _draw_epoch(self, seed: int, epoch: int) -> np.ndarray:
        """A race of exponential clocks, whose rates are the weights."""
        times = -np.log1p(-uniform_at(seed_for(seed, "weighted", epoch), range(len(self.weights))))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.argsort(times / self.weights, kind="stable")[: self.draws]


class ByLength(SampleOrder):
    """Shuffled epochs, in which each micro-batch has samples of about one length."""

    def __init__(self, lengths: Any, count: int) -> None:
        self.lengths = _one_each(lengths, count, "lengths")
        self._group = lru_cache(4)(self._sorted_group)

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        size, found = _GROUPED * micro_batch, []
        for position in positions:
            epoch, group = position - position % count, position - position % size
            start, stop = max(epoch, group), min(epoch + count, group + size)
            found.append(self._group(seed, range(start, stop), micro_batch)[position - start])
        return np.array(found, np.int64)

    def _sorted_group(self, seed: int, positions: range, micro_batch: int) -> np.ndarray:
        members = sample_indices(seed, len(self.lengths), positions)
        members = members[np.argsort(self.lengths[members], kind="stable")]
        # An epoch may begin or end inside a micro-batch. The whole ones between are shuffled.
        head = min(-positions.start % micro_batch, len(members))
        whole = (len(members) - head) // micro_batch
        blocks = members[head : head + whole * micro_batch].reshape(whole, micro_batch)
        blocks[:] = blocks[
            uniform_at(seed_for(seed, "groups", positions.start), range(whole)).argsort()
        ]
        return members


def _one_each(values: Any, count: int, what: str) -> np.ndarray:
    numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu").numpy()
    if numbers.shape != (count,) or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise Refusal(
            f"The {what} are not {count:,} finite numbers of 0 or more, one for each sample.",
            f"They have the shape {list(numbers.shape)}. Give one for each sample, not each class.",
        )
    return numbers
