"""An array that all ranks make together, once, and that every node then maps from its cache."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from common.data import cache
from common.distributed.activity import long_work
from common.distributed.world import World

_FILE = "rows.npy"
_BLOCK_BYTES = 64 << 20


def shared_rows(
    world: World, folder: Path, produce: Callable[[], Iterable[np.ndarray]]
) -> np.memmap:
    """`folder` is a cache entry. `produce` runs on all ranks; rank 0's blocks of rows are kept."""
    with long_work(f"caching {folder.parent.name}"):
        if not world.on_main(folder.exists):
            _keep(produce(), folder if world.is_main else None)
        world.barrier()
        lacking = not folder.exists()
        if world.any([lacking])[0]:
            writes = lacking and world.placement.local_rank == 0
            _keep(_from_main(world, folder), folder if writes else None)
            world.barrier()
        return world.together(lambda: _load(folder))


def _keep(blocks: Iterable[np.ndarray], folder: Path | None) -> None:
    if folder is None:
        for _ in blocks:
            pass
        return
    with cache.filling(folder) as new, cache.RowWriter(new / _FILE) as rows:
        for block in blocks:
            rows.append(block)


def _from_main(world: World, folder: Path) -> Iterator[np.ndarray]:
    def block_at(start: int) -> np.ndarray:
        rows = _load(folder)
        return cache.take_rows(rows, slice(start, start + _BLOCK_BYTES // rows[:1].nbytes + 1))

    start = 0
    while len(block := world.on_main(partial(block_at, start))):
        start += len(block)
        yield block


def _load(folder: Path) -> np.memmap:
    with cache.reading(folder):
        return np.load(folder / _FILE, mmap_mode="r")
