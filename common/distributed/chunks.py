"""Long work shared between ranks in fixed chunks, so that the result is the same for any number."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from common.distributed.activity import long_work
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
    pace = Pace(label.capitalize(), count)
    for start in range(0, count, size * world.size):
        pace.reached(start)
        first = start + size * world.rank
        own = range(first, min(first + size, count))
        with long_work(label):
            results = world.together(partial(_unless_empty, work, own))
            parcels = world.gather_objects((results, interruptible and stop_request.reason))
        if reasons := [reason for _, reason in parcels if reason]:
            raise Interrupted(reasons[0])
        for results, _ in parcels:
            yield from results


def _unless_empty(work: Callable[[range], T], indices: range) -> list[T]:
    return [work(indices)] if indices else []
