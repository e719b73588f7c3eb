"""What one rank does as the job grows to 256, each with one micro-batch of BigGAN's `smoke`.

The step is the real one, on torch's fake process group. The rendezvous is real, between threads.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from benchmarks.meter import Memory
from benchmarks.speed.live import live_run
from common.data import order
from common.distributed.environment import Placement
from common.distributed.rendezvous import Meeting, Rendezvous
from common.distributed.world import Member, World

SIZES = (2, 8, 32, 256)


class Meter(Memory):
    """Counts operations and messages."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if operation.namespace != "c10d":
            self.counts["operations"] += 1
        elif "send" in operation.__name__:
            self.counts["votes sent"] += 1
        elif "recv" not in operation.__name__:
            self.counts["collectives"] += 1
            self.counts["bytes received"] += sum(tensor.nbytes for tensor in tree_leaves(args[0]))
        return operation(*args, **kwargs)


class Echo(World):
    """Among ranks that all hold what this one does. The fake group leaves an exchange unwritten."""

    def exchange(self, outgoing: torch.Tensor, incoming_rows: Any) -> torch.Tensor:
        return super().exchange(outgoing, incoming_rows).zero_()


@contextmanager
def one_of(ranks: int, rank: int = 0) -> Iterator[World]:
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield Echo(Placement(rank=rank, world_size=ranks), members=[Member()] * ranks)
    finally:
        dist.destroy_process_group()


def one_step(ranks: int, deterministic: bool) -> Counter[str]:
    changes = [f"batch={2 * ranks}", "micro_batch=2", f"deterministic={deterministic}"]
    with one_of(ranks) as world, live_run("biggan", "smoke", changes, world) as live:
        live.advance()
        with Meter() as meter:
            live.advance()
        # The clock adds calls to some steps, for the status file or an interim save.
        calls = min(_calls_in(live.advance) for _ in range(4))
        if live.session.progress.skipped_updates:
            raise RuntimeError("An update was skipped, so these are not a whole step's counts")
    return meter.counts + Counter({"Python calls": calls, "peak bytes": meter.peak})


def _calls_in(step: Callable[[], object]) -> int:
    calls: Counter[str] = Counter()
    # The worst case, which a larger batch only meets more often.
    order._block_of.cache_clear()
    sys.setprofile(lambda frame, event, _: calls.update([event] * _is_real(frame)))
    step()
    sys.setprofile(None)
    return calls["call"]


def _is_real(frame: FrameType) -> bool:
    """Newer releases of torch have the fake group in Python."""
    return not frame.f_code.co_filename.endswith("/fake.py")


class CountingStore(dist.Store):
    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self.store, self.counts = store, Counter[str]()

    def set(self, key: str, value: Any) -> None:
        self.counts.update({"store requests": 1, "store bytes": len(value)})
        self.store.set(key, value)

    def get(self, key: str) -> bytes:
        value = self.store.get(key)
        self.counts.update({"store requests": 1, "store bytes": len(value)})
        return value


class _AtStore(Rendezvous):
    def at(self, store: dist.Store, member: Member) -> Meeting:
        return (self._introduce if self.placement.rank else self._welcome_all)(store, member)


def store_traffic(ranks: int) -> Counter[str]:
    """The most that any rank but 0 has."""
    member, shared = Member(), dist.HashStore()
    counted = [CountingStore(shared) for _ in range(ranks - 1)]

    def meet(rank: int, store: dist.Store) -> None:
        _AtStore(Placement(rank=rank, world_size=ranks), 60).at(store, member)

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(meet, range(ranks), [shared, *counted]))
    return max((store.counts for store in counted), key=Counter.total)


def main() -> None:
    torch.set_num_threads(1)
    tables = {
        "A step": [one_step(ranks, False) for ranks in SIZES],
        "With --deterministic": [one_step(ranks, True) for ranks in SIZES],
        "The rendezvous": [store_traffic(ranks) for ranks in SIZES],
    }
    for title, columns in tables.items():
        print(f"{title:22}", *(f"{ranks:>6} ranks" for ranks in SIZES))
        for name in sorted(columns[0]):
            print(f"  {name:20}", *(f"{column[name]:12,}" for column in columns))


if __name__ == "__main__":
    main()
