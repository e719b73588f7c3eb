"""Running any sampler for one epoch, seeded by that epoch."""

import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from operator import index
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from common.data.changes import Look
from common.data.generators import generators_in, seeded_too
from common.data.host import on_the_host
from common.data.processes import ReadingProcesses
from common.distributed.activity import long_work
from common.distributed.isolation import alone
from common.errors import Refusal
from common.step.seeds import seed_for, seeded
from common.walking import reachable

# A sampler counts as endless if it gives this many times the data, and more than its own length.
_ENDLESS_TIMES, _FEWEST_ENDLESS, _MOST_BATCHES = 10, 100_000, 10**8
LISTING = "listing an epoch's samples"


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


class Epochs:
    """Runs a batch sampler as one process would."""

    def __init__(self, sampler: Any, count: int, seed: int) -> None:
        self.sampler, self.count, self.seed = sampler, count, seed
        self.name = type(sampler.sampler if type(sampler) is BatchSampler else sampler).__name__
        parts: list[Any] = [held for _, held in reachable({"": sampler}, 3)]
        self._samplers = [p for p in parts if not hasattr(type(p), "__getitem__")]
        self.distributed = [held for held in parts if _splits_as_torch_does(held)]
        self._endless = itertools.chain.from_iterable(itertools.repeat(sampler))
        for held in self._samplers:
            if hasattr(type(held), "__iter__") and not _splits_as_torch_does(held):
                _require_for_one_process(held)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._samplers:
            if hasattr(type(sampler), "set_epoch"):
                sampler.set_epoch(epoch)

    def listing(self, epoch: int, of_endless: int = 0, batches: Iterable[Any] = ()) -> Listing:
        """`of_endless` is the number of batches that an endless sampler gives for one epoch."""
        seed = seed_for(self.seed, "sampler", epoch)
        with (
            on_the_host(),
            seeded(torch.device("cpu"), seed),
            seeded_too(generators_in({"sampler": self.sampler}), seed),
            _as_one_process(self.distributed),
        ):
            own = itertools.islice(self._endless, of_endless) if of_endless else self.sampler
            listing = Listing(batches or own)
        if not len(listing):
            raise Refusal(
                f"{self.name} gives no batch in epoch {epoch}.",
                "It must have some before the loop begins, and give them each time that it is run.",
            )
        return listing

    def trial(self, twice: bool = False) -> "Trial":
        """In a fork, since running a sampler may change it."""
        with long_work(LISTING), closing(ReadingProcesses(self, 1)) as process:
            trial: Trial = process.read(twice, None)
        return trial

    def read(self, twice: bool, _rng: None) -> "Trial":
        self.set_epoch(0)
        before, self._is_endless = Look({"": self.sampler}), False
        first = self.listing(0, batches=self._up_to_endless())
        has_memory = self._is_endless or not Look({"": self.sampler}).is_like(before)
        if twice and not has_memory:
            # A generator that it keeps, for one, cannot be looked into.
            has_memory = next(iter(self.sampler), None) is None or (
                self.listing(0).digest != first.digest
            )
        return Trial(first, self._is_endless, has_memory)

    def _up_to_endless(self) -> Iterator[Any]:
        stated, items = 0, max(_ENDLESS_TIMES * self.count, _FEWEST_ENDLESS)
        with suppress(Exception):  # A sampler needs no length.
            stated = len(self.sampler) if len(self.sampler) < _MOST_BATCHES else 0
        for number, batch in enumerate(self.sampler):
            if (items := items - len(batch)) < 0 and number > stated:
                self._is_endless = True
                return
            yield batch


class Trial(NamedTuple):
    first: Listing
    is_endless: bool
    # Whether each epoch follows from the one before, as after a shuffle in place.
    has_memory: bool


def _require_for_one_process(sampler: object) -> None:
    """The ranks may well agree on its order, which is then only a share of the epoch."""
    for name in ("num_replicas", "world_size", "num_processes"):
        if isinstance(count := getattr(sampler, name, None), int) and count > 1:
            raise Refusal(
                f"{type(sampler).__name__} gives one share of {count}, by its {name}.",
                f"anyrank shares the samples out. Make it with {name}=1, as for one process.",
            )


def _splits_as_torch_does(held: object) -> bool:
    return getattr(type(held), "__iter__", None) is DistributedSampler.__iter__


def make_whole(sampler: Any, count: int) -> None:
    """Turns a DistributedSampler into the one that a single process would have."""
    vars(sampler).update(num_replicas=1, rank=0, num_samples=count, total_size=count)


@contextmanager
def _as_one_process(samplers: Sequence[Any]) -> Iterator[None]:
    before = [dict(vars(sampler)) for sampler in samplers]
    for sampler in samplers:
        make_whole(sampler, len(sampler.dataset))
    try:
        with alone():
            yield
    finally:
        for sampler, attributes in zip(samplers, before, strict=True):
            vars(sampler).update(attributes)
