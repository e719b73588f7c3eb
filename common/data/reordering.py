"""Noticing that a dataset's items change places between two epochs that share a step.

That step has read the new epoch's first items from their old places. So the epoch would repeat
those, and never see the ones that are there now.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

from common.data.order import sample_indices
from common.distributed.activity import watched_work
from common.errors import Failure

# From indices to the digests of each item's parts, in one state of the dataset.
Digests = Callable[[Sequence[int]], Iterable[list[str]]]

# A few items tell whether anything has changed. Of more, about 6**2 meet again after a shuffle.
_FEW, _FEWEST, _TIMES_THE_ROOT = 8, 256, 6
# Items that are drawn anew meet by chance too, but then as often within one epoch.
_ENOUGH_MOVED, _MOVED_PER_TWIN = 12, 4
# A dataset that changes in other ways does so in each epoch, and should not pay each time.
_MOST_COMPARISONS = 3
_COMPARING = "comparing the dataset's items between epochs"


class Reordering:
    def __init__(self, count: int, epoch_size: int, per_step: int) -> None:
        wanted = min(count, max(_FEWEST, _TIMES_THE_ROOT * math.isqrt(count)))
        self._indices = sample_indices(0, count, range(wanted)).tolist()
        self._is_whole, self._epoch_size, self._per_step = wanted == count, epoch_size, per_step
        self._comparisons_left = _MOST_COMPARISONS

    def kept(self, items: Digests) -> Digests:
        """As they are now, where no forked reader keeps them so."""
        with watched_work(_COMPARING):
            known = dict(zip(self._indices, items(self._indices), strict=True))
        return lambda indices: map(known.__getitem__, indices)

    def require_none(self, before: Digests, now: Digests) -> Digests:
        """Returns what to compare the next epoch with."""
        few = self._indices[:_FEW]
        with watched_work(_COMPARING):
            if not self._comparisons_left or [*before(few)] == [*now(few)]:
                return before
        self._comparisons_left -= 1
        before, now = self.kept(before), self.kept(now)
        old, new = (zip_longest(*items(self._indices)) for items in (before, now))
        if any(map(self._have_moved, old, new)):
            raise Failure(
                "The dataset's items change places between epochs. Since the step that ends an "
                "epoch holds the next one's first samples, some would be lost and others repeated "
                f"({self._epoch_size:,} samples an epoch, {self._per_step:,} a step).",
                "Leave the shuffling to DataLoader(shuffle=True), with which this run can go on. "
                "Or start a run with a sampler of your own, such as sampler=range(len(dataset)), "
                "under which each epoch ends with a step.",
            )
        return now

    def _have_moved(self, old: Sequence[str], new: Sequence[str]) -> bool:
        """By one part of the items, since a transform may have changed the others."""
        if self._is_whole and Counter(old) == Counter(new):
            return old != new
        known, twins = set(old), len(old) + len(new) - len(set(old)) - len(set(new))
        moved = sum(now != then and now in known for then, now in zip(old, new, strict=True))
        return moved >= min(_ENOUGH_MOVED, len(old) / 2) + _MOVED_PER_TWIN * twins
