"""Bringing what each rank's micro-batches reported to every rank, in index order."""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from common.distributed.world import World

_ALIGNMENT = 16
_MOST_CACHED_CONTENTS = 4096


class Entry(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Contents(NamedTuple):
    """What one rank has, without the numbers. It seldom changes from step to step."""

    entries: tuple[Entry, ...]
    derived: tuple[str, ...]
    touched: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


@dataclass
class Pooled:
    rows: dict[str, Tensor]
    derived: list[str]
    touched: list[str]


class Packing:
    """The contents of all ranks, in the form in which a phase needs them."""

    def __init__(self, contents: list[Contents], rank: int) -> None:
        distinct = set(contents)
        self.own = contents[rank]
        self.derived = sorted({name for of_rank in distinct for name in of_rank.derived})
        self.touched = sorted({name for of_rank in distinct for name in of_rank.touched})
        self.runs = _runs_of_equal_ranks(contents)
        longest = max(of_rank.size for of_rank in distinct)
        self.padding = longest + _ALIGNMENT - longest % _ALIGNMENT - self.own.size


class ReportPool:
    """Ranks may report different keys and row counts, or nothing at all when they are idle."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._known: dict[int, Contents] = {}
        self._last: dict[str, Packing] = {}
        self._takeovers = 0

    def pool(
        self, rows: dict[str, Tensor], derived: set[str], touched: set[str], phase: str = ""
    ) -> Pooled:
        """`derived` names the shared tensors that this rank used, `touched` its gradients."""
        # Widest type first, so that every entry is aligned once they are packed as bytes.
        rows = dict(sorted(rows.items(), key=lambda item: (-item[1].element_size(), item[0])))
        entries = tuple(Entry(key, part.dtype, tuple(part.shape)) for key, part in rows.items())
        own = Contents(entries, tuple(sorted(derived)), tuple(sorted(touched)))
        if self.world.size == 1:
            return Pooled(dict(sorted(rows.items())), list(own.derived), list(own.touched))
        if self._takeovers != self.world.takeovers:
            self._known, self._last, self._takeovers = {}, {}, self.world.takeovers
        # This vote is over gloo, and so keeps most deaths away from NCCL.
        if self.world.any([phase not in self._last or self._last[phase].own != own])[0]:
            self._last[phase] = Packing(self._gather_contents(own), self.world.rank)
        packing = self._last[phase]
        return Pooled(self._gather_rows(rows, packing), packing.derived, packing.touched)

    def _gather_contents(self, own: Contents) -> list[Contents]:
        digest = hashlib.blake2b(repr(own).encode(), digest_size=7).digest()
        digests = self.world.gather(torch.tensor([int.from_bytes(digest, "little")], device="cpu"))
        keys = digests.flatten().tolist()
        # Every rank has seen the same digests, so all of them take the same branch.
        if any(key not in self._known for key in keys):
            if len(self._known) > _MOST_CACHED_CONTENTS:
                self._known.clear()
            self._known.update(zip(keys, self.world.gather_objects(own), strict=True))
        return [self._known[key] for key in keys]

    def _gather_rows(self, rows: dict[str, Tensor], packing: Packing) -> dict[str, Tensor]:
        packed = [part.flatten().view(torch.uint8) for part in rows.values()]
        packed.append(torch.zeros(packing.padding, dtype=torch.uint8, device=self.world.device))
        gathered = self.world.gather(torch.cat(packed))
        parts: dict[str, list[Tensor]] = {}
        for ranks, entries in packing.runs:
            offset = 0
            for entry in entries:
                block = gathered[ranks.start : ranks.stop, offset : offset + entry.size]
                shape = (len(ranks) * entry.shape[0], *entry.shape[1:])
                parts.setdefault(entry.key, []).append(block.view(entry.dtype).reshape(shape))
                offset += entry.size
        return {key: torch.cat(parts[key]) for key in sorted(parts)}


def _runs_of_equal_ranks(contents: list[Contents]) -> list[tuple[range, tuple[Entry, ...]]]:
    """Neighbouring ranks with equal entries are unpacked at once, which keeps many ranks cheap."""
    runs: list[tuple[range, tuple[Entry, ...]]] = []
    for rank, of_rank in enumerate(contents):
        start = runs.pop()[0].start if runs and runs[-1][1] == of_rank.entries else rank
        runs.append((range(start, rank + 1), of_rank.entries))
    return runs
