"""The check, at the start, that every rank's dataset gives the same items."""

import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.data.dataset import Dataset
from common.data.order import SampleOrder
from common.data.processes import ReadingProcesses
from common.distributed.world import World
from common.errors import Refusal
from common.state.digests import digest_of
from common.step.batches import map_tensors
from common.text import some_of

# Each round reads twice as much as the last. None begins after this many seconds.
_SECONDS = 0.5
_MOST_ROUNDS = 20
_REMEDY = (
    "Give every node the same files, sort what you list (folders, sets), and seed any split or "
    "shuffle that is made before anyrank.Run()."
)


def compare_datasets(
    data: Dataset, world: World, size: int, workers: int, may_fail: bool = False
) -> str | None:
    """Refuses if the ranks differ. Returns a warning if they cannot be compared.

    `may_fail` lets items raise errors, as those of a step that is left out may.
    """
    if world.size == 1:
        return None
    facts = world.gather_objects(json.dumps({"count": len(data)} | data.facts, sort_keys=True))
    if other := next((rank for rank, own in enumerate(facts) if own != facts[0]), None):
        raise _refusal(
            f"Rank {other} has other data than rank 0: {facts[other]:.200}, not {facts[0]:.200}."
        )
    require_same_order(data.sample_order, world)
    if "fingerprint" in data.facts:
        return None
    with reading_digests(data, size, workers, may_fail) as digest_at:
        if not (found := _first_difference(digest_at, range(0, len(data), size), world)):
            return None
        rank, start, digest = found
        if world.any([digest_at(start) != digest])[0]:
            return (
                "The dataset gives other items each time, from a source of randomness that cannot "
                "be seeded. Draw from the default generators, or from one that the dataset keeps."
            )
    items = some_of(list(map(str, data.sample_order.some_rows(len(data), start, size))))
    cause = f"Rank {rank} and rank 0 read different data, among the items {items}."
    if len({member.hardware for member in world.members}) > 1:
        return f"{cause} Their different hardware may be the cause."
    raise _refusal(cause)


@contextmanager
def reading_digests(
    data: Dataset, size: int, workers: int, may_fail: bool, masses: list[float | None] | None = None
) -> Iterator[Callable[[int], str]]:
    """Gives a function from a position in one fixed shuffle to the digest of the items there."""

    def digest_at(start: int) -> str:
        with suppress(*[Exception] * may_fail):
            rows = data.sample_order.some_rows(len(data), start, size)
            batch = reader.read(rows, np.random.default_rng(start))
            if masses is not None:
                masses.append(mass_of(batch))
            return digest_of_batch(batch)
        return "unreadable"

    with ExitStack() as stack:
        # As in training, a file that an item opens must not be open before the fork.
        reader: Any = data
        if data.uses_default_generators and data.workers_for(workers):
            stack.callback((reader := ReadingProcesses(data, 1)).close)
        yield digest_at


def require_same_order(order: SampleOrder, world: World) -> None:
    if order.digest and len(set(world.gather_objects(order.digest))) > 1:
        raise _refusal(
            "The DataLoader's sampler gives the ranks different samples.",
            "anyrank shares them out. Make it as for one process, with num_replicas=1 and rank=0.",
        )


def _first_difference(
    digest_at: Callable[[int], str], starts: range, world: World
) -> tuple[int, int, str] | None:
    """The rank, where it differs, and this rank's digest there."""
    began = time.monotonic()
    for turn in range(_MOST_ROUNDS):
        chosen = starts[2**turn - 1 : 2 ** (turn + 1) - 1]
        own = world.together(lambda chosen=chosen: list(map(digest_at, chosen)))  # type: ignore[misc]
        main = world.on_main(lambda own=own: own)  # type: ignore[misc]
        place = next((n for n, digest in enumerate(own) if digest != main[n]), None)
        differs, is_late = world.any([place is not None, time.monotonic() - began > _SECONDS])
        if differs:
            rank, n = next(
                (r, n) for r, n in enumerate(world.gather_objects(place)) if n is not None
            )
            return rank, chosen[n], own[n]
        if is_late or not chosen:
            break
    return None


def digest_of_batch(batch: Any) -> str:
    if isinstance(batch, torch.Tensor):
        return digest_of(batch) if batch.layout == torch.strided else ""
    if isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        return hashlib.sha256(batch.tobytes()).hexdigest()
    if isinstance(batch, Image.Image):
        return hashlib.sha256(batch.tobytes()).hexdigest()
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    if isinstance(batch, Mapping):
        batch = [batch[key] for key in sorted(batch, key=str)]
    if isinstance(batch, list | tuple):
        return hashlib.sha256(repr(list(map(digest_of_batch, batch))).encode()).hexdigest()
    # A file may rightly lie in another folder on each node.
    if isinstance(batch, str) and batch.startswith("/"):
        batch = batch.rpartition("/")[2]
    return repr(batch) if isinstance(batch, str | bytes | int | float | np.generic) else ""


def mass_of(batch: Any) -> float | None:
    """The sum of its tensors' magnitudes, which rounding hardly changes."""
    sums: list[float] = []

    def add(tensor: torch.Tensor) -> torch.Tensor:
        with suppress(RuntimeError):
            sums.append(float(tensor.detach().float().abs().nan_to_num(0, 0).sum()))
        return tensor

    map_tensors(add, batch)
    return sum(sums) if sums and math.isfinite(sum(sums)) else None


def _refusal(cause: str, remedy: str = _REMEDY) -> Refusal:
    refusal = Refusal(cause, remedy)
    refusal.known_to_all = True
    return refusal
