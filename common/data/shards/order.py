"""Shuffled epochs in which each block of a shard is read once, by one rank.

Each micro-batch of a global batch is a lane. An epoch shuffles the blocks and deals each lane a run
of them, which it mixes a few at a time. Ranks own whole lanes; the order does not depend on which.
"""

from functools import lru_cache

import numpy as np

from common.data.order import SampleOrder, uniform_at
from common.step.seeds import seed_for

_MIXED_BYTES = 64 << 20
_FEWEST_MIXED, _MOST_MIXED = 4, 64


def blocks_to_mix(block_bytes: float) -> int:
    return int(np.clip(_MIXED_BYTES // max(1, block_bytes), _FEWEST_MIXED, _MOST_MIXED))


def can_deal(blocks: int | np.integer, lanes: int) -> bool:
    """With fewer, a lane would see too little of the set."""
    return int(blocks) >= _FEWEST_MIXED * lanes


class BlockOrder(SampleOrder):
    """`sizes` counts the samples of each block, and `mixed` the blocks that a lane mixes."""

    def __init__(self, sizes: np.ndarray, mixed: int, lanes: int) -> None:
        self.sizes = sizes
        self.mixed = mixed
        self.lanes = lanes
        self._firsts = sizes.cumsum() - sizes
        self._shuffled = lru_cache(2)(self._shuffle_blocks)
        self._window = lru_cache(2 * lanes)(self._mix_window)

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        parts, position = [np.empty(0, np.int64)], positions.start
        while position < positions.stop:
            epoch = position // count
            lane = position // micro_batch % self.lanes
            earlier, by_now, by_the_end = (
                self._dealt(end, micro_batch)
                for end in (epoch * count, position, (epoch + 1) * count)
            )
            shares = by_the_end - earlier
            own = range(int(shares[:lane].sum()), int(shares[: lane + 1].sum()))
            place = own.start + int(by_now[lane] - earlier[lane])
            edges = self._shuffled(seed, epoch)[1]
            first = (int(edges.searchsorted(place, "right")) - 1) // self.mixed * self.mixed
            last = min(first + self.mixed, len(self.sizes))
            window = range(max(own.start, edges[first]), min(own.stop, edges[last]))
            most = min(positions.stop - position, micro_batch - position % micro_batch)
            parts.append(self._window(seed, epoch, window)[place - window.start :][:most])
            position += len(parts[-1])
        return np.concatenate(parts)

    def _dealt(self, position: int, micro_batch: int) -> np.ndarray:
        """How many of the earlier positions each lane has had."""
        batches, rest = divmod(position, self.lanes * micro_batch)
        begun = (rest - micro_batch * np.arange(self.lanes)).clip(0, micro_batch)
        return batches * micro_batch + begun

    def _shuffle_blocks(self, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in that epoch's order, and at which places they begin and end."""
        blocks = _permutation(len(self.sizes), seed, "blocks", epoch)
        return blocks, np.concatenate([[0], self.sizes[blocks].cumsum()])

    def _mix_window(self, seed: int, epoch: int, window: range) -> np.ndarray:
        blocks, edges = self._shuffled(seed, epoch)
        places = window.start + _permutation(len(window), seed, "window", epoch, window.start)
        ranks = edges.searchsorted(places, "right") - 1
        return self._firsts[blocks[ranks]] + places - edges[ranks]


def _permutation(count: int, *position: int | str) -> np.ndarray:
    return uniform_at(seed_for(*position), range(count)).argsort(kind="stable")
