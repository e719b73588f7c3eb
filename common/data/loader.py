"""Reads this rank's micro-batches ahead of training."""

import copy
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from common.data.agreement import digest_of_batch
from common.data.dataset import Dataset
from common.data.processes import ReadingProcesses
from common.data.streams.dataset import Stream
from common.distributed.activity import doing
from common.distributed.world import World
from common.errors import Failure
from common.settings.run import RunSettings
from common.step.progress import StreamPlace
from common.step.seeds import seed_for

_STEPS_AHEAD = 2


class Loader:
    """`position` counts the samples that the run has used, which is all that a resume needs."""

    def __init__(
        self,
        data: Dataset,
        world: World,
        settings: RunSettings,
        batches: int,
        position: int,
        workers: int | None = None,
    ) -> None:
        self.data = data
        self.world = world
        self.device = world.device
        self.settings = settings
        self.batches = batches
        self.position = position
        self._current = position - batches * settings.batch
        self.share = world.share(settings.micro_batches)
        self.order = data.order_for(settings.micro_batches, len(self.share))
        self.stream_place: StreamPlace | None = None
        self.seconds_waited = 0.0
        self.workers = workers = settings.data.workers if workers is None else workers
        forks = data.uses_default_generators and self.share and workers
        self._processes = ReadingProcesses(data, workers) if forks else None
        self._pool = ThreadPoolExecutor(workers or 1, "loader")
        self._ahead: deque[list[dict[int, Callable[[], Any]]]] = deque()

    def next_step(self) -> list[dict[int, Any]]:
        """For each global batch of the step, this rank's micro-batches by index, on its device."""
        began = time.perf_counter()
        while len(self._ahead) <= _STEPS_AHEAD * bool(self.workers):
            self._ahead.append([self._submit_batch() for _ in range(self.batches)])
        batches = [
            {index: self._receive(pending) for index, pending in batch.items()}
            for batch in self._ahead.popleft()
        ]
        self._current += self.batches * self.settings.batch
        if isinstance(self.data, Stream):
            self.stream_place = self.data.enter_step(self._current)
        self.seconds_waited += time.perf_counter() - began
        return batches

    def reread(self, used: Mapping[int, Mapping[int, Any]]) -> list[dict[int, Any]]:
        """The current step, for the ranks that there are now. `used` is what earlier phases got."""
        for number, old in used.items():
            share = range(min(old, default=0), max(old, default=-1) + 1)
            if digest_of_batch(old) != digest_of_batch(self._read_now(number, share)):
                raise Failure(
                    "A phase cannot be done again: one has changed its data in place.",
                    "Change a copy, so that later phases can read the data again.",
                )
        share = self.world.share(self.settings.micro_batches)
        return [self._read_now(number, share) for number in range(self.batches)]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._processes:
            self._processes.close()
        if isinstance(self.data, Stream):
            self.data.close()

    def _read_now(self, number: int, share: range) -> dict[int, Any]:
        reads = self._reads(self._current + number * self.settings.batch, share)
        return {index: self._receive(read) for index, read in reads.items()}

    def _submit_batch(self) -> dict[int, Callable[[], Any]]:
        reads = self._reads(self.position, self.share)
        self.position += self.settings.batch
        return {index: self._submit(read) for index, read in reads.items()}

    def _reads(self, start: int, share: range) -> dict[int, Callable[[], Any]]:
        size = self.settings.micro_batch
        # Computed here in one go: many small NumPy calls in a thread would fight for the GIL.
        own = range(start + share.start * size, start + share.stop * size)
        indices = self.order.indices(self.settings.seed, len(self.data), own, size).reshape(
            -1, size
        )
        return {
            index: partial(self._read, rows, start + index * size)
            for index, rows in zip(share, indices, strict=True)
        }

    def _submit(self, read: Callable[[], Any]) -> Callable[[], Any]:
        return self._pool.submit(read).result if self.workers else read

    def _read(self, indices: np.ndarray, position: int) -> Any:
        rng = np.random.default_rng(seed_for(self.settings.seed, "data", position))
        if self._processes:
            batch = self._processes.read(self.data.for_worker(indices), rng)
        else:
            batch = self.data.read(indices, rng)
        if self.device.type != "cuda":
            return batch
        # A new thread starts on device 0, where pinning would create a context.
        with torch.cuda.device(self.device):
            return _map_tensors(lambda t: t if t.is_cuda else t.pin_memory(), batch)

    def _receive(self, pending: Callable[[], Any]) -> Any:
        doing("waiting for data")
        return to_device(pending(), self.device)


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return _map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def _map_tensors(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Also within the containers that torch's own walk takes for leaves."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if isinstance(leaf, MutableMapping):
            leaf = copy.copy(leaf)
            leaf.update(_map_tensors(change, dict(leaf)))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(
                    leaf, field.name, _map_tensors(change, getattr(leaf, field.name))
                )
        return leaf

    return tree_map(of_leaf, batch)
