"""What a custom sampler adds to a resume in the middle of the 11th epoch of 1,000,000 items."""

import random
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from common.data.data_loaders import training_data
from common.data.listed import Listed
from common.data.loader import Loader
from common.data.resuming import resume_order
from common.distributed.world import World
from common.settings.run import RunSettings
from common.state.progress import Progress

_COUNT, _SIZE, _EPOCH = 1_000_000, 16, 10
_SETTINGS = RunSettings(batch=4 * _SIZE, micro_batch=_SIZE)


class Buckets:
    """With `in_place`, each epoch's order follows from the last one's."""

    def __init__(self, in_place: bool) -> None:
        self.buckets = [[*range(first, _COUNT, 5)] for first in range(5)]
        self.in_place = in_place

    def __iter__(self) -> Iterator[list[int]]:
        batches = []
        for bucket in self.buckets if self.in_place else map(list, self.buckets):
            random.shuffle(bucket)
            batches += [bucket[start : start + _SIZE] for start in range(0, len(bucket), _SIZE)]
        random.shuffle(batches)
        return iter(batches)


def _loader(sampler: Buckets, progress: Progress) -> Loader:
    numbers: Any = range(_COUNT)
    data = training_data(DataLoader(numbers, batch_sampler=sampler), _SETTINGS)
    resume_order(data, progress, {}, _SETTINGS, _SETTINGS.batch)
    return Loader(data, World(), _SETTINGS, 1, progress.samples, workers=0)


def _take_step(loader: Loader, progress: Progress) -> None:
    loader.next_step()
    progress.samples += _SETTINGS.batch
    loader.note_place(progress)


def _progress_in_mid_epoch(in_place: bool) -> Progress:
    order, start = Listed(Buckets(in_place), _COUNT, _SETTINGS), 0
    order.resume(None, 0)
    for _ in range(_EPOCH + 1):
        order.enter(start := order.place.end)
    position = start + _COUNT // 2 // _SETTINGS.batch * _SETTINGS.batch
    return Progress(samples=position, listed=order.place_at(position))


def main() -> None:
    for in_place in (False, True):
        progress, began = _progress_in_mid_epoch(in_place), time.perf_counter()
        list(Buckets(in_place))
        own, sampler, began = time.perf_counter() - began, Buckets(in_place), time.perf_counter()
        _take_step(_loader(sampler, copy := progress.model_copy()), copy)
        seconds, sampler = time.perf_counter() - began, Buckets(in_place)
        tracemalloc.start()
        _take_step(loader := _loader(sampler, progress), progress)
        held, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        loader.close()
        print(
            f"{'In place' if in_place else 'A copy':9} {seconds:.1f} s, {seconds / own:.1f} times "
            f"the sampler's own pass; {held:.0f} MB held, {peak:.0f} MB at the peak"
        )


if __name__ == "__main__":
    main()
