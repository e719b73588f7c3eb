"""The order of a sampler of the user's: its batches, laid over the run's positions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from common.data.order import SampleOrder
from common.data.samplers import LISTING, Epochs, Listing, Trial
from common.distributed.activity import long_work
from common.errors import Failure, Refusal
from common.settings.run import RunSettings
from common.state.progress import ListedEpoch

# The share of its batches that must be full, for a sampler to count as having one size.
_USUAL = 0.75


class Listed(SampleOrder):
    """Each of the sampler's batches takes `unit` positions, however many items it has.

    An epoch is filled up to whole steps, and is listed only when its first step needs the data.
    """

    minds_reordering = False

    def __init__(self, batch_sampler: Any, count: int, settings: RunSettings) -> None:
        self.epochs, self.settings = Epochs(batch_sampler, count, settings.seed), settings
        self.name = self.epochs.name
        # The position of the first batch that is still in the listing. None until that is made.
        self._origin: int | None = None

    @cached_property
    def first(self) -> Listing:
        first = self._trial.first
        if self._of_endless:
            first.bounds = first.bounds[: self._of_endless + 1]
        return first

    @cached_property
    def unit(self) -> int:
        """Batches of one size that fits are split into micro-batches. Any other is one."""
        batch, micro_batch = self.settings.batch, self.settings.micro_batch
        size = int((sizes := np.diff(self._trial.first.bounds)).max())
        stated = getattr(self.epochs.sampler, "batch_size", None)
        is_usual = size == stated or np.mean(sizes == size) >= _USUAL
        return size if is_usual and size % micro_batch == batch % size == 0 else micro_batch

    @property
    def size(self) -> int:
        return self._positions_for(len(self.first))

    @property
    def digest(self) -> str:
        return self.first.digest

    def epoch_size(self, count: int) -> int:
        return self.size

    def evened(self, position: int) -> int:
        place = self.place
        within = (position - place.start) * self.size // (place.end - place.start)
        return place.epoch * self.size + within

    def indices(self, seed: int, count: int, positions: range, micro_batch: int) -> np.ndarray:
        return self.first.indices[positions.start : positions.stop]

    def some_rows(self, count: int, start: int, size: int) -> np.ndarray:
        return self.first[start // size % len(self.first)]

    def resume(self, place: ListedEpoch | None, position: int) -> None:
        if not place and position:
            raise Refusal(
                f"The run did not have the sampler {self.name} so far.",
                "Give it the sampler that it had, or start a new run with --init-from.",
            )
        if not place:
            self._trial = self.epochs.trial(twice=True)
            place = ListedEpoch(epoch=-1, start=-self.size, end=0)
            place.has_memory = self._trial.has_memory
            # Without a memory, the one trial has given the same order twice.
            if place.has_memory and self.epochs.trial().first.digest != self.digest:
                raise Refusal(
                    f"{self.name} gives another order each time, so it cannot resume.",
                    "Let it draw from the default generators, or from one that it keeps.",
                )
        # The trial must come first, since running the sampler may change it.
        self.place, self._listing = place.model_copy(), self.first
        for epoch in range(self._epoch_at(position)) if place.has_memory else ():
            self.epochs.set_epoch(epoch)
            self._list(epoch)

    def begins_epoch(self, position: int, per_step: int, count: int) -> bool:
        return not self._is_listed(position)

    def announce(self, position: int) -> None:
        """Before the script's own code for that epoch, whose set_epoch() thus has the last word."""
        if not self._is_listed(position):
            self.epochs.set_epoch(self._epoch_at(position))

    def enter(self, position: int) -> bool:
        place, epoch = self.place, self._epoch_at(position)
        self._listing = listing = self._list(epoch)
        if epoch != place.epoch:
            new = {"epoch": epoch, "start": position, "used": 0, "digest": listing.digest}
            place = place.model_copy(update=new)
        elif listing.digest != place.digest:
            raise Failure(
                f"{self.name} does not give the order that epoch {epoch} had before this resume.",
                "Give it the batch size and the attributes that it had, and shuffle only in its "
                "__iter__. To need less memory, lower only the run's micro_batch.",
            )
        listing.bounds = np.unique(listing.bounds.clip(place.used))
        place.end = position + self._positions_for(len(listing))
        self.place, self._origin = place, position
        return True

    def place_at(self, position: int) -> ListedEpoch:
        assert self._origin is not None
        number = min((position - self._origin) // self.unit, len(self._listing))
        return self.place.model_copy(update={"used": int(self._listing.bounds[number])})

    def rows(
        self, seed: int, count: int, start: int, share: Sequence[int], size: int
    ) -> list[np.ndarray]:
        if self._origin is None or start >= self.place.end:
            return []
        found, parts = [], self.unit // size
        for micro in share:
            number, part = divmod((start - self._origin) // size + micro, parts)
            batch = self._listing[number]
            pieces = np.array_split(batch, np.clip(-(-len(batch) // size), 1, parts))
            found.append(pieces[part] if part < len(pieces) else batch[:0])
        return found

    @cached_property
    def _trial(self) -> Trial:
        """Put off, since a new run makes a more thorough one."""
        return self.epochs.trial()

    @property
    def _of_endless(self) -> int:
        steps = -(-self.epochs.count // self.settings.batch)
        return self._trial.is_endless * steps * self.settings.batch // self.unit

    def _epoch_at(self, position: int) -> int:
        return self.place.epoch + (position >= self.place.end)

    def _is_listed(self, position: int) -> bool:
        return self._origin is not None and position < self.place.end

    def _list(self, epoch: int) -> Listing:
        with long_work(LISTING):
            return self.epochs.listing(epoch, self._of_endless)

    def _positions_for(self, batches: int) -> int:
        return -(-batches * self.unit // self.settings.batch) * self.settings.batch
