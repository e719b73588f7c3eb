"""Samples by their index, out of the few blocks that are held in memory."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from common.data.order import SampleOrder
from common.data.shards.index import ShardIndex
from common.data.shards.order import BlockOrder, blocks_to_mix, can_deal

_READS_AT_ONCE = 8


@dataclass
class _Held:
    samples: Future[list[dict[str, Any]]]
    used: set[int] = field(default_factory=set)


class ShardReader:
    """Safe to use from several threads."""

    def __init__(self, index: ShardIndex) -> None:
        self.index = index
        self.mixed = blocks_to_mix(index.block_bytes)
        self._most_held = 4
        self._keeps_all = False
        self._held: OrderedDict[int, _Held] = OrderedDict()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_READS_AT_ONCE, "shards")

    def order_for(self, lanes: int, own: int, sizes: np.ndarray | None = None) -> SampleOrder:
        """Also makes room for `own` lanes. `sizes` counts each block's samples that are in use."""
        sizes = self.index.sizes if sizes is None else sizes
        self._keeps_all = not can_deal(np.count_nonzero(sizes), lanes)
        self._most_held = len(sizes) if self._keeps_all else 2 * self.mixed * max(own, 1)
        return SampleOrder() if self._keeps_all else BlockOrder(sizes[sizes > 0], self.mixed, lanes)

    def describe(self, lanes: int) -> str:
        index, blocks = self.index, np.count_nonzero(self.index.sizes)
        how = (
            f"each micro-batch draws on up to {self.mixed}"
            if can_deal(blocks, lanes)
            else "too few to share out, so every rank reads and holds them all"
        )
        size = f"{index.block_bytes / 1e6:.2g} MB" if index.block_bytes < 1e7 else ""
        size = size or f"{index.block_bytes / 1e6:,.0f} MB"
        return f"{len(index.files.paths):,} file(s), {blocks:,} block(s) of {size}; {how}"

    def samples(self, indices: np.ndarray) -> list[dict[str, Any]]:
        """Not copies: change none of them."""
        blocks = self.index.ends.searchsorted(indices, "right")
        rows = indices - self.index.ends[blocks] + self.index.sizes[blocks]
        places = list(zip(blocks.tolist(), rows.tolist(), strict=True))
        with self._lock:
            held = {block: self._hold(block) for block in dict.fromkeys(blocks.tolist())}
            for block, row in places:
                self._count_use(block, row, held[block])
            while len(self._held) > self._most_held:
                self._held.popitem(last=False)
        return [held[block].samples.result()[row] for block, row in places]

    def name_of(self, index: int) -> str:
        block = int(self.index.ends.searchsorted(index, "right"))
        key = self.samples(np.array([index]))[0].get("__key__", f"sample {index}")
        return f"{PurePath(self.index.path_of(block)).name}: {key}"

    def _hold(self, block: int) -> _Held:
        if block not in self._held:
            self._held[block] = _Held(self._pool.submit(self.index.samples_of, block))
        self._held.move_to_end(block)
        return self._held[block]

    def _count_use(self, block: int, row: int, held: _Held) -> None:
        """An epoch needs a block no more once it has had each of its samples."""
        if row in held.used:
            held.used.clear()
        held.used.add(row)
        if len(held.used) == self.index.sizes[block] and not self._keeps_all:
            self._held.pop(block, None)
