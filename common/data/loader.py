"""Reads this rank's micro-batches ahead of training."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from common.data.agreement import digest_of_batch
from common.data.changes import Glance, Look
from common.data.dataset import Dataset
from common.data.order import AsBegun
from common.data.processes import ReadingProcesses
from common.data.reordering import Digests, Reordering
from common.distributed.activity import doing
from common.distributed.world import World
from common.errors import Failure
from common.settings.run import RunSettings, is_among
from common.state.progress import EarlierBatch, Progress, StreamPlace
from common.step.batches import Short, map_tensors, to_device
from common.step.schedule import Schedule
from common.step.seeds import seed_for
from common.text import some_of

_SAMPLES, _MOST_NAMES = "anyrank_samples", 64
_STEPS_AHEAD = 2


class _MicroBatches:
    def __init__(self, data: Dataset) -> None:
        self.read = data.read_micro_batch


# For data that draws nothing: making a generator takes longer than reading a few rows.
_UNUSED = np.random.default_rng(0)


def _pinned(tensor: Tensor) -> Tensor:
    if tensor.is_cuda:
        return tensor
    # Pinning keeps the strides, and cannot write to those that expand() makes.
    is_expanded = tensor.layout == torch.strided and 0 in tensor.stride()
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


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
        earlier: EarlierBatch | None = None,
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
        self.stream_place: StreamPlace | None = None
        self.seconds_waited = 0.0
        self.workers = data.workers_for(settings.data.workers if workers is None else workers)
        self._earlier = earlier
        self._sizes = len(data), data.sample_order.epoch_size(len(data))
        # The position of an epoch's first step, beyond which nothing is read until that begins.
        self._held_at: int | None = None
        self._is_renewed = True
        self._choose_order()
        self._start_readers()
        self._reordering, self._items_before = self._reordering_to_watch(), self._digests()
        if self._reordering and not self._processes:
            self._items_before = self._reordering.kept(self._items_before)

    def next_step(self) -> list[dict[int, Any]]:
        """For each global batch of the step, this rank's micro-batches by index, on its device.

        They hold unless `renewed` gives others.
        """
        self.renewed()
        self._current, self._is_renewed = self._current + self._per_step, False
        self.order.announce(self._current)
        batches = self._take_step()
        self.stream_place = self.data.enter_step(self._current)
        return batches

    def renewed(self) -> list[dict[int, Any]] | None:
        """The step's batches once more, if the script's code may have changed them since.

        All is looked at when an epoch begins, and else only the dataset's own attributes.
        """
        self.data.require_unchanged()
        if self._is_renewed or not self._glance:
            return None
        self._is_renewed, has_changed = True, self._glance.has_changed()
        if is_new_epoch := self._held_at == self._current:
            self._held_at, look = None, self._look
            has_changed |= not (look and look.is_whole and look.is_like(Look(self.data.changeable)))
        if not (has_changed or is_new_epoch or self.workers):
            return None
        # The script's modes must not reach its readers.
        with torch.autocast("cpu", enabled=False), torch.enable_grad():
            has_new_rows = is_new_epoch and self.order.enter(self._current)
            if has_changed:
                self._follow_changes(is_new_epoch)
            elif not has_new_rows:
                self._read_ahead()
                return None
            self._ahead.clear()
            self.position, self._held_at = self._current, None
            return self._take_step()

    def note_place(self, progress: Progress) -> None:
        """After a step."""
        self.renewed()
        progress.stream = self.stream_place
        progress.listed = self.order.place_at(progress.samples)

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
        self._readers.close()
        self.data.stop_reading()

    def _choose_order(self) -> None:
        data, earlier, own = self.data, self._earlier, len(self.share)
        begun = earlier and data.order_for(earlier.batch // earlier.micro_batch, own)
        self.order = data.order_for(self.settings.micro_batches, own)
        if earlier and begun:
            self.order = AsBegun(begun, earlier, self.order)

    def _start_readers(self) -> None:
        data = self.data
        forks = data.uses_default_generators and self.share and self.workers
        changeable = data.changeable
        self._glance = Glance(next(iter(changeable.values()))) if changeable else None
        self._look = Look(changeable) if changeable and forks else None
        self._processes = ReadingProcesses(_MicroBatches(data), self.workers) if forks else None
        self._pool = ThreadPoolExecutor(self.workers or 1, "loader")
        self._ahead: deque[list[dict[int, Callable[[], Any]]]] = deque()
        self._readers = ExitStack()
        if self._processes:
            self._readers.callback(self._processes.close)
        self._readers.callback(self._pool.shutdown, wait=False, cancel_futures=True)

    def _follow_changes(self, is_new_epoch: bool) -> None:
        data = self.data
        data.follow_changes()
        if (sizes := (len(data), data.sample_order.epoch_size(len(data)))) != self._sizes:
            old, new = next(
                pair for pair in zip(self._sizes, sizes, strict=True) if pair[0] != pair[1]
            )
            raise Failure(
                f"The data had {old:,} samples when the run began, and has {new:,} now.",
                "Keep its length, and let a sampler of your own choose among its items. "
                "Or begin a stage: another anyrank.Run that tracks the same objects.",
            )
        self._choose_order()
        with ExitStack() as stack:
            if self.workers:
                self._items_before = self._digests()
                stack.push(self._readers.pop_all())
                self._start_readers()
            if self._reordering and is_new_epoch:
                now = self._digests()
                self._items_before = self._reordering.require_none(self._items_before, now)

    def _reordering_to_watch(self) -> Reordering | None:
        """Only where two of the run's epochs share a step."""
        (count, size), (step, position), per_step = self._sizes, self._start, self._per_step
        may_share = size % per_step or position % per_step
        if not (self._glance and self.share and may_share and self.order.minds_reordering):
            return None
        schedule = Schedule(self.settings.steps, size, per_step)
        steps_left = schedule.total_steps(Progress(step=step, samples=position)) - step
        last = position + (steps_left - 1) * per_step
        return Reordering(count, size, per_step) if last >= size else None

    def _digests(self) -> Digests:
        """Of single items, all seeded alike. Forked readers give them as they were at the fork."""
        read = self._processes.read if self._processes else self.data.read_micro_batch
        each: Any = self._pool.map if self._processes else map

        def of_item(index: int) -> list[str]:
            with suppress(Exception):  # Training says so, if it needs that item.
                item = read(np.array([index]), self._generator_at(0))
                return list(map(digest_of_batch, [item, *tree_leaves(item)]))
            return []

        return partial(each, of_item)

    def _take_step(self) -> list[dict[int, Any]]:
        began = time.perf_counter()
        self._read_ahead(steps=1)
        batches = [
            {index: self._receive(pending) for index, pending in batch.items()}
            for batch in self._ahead.popleft()
        ]
        if self._glance and not self.workers:
            self._glance.has_changed()  # What reading has changed is not the script's doing.
        self.seconds_waited += time.perf_counter() - began
        return batches

    def _read_ahead(self, steps: int = 0) -> None:
        steps += _STEPS_AHEAD * bool(self.workers)
        while len(self._ahead) < steps and self._held_at is None:
            position = self.position
            is_first = position == self._start[1]
            begins = is_first or self.order.begins_epoch(position, self._per_step, self._sizes[0])
            if self._glance and begins and not (position == self._current and self._is_renewed):
                self._held_at = position
            self._ahead.append([self._submit_batch() for _ in range(self.batches)])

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
            index: partial(self._read, self._processes, rows, start + index * settings.micro_batch)
            for index, rows in zip(share, self._rows(start, share), strict=False)
        }

    def _rows(self, start: int, share: Sequence[int]) -> list[np.ndarray]:
        """Computed here: many small NumPy calls in a thread would fight for the GIL."""
        seed, size = self.settings.seed, self.settings.micro_batch
        return self.order.rows(seed, len(self.data), start, share, size)

    def _generator_at(self, position: int) -> np.random.Generator:
        return np.random.default_rng(seed_for(self.settings.seed, "data", position))

    def _submit(self, read: Callable[[], Any]) -> Callable[[], Any]:
        return self._pool.submit(read).result if self.workers else read

    def _read(self, processes: ReadingProcesses | None, indices: np.ndarray, position: int) -> Any:
        if not len(indices):
            return Short(None, 0)
        rng = self._generator_at(position) if self.data.draws else _UNUSED
        try:
            if processes:
                batch = processes.read(self.data.for_worker(indices), rng)
            else:
                batch = self.data.read_micro_batch(indices, rng)
        except Exception as error:
            with suppress(Exception):
                vars(error)[_SAMPLES] = self.data.sample_names(
                    indices, self._generator_at(position)
                )
            raise
        if len(indices) != self.settings.micro_batch and not isinstance(batch, Short):
            batch = Short(batch, len(indices))
        if self.device.type != "cuda":
            return batch
        # A new thread starts on device 0, where pinning would create a context.
        with torch.cuda.device(self.device):
            return map_tensors(_pinned, batch)

    def _receive(self, pending: Callable[[], Any]) -> Any:
        doing("waiting for data")
        try:
            return to_device(pending(), self.device)
        except Exception as error:
            if names := vars(error).get(_SAMPLES):
                doing(f"reading one of {some_of(names, _MOST_NAMES)}")
            raise
