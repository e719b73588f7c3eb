"""Where the blocks of some shards lie, found once by all ranks and kept in the cache."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from common.credentials import without_credentials
from common.data.cache import cache
from common.data.cache.rows import take_rows
from common.data.cache.shared_rows import rows_in_chunks
from common.data.shards import parquet, tars
from common.data.shards.listing import list_shards
from common.distributed.world import World
from common.errors import Failure, Refusal, TransientFailure

# Part of the cache's key. Other blocks would give another order.
_LAYOUT = 1
_FOOTER_ROW = 256


class ShardIndex:
    """Build it on every rank."""

    def __init__(self, path: str | os.PathLike[str], world: World) -> None:
        self.files = files = world.on_main(lambda: list_shards(path))
        stamp, own = [_LAYOUT, files.address, files.stamp], os.fspath(path)
        # The same shards may lie elsewhere on this node.
        elsewhere = own != world.on_main(lambda: own)
        self.files = world.together(lambda: list_shards(path) if elsewhere else files)

        def rows(kind: str, label: str, work: Callable[[int], np.ndarray]) -> np.ndarray:
            entry, count = cache.entry(kind, stamp), len(files.paths)
            helps = self.files.are_visible and len(self.files.paths) == count
            return rows_in_chunks(world, entry, label, count, 1, lambda c: work(c.start), helps)

        table = take_rows(rows("shards", "indexing shards", self._blocks_of), slice(None))
        self._shards, self._starts, self._stops, self.sizes, self._checksums = table.T
        self.ends = self.sizes.cumsum()
        if not self.sizes.sum():
            raise Refusal(f"{files.address} holds no samples.", "Check how it was written.")
        self.fingerprint = cache.digest_of_array(table[:, 3:].astype("<i8"))
        self.block_bytes = float((self._stops - self._starts).mean())
        if files.are_parquet:
            # Kept too, or each rank would read the footer of every file.
            self._footers = rows("footers", "reading footers", self._footer_of)
            self._footer_owners = np.array(self._footers[:, 0])
            self.description = lru_cache(256)(self._describe)

    def __len__(self) -> int:
        return int(self.ends[-1])

    def path_of(self, block: int) -> str:
        return without_credentials(self.files.paths[self._shards[block]])

    def samples_of(self, block: int) -> list[dict[str, Any]]:
        shard, start = int(self._shards[block]), int(self._starts[block])
        path = self.files.paths[shard]
        try:
            raw = self.files.read(shard, start, int(self._stops[block]))
        except OSError as error:
            raise TransientFailure(
                f"Cannot read {path}: {error}.", "Restore it, then resume."
            ) from None
        if zlib.crc32(raw) != self._checksums[block]:
            raise Failure(
                f"{path} has changed since it was indexed, after byte {start:,}.",
                "Restore it on every node, then resume.",
            )
        with self._refusing(shard):
            if not self.files.are_parquet:
                return tars.samples_of(raw)
            group = block - int(self._shards.searchsorted(shard))
            return parquet.samples_of(raw, start, group, self.description(shard))

    def _blocks_of(self, shard: int) -> np.ndarray:
        kind = parquet if self.files.are_parquet else tars
        with self._refusing(shard), self.files.open(shard) as file:
            return np.array([(shard, *b) for b in kind.blocks_of(file)], np.int64).reshape(-1, 5)

    def _footer_of(self, shard: int) -> np.ndarray:
        """Padded in front, as rows that each begin with the shard's number."""
        with self._refusing(shard), self.files.open(shard) as file:
            footer = parquet.footer_of(file)
        words = np.frombuffer(bytes(-len(footer) % _FOOTER_ROW) + footer, "<i8")
        return np.insert(words.reshape(-1, _FOOTER_ROW // 8), 0, shard, axis=1)

    def _describe(self, shard: int) -> Any:
        own = slice(*self._footer_owners.searchsorted([shard, shard + 1]).tolist())
        return parquet.describe(take_rows(self._footers, own)[:, 1:].tobytes())

    @contextmanager
    def _refusing(self, shard: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise Refusal(
                f"Cannot read {self.files.paths[shard]}: {error}.",
                "Repair it, or name the other shards by a pattern.",
            ) from None
