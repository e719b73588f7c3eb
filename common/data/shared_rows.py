"""An array that is made once, and that every node then maps from its cache."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from common.data import cache
from common.distributed.activity import watched_work
from common.distributed.world import World

Blocks = Callable[[], Iterable[np.ndarray]]

_ROWS, _DIGEST = "rows.npy", "sha256.txt"
_BLOCK_BYTES = 64 << 20


def shared_rows(world: World, folder: Path, produce: Blocks, jointly: bool = True) -> np.memmap:
    """`folder` is a cache entry. `produce` runs on all ranks if `jointly`, else on rank 0 alone."""
    with watched_work(f"caching {folder.parent.name}"):
        if not world.on_main(folder.exists):
            if jointly:
                _keep(produce(), folder, world.is_main, world)
            else:
                world.on_main(lambda: _keep(produce(), folder, True, World()))
        digest = world.on_main(lambda: _digest_in(folder))
        # A node's own entry of this name may have been rounded differently.
        own = folder if _has(folder, digest) else folder.with_name(f"{folder.name}-{digest[:16]}")
        lacking = not own.exists()
        if world.any([lacking])[0]:
            writes = lacking and world.placement.local_rank == 0
            _keep(_from_main(world, folder), own, writes, world)
        return world.together(lambda: _load(own))


def digest_of_rows(rows: np.memmap) -> str:
    """For the keys of what is derived from them."""
    return _digest_in(Path(str(rows.filename)).parent)


class _Writer(ExitStack):
    """Leaving it with an error discards what it has written."""

    def begin(self, folder: Path) -> None:
        with cache.explaining_a_full_disk():
            self._new = self.enter_context(cache.filling(folder))
            self._rows = self.enter_context(cache.RowWriter(self._new / _ROWS))
        self._digest = hashlib.sha256()

    def append(self, block: np.ndarray) -> None:
        with cache.explaining_a_full_disk():
            self._rows.append(block)
        self._digest.update(block.tobytes())

    def publish(self) -> None:
        with cache.explaining_a_full_disk():
            (self._new / _DIGEST).write_text(self._digest.hexdigest())
        self.close()


def _keep(blocks: Iterable[np.ndarray], folder: Path, writes: bool, world: World) -> None:
    """All ranks go through the blocks in step, so that a full disk stops them together."""

    def in_step(write: Callable[[], None]) -> None:
        world.together(write if writes else lambda: None)

    with _Writer() as writer:
        in_step(partial(writer.begin, folder))
        for block in blocks:
            in_step(partial(writer.append, block))
        in_step(writer.publish)


def _from_main(world: World, folder: Path) -> Iterator[np.ndarray]:
    def block_at(start: int) -> np.ndarray:
        rows = _load(folder)
        return cache.take_rows(rows, slice(start, start + _BLOCK_BYTES // rows[:1].nbytes + 1))

    start = 0
    while len(block := world.on_main(partial(block_at, start))):
        start += len(block)
        yield block


def _has(folder: Path, digest: str) -> bool:
    with suppress(OSError):
        return (folder / _DIGEST).read_text() == digest
    return False


def _digest_in(folder: Path) -> str:
    with cache.reading(folder):
        return (folder / _DIGEST).read_text()


def _load(folder: Path) -> np.memmap:
    with cache.reading(folder):
        return np.load(folder / _ROWS, mmap_mode="r")
