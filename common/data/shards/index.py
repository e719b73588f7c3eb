"""Where the blocks of some shards lie, found once by all ranks and kept in the cache."""

import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np

from common.credentials import without_credentials
from common.data.cache import cache
from common.data.cache.rows import take_rows
from common.data.cache.shared_rows import rows_in_chunks
from common.data.shards import packed, parquet, tars
from common.data.shards.forms import Form
from common.data.shards.listing import list_shards
from common.distributed.world import World
from common.errors import Failure, Refusal, TransientFailure
from common.files import remove_atomically

# Part of the cache's key. Other blocks would give another order.
_LAYOUT = 2
_FOOTER_ROW, _NOTE_ROW = 256, 32


class ShardIndex:
    """Build it on every rank.

    `form` is that of the samples, if it `has_form`. With `each_picture`, pictures with numbers in
    their names are samples of their own, and failed downloads are none.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        world: World,
        *,
        has_form: bool = False,
        each_picture: bool = False,
        max_expansion: float = packed.MAX_EXPANSION,
    ) -> None:
        self._has_form, self._each_picture = has_form, each_picture
        self._max_expansion = max_expansion
        self.files = files = world.on_main(lambda: list_shards(path))
        stamp = [_LAYOUT, files.address, files.stamp, has_form, each_picture]
        own = os.fspath(path)
        # The same shards may lie elsewhere on this node.
        elsewhere = own != world.on_main(lambda: own)
        self.files = world.together(lambda: list_shards(path) if elsewhere else files)

        def rows(kind: str, label: str, work: Callable[[int], np.ndarray]) -> np.ndarray:
            entry, count = cache.entry(kind, stamp), len(files.paths)
            helps = self.files.are_visible and len(self.files.paths) == count
            return rows_in_chunks(world, entry, label, count, 1, lambda c: work(c.start), helps)

        table = take_rows(rows("shards", "indexing shards", self._blocks_of), slice(None))
        notes, table = table[table[:, 0] < 0], table[table[:, 0] >= 0]
        self.form, self._notes = Form(), []
        for part in np.split(notes[:, 1:], np.flatnonzero(np.diff(notes[:, 0])) + 1):
            self._notes.append(json.loads(zlib.decompress(part.tobytes().lstrip(b"\0"))))
            self.form.merge(self._notes[-1].pop("form"))
        left_out = sum(note.get("left_out", 0) for note in self._notes)
        self.notices = list(files.notices)
        if left_out:
            self.notices.append(f"Left out {left_out:,} failed download(s).")
        if dotted := sum(note.get("dotted", 0) for note in self._notes):
            self.notices.append(
                f"The names in {dotted:,} shard(s) hold dots, so a sample's name ends at its last."
            )
        self._shards, self._starts, self._stops, self.sizes, self._checksums = table.T
        self.ends = self.sizes.cumsum()
        if not self.sizes.sum():
            why = f": all {left_out:,} downloads have failed" if left_out else ""
            raise Refusal(f"{files.address} holds no samples{why}.", "Check how it was written.")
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
            with self._refusing(shard, ValueError):
                raw = self._read(shard, block)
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
                return tars.samples_of(raw, self._notes[shard]["dotted"])
            group = block - int(self._shards.searchsorted(shard))
            description = self.description(shard)
            return parquet.samples_of(raw, start, group, description, self._each_picture)

    def _read(self, shard: int, block: int, may_repeat: bool = True) -> bytes:
        start, stop = int(self._starts[block]), int(self._stops[block])
        if not self._notes[shard].get("packed"):
            return self.files.read(shard, start, stop)
        copy, raw = packed.unpacked(self.files, shard, self._max_expansion), b""
        with suppress(FileNotFoundError), copy.open("rb") as file:
            file.seek(start)
            raw = file.read(stop - start)
        if not may_repeat or zlib.crc32(raw) == self._checksums[block]:
            return raw
        # The fault may be the copy's, and not the shard's.
        with suppress(FileNotFoundError):
            remove_atomically(copy.parent)
        return self._read(shard, block, may_repeat=False)

    def _blocks_of(self, shard: int) -> np.ndarray:
        """They are followed by a note on the shard, in rows that begin below zero."""
        form = Form()
        choices = form if self._has_form else None, self._each_picture
        note: dict[str, Any] = {}
        with self._refusing(shard), self.files.open(shard) as file:
            if self.files.are_parquet:
                blocks, note["left_out"] = parquet.blocks_of(file, *choices)
            elif packed.opener_of(file):
                with packed.unpacked(self.files, shard, self._max_expansion).open("rb") as tar:
                    (blocks, note["dotted"]), note["packed"] = tars.blocks_of(tar, *choices), True
            else:
                blocks, note["dotted"] = tars.blocks_of(file, *choices)
        text = zlib.compress(json.dumps(note | {"form": asdict(form)}).encode())
        rows = np.array([(shard, *block) for block in blocks], np.int64).reshape(-1, 5)
        return np.concatenate([rows, _as_rows(text, _NOTE_ROW, -1 - shard)])

    def _footer_of(self, shard: int) -> np.ndarray:
        with self._refusing(shard), self.files.open(shard) as file:
            return _as_rows(parquet.footer_of(file), _FOOTER_ROW, shard)

    def _describe(self, shard: int) -> Any:
        own = slice(*self._footer_owners.searchsorted([shard, shard + 1]).tolist())
        return parquet.describe(take_rows(self._footers, own)[:, 1:].tobytes())

    @contextmanager
    def _refusing(self, shard: int, errors: Any = (OSError, ValueError)) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise Refusal(
                f"Cannot read {self.files.paths[shard]}: {error}.",
                "Repair it, or name the other shards by a pattern.",
            ) from None


def _as_rows(raw: bytes, width: int, owner: int) -> np.ndarray:
    """Padded in front, as rows that each begin with `owner`."""
    words = np.frombuffer(bytes(-len(raw) % width) + raw, "<i8")
    return np.insert(words.reshape(-1, width // 8), 0, owner, axis=1)
