"""Long work shared between ranks in fixed chunks, so that the result is the same for any number."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from common.distributed.activity import watched_work
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.errors import Interrupted
from common.pacing import Pace

T = TypeVar("T")

log = logging.getLogger("anyrank")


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
            parcels = world.retry_on_peer_loss(next_chunks)
        if reasons := [reason for _, reason in parcels if reason]:
            raise Interrupted(reasons[0])
        start += size * len(parcels)
        for results, _ in parcels:
            yield from results


def for_main(
    world: World,
    label: str,
    chunks: Sequence[range],
    work: Callable[[range], T],
    helps: bool = True,
) -> Iterator[list[T]]:
    """Like `in_chunks`, but only rank 0 gets the results: a list for each round.

    The chunks go to rank 0, and to those others that say that they can help.
    """

    def next_round() -> tuple[int, list[T]]:
        helpers = [rank for rank, can in enumerate(world.gather_objects(helps)) if can or not rank]
        own = dict(zip(helpers, chunks[done : done + len(helpers)], strict=False)).get(world.rank)
        parcels = world.collect(world.together(partial(_unless_empty, work, own or range(0))))
        return len(helpers), [result for results in parcels for result in results]

    pace, done = Pace(label.capitalize(), chunks[-1].stop if chunks else 0), 0
    if chunks and chunks[0].start:
        log.info(
            "%s: going on from %s of %s.", pace.label, f"{chunks[0].start:,}", f"{pace.total:,}"
        )
    while done < len(chunks):
        pace.reached(chunks[done].start)
        with watched_work(label):
            count, results = world.retry_on_peer_loss(next_round)
        done += count
        yield results
        if done < len(chunks):
            world.together(stop_request.raise_if_requested)


def _unless_empty(work: Callable[[range], T], indices: range) -> list[T]:
    return [work(indices)] if indices else []
