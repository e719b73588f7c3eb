"""Long work shared between ranks in fixed chunks, so that the result is the same for any number."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from common.distributed.activity import watched_work
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.errors import Interrupted
from common.pacing import Pace

T = TypeVar("T")


def in_chunks(
    world: World,
    label: str,
    count: int,
    size: int,
    work: Callable[[range], T],
    interruptible: bool = True,
) -> Iterator[T]:
    """`work` on each `size` of `count` indices. Every rank gets every result, in order.

    A request to stop raises Interrupted on all ranks, if it is `interruptible`.
    """

    def next_chunks() -> list[tuple[list[T], str | None]]:
        first = start + size * world.rank
        own = range(first, min(first + size, count))
        results = world.together(partial(_unless_empty, work, own))
        return world.gather_objects((results, stop_request.reason if interruptible else None))

    pace, start = Pace(label.capitalize(), count), 0
    while start < count:
        pace.reached(start)
        with watched_work(label):
            parcels = world.repeating(next_chunks)
        if reasons := [reason for _, reason in parcels if reason]:
            raise Interrupted(reasons[0])
        start += size * len(parcels)
        for results, _ in parcels:
            yield from results


def _unless_empty(work: Callable[[range], T], indices: range) -> list[T]:
    return [work(indices)] if indices else []
