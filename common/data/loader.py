"""Reads this rank's micro-batches ahead of training."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from common.data.agreement import digest_of_batch
from common.data.dataset import Dataset
from common.data.processes import ReadingProcesses
from common.data.streams.dataset import Stream
from common.distributed.activity import doing
from common.distributed.world import World
from common.errors import Failure
from common.settings.run import RunSettings, is_among
from common.state.progress import StreamPlace
from common.step.batches import map_tensors, to_device
from common.step.seeds import seed_for
from common.text import some_of

_SAMPLES, _MOST_NAMES = "anyrank_samples", 64
_STEPS_AHEAD = 2


class _MicroBatches:
    def __init__(self, data: Dataset) -> None:
        self.read = data.read_micro_batch


class Loader:
    """`position` counts the samples that the run has used, which is all that a resume needs.

    `step` counts its steps. One that the settings leave out gets no micro-batches.
    """

    def __init__(
        self,
        data: Dataset,
        world: World,
        settings: RunSettings,
        batches: int,
        position: int,
        workers: int | None = None,
        step: int = 0,
    ) -> None:
        self.data = data
        self.world = world
        self.device = world.device
        self.settings = settings
        self.batches = batches
        self.position = position
        self._per_step = batches * settings.batch
        self._current = position - self._per_step
        self._start = step, position
        self.share = world.micro_batches(settings.micro_batches)
        self.order = data.order_for(settings.micro_batches, len(self.share))
        self.stream_place: StreamPlace | None = None
        self.seconds_waited = 0.0
        self.workers = workers = settings.data.workers if workers is None else workers
        forks = data.uses_default_generators and self.share and workers
        self._processes = ReadingProcesses(_MicroBatches(data), workers) if forks else None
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
        self._current += self._per_step
        if isinstance(self.data, Stream):
            self.stream_place = self.data.enter_step(self._current)
        self.seconds_waited += time.perf_counter() - began
        return batches

    def reread(
        self, used: Mapping[int, Mapping[int, Any]], wanted: Sequence[int]
    ) -> list[dict[int, Any]]:
        """Batches of this step, for the ranks that there are now. Earlier phases got `used`."""
        for number, old in used.items():
            if digest_of_batch(old) != digest_of_batch(self.read_now(number, list(old))):
                raise Failure(
                    "A phase cannot be done again: one has changed its data in place.",
                    "Change a copy, so that later phases can read the data again.",
                )
        share = self.world.micro_batches(self.settings.micro_batches)
        return [self.read_now(number, share) for number in wanted]

    def read_now(self, batch: int, share: Sequence[int]) -> dict[int, Any]:
        """Any micro-batches of one of the current step's global batches."""
        reads = self._reads(self._current + batch * self.settings.batch, share)
        return {index: self._receive(read) for index, read in reads.items()}

    def names(self, batch: int, index: int) -> list[str]:
        """Those of a micro-batch's samples, in the current step."""
        start = self._current + batch * self.settings.batch
        (rows,) = self._rows(start, [index])
        return self.data.sample_names(
            rows, self._generator_at(start + index * self.settings.micro_batch)
        )

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._processes:
            self._processes.close()
        if isinstance(self.data, Stream):
            self.data.close()

    def _submit_batch(self) -> dict[int, Callable[[], Any]]:
        reads = self._reads(self.position, self.share)
        self.position += self.settings.batch
        return {index: self._submit(read) for index, read in reads.items()}

    def _reads(self, start: int, share: Sequence[int]) -> dict[int, Callable[[], Any]]:
        settings, (step, position) = self.settings, self._start
        step += 1 + (start - position) // self._per_step
        if not share or is_among(step, settings.skip_steps):
            return {}
        return {
            index: partial(self._read, rows, start + index * settings.micro_batch)
            for index, rows in zip(share, self._rows(start, share), strict=True)
        }

    def _rows(self, start: int, share: Sequence[int]) -> list[np.ndarray]:
        """Computed here in one go: many small NumPy calls in a thread would fight for the GIL."""
        size, first = self.settings.micro_batch, share[0]
        span = range(start + first * size, start + (share[-1] + 1) * size)
        indices = self.order.indices(self.settings.seed, len(self.data), span, size)
        return [indices[(index - first) * size :][:size] for index in share]

    def _generator_at(self, position: int) -> np.random.Generator:
        return np.random.default_rng(seed_for(self.settings.seed, "data", position))

    def _submit(self, read: Callable[[], Any]) -> Callable[[], Any]:
        return self._pool.submit(read).result if self.workers else read

    def _read(self, indices: np.ndarray, position: int) -> Any:
        rng = self._generator_at(position)
        try:
            if self._processes:
                batch = self._processes.read(self.data.for_worker(indices), rng)
            else:
                batch = self.data.read_micro_batch(indices, rng)
        except Exception as error:
            with suppress(Exception):
                vars(error)[_SAMPLES] = self.data.sample_names(
                    indices, self._generator_at(position)
                )
            raise
        if self.device.type != "cuda":
            return batch
        # A new thread starts on device 0, where pinning would create a context.
        with torch.cuda.device(self.device):
            return map_tensors(lambda t: t if t.is_cuda else t.pin_memory(), batch)

    def _receive(self, pending: Callable[[], Any]) -> Any:
        doing("waiting for data")
        try:
            return to_device(pending(), self.device)
        except Exception as error:
            if names := vars(error).get(_SAMPLES):
                doing(f"reading one of {some_of(names, _MOST_NAMES)}")
            raise
