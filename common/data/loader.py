"""Reads this rank's micro-batches ahead of training."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.data.dataset import Dataset
from common.data.order import sample_indices
from common.data.processes import ReadingProcesses
from common.distributed.activity import doing
from common.distributed.world import World
from common.settings.run import RunSettings
from common.training.seeds import seed_for

_STEPS_AHEAD = 2


class Loader:
    """`position` counts the samples that the run has used, which is all that a resume needs."""

    def __init__(
        self, data: Dataset, world: World, settings: RunSettings, batches: int, position: int
    ) -> None:
        self.data = data
        self.device = world.device
        self.settings = settings
        self.batches = batches
        self.position = position
        self.share = world.share(settings.micro_batches)
        self.seconds_waited = 0.0
        forks = data.uses_default_generators and self.share
        self._processes = ReadingProcesses(data, settings.data.workers) if forks else None
        self._pool = ThreadPoolExecutor(settings.data.workers, "loader")
        self._ahead: deque[list[dict[int, Future[Any]]]] = deque()

    def next_step(self) -> list[dict[int, Any]]:
        """For each global batch of the step, this rank's micro-batches by index, on its device."""
        began = time.perf_counter()
        while len(self._ahead) <= _STEPS_AHEAD:
            self._ahead.append([self._submit_batch() for _ in range(self.batches)])
        batches = [
            {index: self._receive(pending) for index, pending in batch.items()}
            for batch in self._ahead.popleft()
        ]
        self.seconds_waited += time.perf_counter() - began
        return batches

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._processes:
            self._processes.close()

    def _submit_batch(self) -> dict[int, Future[Any]]:
        start, size = self.position, self.settings.micro_batch
        self.position += self.settings.batch
        # Computed here in one go: many small NumPy calls in a thread would fight for the GIL.
        own = range(start + self.share.start * size, start + self.share.stop * size)
        indices = sample_indices(self.settings.seed, len(self.data), own).reshape(-1, size)
        return {
            index: self._pool.submit(self._read, rows, start + index * size)
            for index, rows in zip(self.share, indices, strict=True)
        }

    def _read(self, indices: np.ndarray, position: int) -> Any:
        rng = np.random.default_rng(seed_for(self.settings.seed, "data", position))
        batch = (self._processes or self.data).read(indices, rng)
        if self.device.type != "cuda":
            return batch
        # A new thread starts on device 0, where pinning would create a context.
        with torch.cuda.device(self.device):
            return tree_map_only(Tensor, Tensor.pin_memory, batch)

    def _receive(self, pending: Future[Any]) -> Any:
        doing("waiting for data")
        return tree_map_only(
            Tensor, lambda t: t.to(self.device, non_blocking=True), pending.result()
        )
