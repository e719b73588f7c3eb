"""The order of any sampler, found by running it for each epoch, seeded by that epoch."""

import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import index
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from common.data.changes import Look
from common.data.generators import generators_in, seeded_too
from common.data.order import SampleOrder
from common.distributed.activity import long_work
from common.errors import Failure, Refusal
from common.settings.run import RunSettings
from common.state.progress import ListedEpoch
from common.step.seeds import seed_for, seeded
from common.walking import reachable

# A sampler counts as endless if it gives this many times the data, and more than its own length.
_ENDLESS_TIMES, _FEWEST_ENDLESS, _MOST_BATCHES = 10, 100_000, 10**8
# The share of its batches that must be full, for a sampler to count as having one size.
_USUAL = 0.75


class Listing:
    """An epoch's indices, and where each of its batches begins and ends among them."""

    def __init__(self, batches: Iterable[Any]) -> None:
        flat: list[Any] = []
        bounds = [0]
        for batch in batches:
            flat += batch.tolist() if hasattr(batch, "tolist") else batch
            bounds.append(len(flat))
        self.bounds = np.unique(bounds)
        try:
            self.indices = np.fromiter(map(index, flat), np.int64, len(flat))
            contents = self.indices.tobytes()
        except TypeError:  # Keys, or an index with its bucket's size.
            self.indices = np.fromiter(flat, object, len(flat))
            contents = b"".join(map(pickle.dumps, flat))
        self.digest = hashlib.blake2b(contents, digest_size=8).hexdigest()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> np.ndarray:
        """Empty beyond the last."""
        return self.indices[slice(*self.bounds[np.minimum([number, number + 1], len(self))])]


