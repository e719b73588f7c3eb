"""Other orders than shuffled epochs. Like that one, each is a function of the position alone."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from common.data.order import SampleOrder, sample_indices, uniform_at
from common.errors import Refusal
from common.step.seeds import seed_for

# Micro-batches whose samples are sorted together. More would pad less, but mix less too.
_GROUPED = 64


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
        self.replacement = replacement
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
    numbers = torch.as_tensor(values, dtype=torch.float64).cpu().numpy()
    if numbers.shape != (count,) or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise Refusal(
            f"The {what} are not {count:,} finite numbers of 0 or more, one for each sample.",
            f"They have the shape {list(numbers.shape)}. Give one for each sample, not each class.",
        )
    return numbers