class Listed(SampleOrder):
    """Each of the sampler's batches takes `unit` positions, however many items it has.

    An epoch is filled up to whole steps, and is listed only when its first step needs the data.
    """

    def __init__(self, batch_sampler: Any, count: int, settings: RunSettings) -> None:
        self.sampler, self.settings = batch_sampler, settings
        parts: list[Any] = [held for _, held in reachable({"": batch_sampler}, 3)]
        is_torchs = type(batch_sampler) is BatchSampler
        self.name = type(batch_sampler.sampler if is_torchs else batch_sampler).__name__
        self._with_epochs = [held for held in parts if _is_sampler_with_epochs(held)]
        self._distributed = [held for held in parts if _splits_as_torch_does(held)]
        self._count = count
        self._endless: Iterator[Any] | None = None
        self._list_the_first_epoch()
        self.first, self.unit = self._listing, self._unit()
        self.size, self.digest = self._positions_for(len(self.first)), self.first.digest
        self.place = ListedEpoch(epoch=-1, start=-self.size, end=0, used=0, digest="")
        # The position of the first batch that is still in the listing. None until that is made.
        self._origin: int | None = None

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
            self._require_repeatable()
            return
        self.place = place.model_copy()
        for epoch in range(1, place.epoch + (position >= place.end)) if self._has_memory else ():
            self._set_epoch(epoch)
            self._list(epoch)

    def begins_epoch(self, position: int, per_step: int, count: int) -> bool:
        return self._origin is None or position >= self.place.end

    def announce(self, position: int) -> None:
        """Before the script's own code for that epoch, whose set_epoch() thus has the last word."""
        if (epoch := self.place.epoch + (position >= self.place.end)) != self._epoch:
            self._set_epoch(epoch)

    def enter(self, position: int) -> None:
        place, is_new = self.place, position >= self.place.end
        epoch = place.epoch + is_new
        if epoch != self._epoch or not (self._endless or self._look.is_like(self._look_now())):
            self._list(epoch)
        listing = self._listing
        if is_new:
            place = ListedEpoch(epoch=epoch, start=position, end=0, used=0, digest=listing.digest)
        elif listing.digest != place.digest:
            raise Failure(
                f"{self.name} does not give the order that epoch {epoch} had before this resume.",
                "Give it the batch size and the attributes that it had. To need less memory, lower "
                "only the run's micro_batch, which splits the sampler's batches.",
            )
        listing.bounds = np.unique(listing.bounds.clip(place.used))
        place.end = position + self._positions_for(len(listing))
        self.place, self._origin = place, position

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
            length = max(size, -(-len(batch) // parts))
            found.append(batch[part * length :][:length])
        return found

    def _list_the_first_epoch(self) -> None:
        self._set_epoch(0)
        before = self._look_now()
        if not self._list(0, self._up_to_endless(self.sampler)):
            self._endless = itertools.chain.from_iterable(itertools.repeat(self.sampler))
            self._batches_per_epoch = self._whole_steps_for(self._count)
            self._list(0)
        # Its next epoch then follows from this one, as after a shuffle in place.
        self._has_memory = bool(self._endless) or not self._look.is_like(before)

    def _list(self, epoch: int, batches: Iterator[Any] | None = None) -> bool:
        """Returns whether the sampler came to an end."""
        seed, self._has_ended = seed_for(self.settings.seed, "sampler", epoch), True
        if self._endless:
            batches = itertools.islice(self._endless, self._batches_per_epoch)
        with (
            long_work("listing an epoch's samples"),
            seeded(torch.device("cpu"), seed),
            seeded_too(generators_in({"sampler": self.sampler}), seed),
            _as_one_process(self._distributed),
        ):
            self._listing = Listing(batches or self.sampler)
        self._epoch, self._look = epoch, self._look_now()
        if not len(self._listing):
            raise Refusal(f"{self.name} gives no batch in epoch {epoch}.", "Check its sizes.")
        return self._has_ended

    def _up_to_endless(self, batches: Iterable[Any]) -> Iterator[Any]:
        stated, items = 0, max(_ENDLESS_TIMES * self._count, _FEWEST_ENDLESS)
        with suppress(TypeError, NotImplementedError, OverflowError):
            stated = len(self.sampler) if len(self.sampler) < _MOST_BATCHES else 0
        for number, batch in enumerate(batches):
            if (items := items - len(batch)) < 0 and number > stated:
                self._has_ended = False
                return
            yield batch

    def _whole_steps_for(self, count: int) -> int:
        """A number of batches that covers so many items, and leaves no step short."""
        return -(-count // self.settings.batch) * self.settings.batch // self._unit()

    def _unit(self) -> int:
        """Batches of one size that fits are split into micro-batches. Any other is one."""
        batch, micro_batch = self.settings.batch, self.settings.micro_batch
        size = int((sizes := np.diff(self._listing.bounds)).max())
        stated = getattr(self.sampler, "batch_size", None)
        is_usual = size == stated or np.mean(sizes == size) >= _USUAL
        return size if is_usual and size % micro_batch == batch % size == 0 else micro_batch

    def _positions_for(self, batches: int) -> int:
        return -(-batches * self.unit // self.settings.batch) * self.settings.batch

    def _require_repeatable(self) -> None:
        if not self._has_memory and self._list(0) and self._listing.digest != self.digest:
            raise Refusal(
                f"{self.name} gives another order each time, so it cannot resume.",
                "Let it draw from the default generators, or from one that it keeps.",
            )

    def _set_epoch(self, epoch: int) -> None:
        for sampler in self._with_epochs:
            sampler.set_epoch(epoch)

    def _look_now(self) -> Look:
        return Look({"sampler": self.sampler})


def _is_sampler_with_epochs(held: object) -> bool:
    kind = type(held)
    return hasattr(kind, "set_epoch") and not hasattr(kind, "__getitem__")


def _splits_as_torch_does(held: object) -> bool:
    return getattr(type(held), "__iter__", None) is DistributedSampler.__iter__


@contextmanager
def _as_one_process(samplers: Sequence[Any]) -> Iterator[None]:
    before = [dict(vars(sampler)) for sampler in samplers]
    for sampler in samplers:
        count = len(sampler.dataset)
        vars(sampler).update(num_replicas=1, rank=0, num_samples=count, total_size=count)
    try:
        yield
    finally:
        for sampler, attributes in zip(samplers, before, strict=True):
            vars(sampler).update(attributes)
