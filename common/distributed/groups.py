"""Breaking off a process group's waits, ending it, and forming a new group of the survivors."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# The watchdog decides what is a hang; a collective's own timeout cannot tell it from long work.
COLLECTIVE_TIMEOUT = timedelta(days=14)
_FORMING_SECONDS = 15.0
# gloo has a set of connections for each interface, and picks one by the tag.
_UNUSED_TAGS = range(1 << 20, (1 << 20) + 8)


class Subgroup(NamedTuple):
    """Of some of the ranks: over gloo, and for tensors on their devices."""

    host: Any
    device: Any


def peers_of(rank: int, size: int, group_size: int) -> dict[str, range]:
    """Under sharding: the ranks of its group, and those that have its place in the others."""
    first = rank - rank % group_size
    return {
        "within": range(first, first + group_size),
        "across": range(rank % group_size, size, group_size),
    }


def break_gloo(group: Any) -> None:
    """Its abort() wakes nobody. But a receive that times out fails all that is pending."""
    for tag in _UNUSED_TAGS:
        with suppress(RuntimeError):
            group.recv_anysource([torch.zeros(1)], tag).wait(timedelta(milliseconds=1))


def abort_nccl() -> None:
    """This frees a rank that waits for its GPU, whose pending collectives then give garbage."""
    abort = dist.distributed_c10d._abort_process_group
    threading.Thread(target=abort, name="aborting", daemon=True).start()


def destroy_default() -> None:
    """Whoever drops a gloo group last joins its threads, which may be waiting for the GIL.

    Python's handle releases the GIL for that and DistributedDataParallel does not, so a handle
    is kept until the exit.
    """
    handles = [dist.group.WORLD]
    atexit.register(handles.clear)
    dist.destroy_process_group()


def form_gloo(
    store: Callable[[], dist.Store], rank: int, size: int, is_given_up: Callable[[], bool]
) -> Any:
    """None if that fails. It needs no default group, so an attempt that hangs can be left."""
    formed: Future[Any] = Future()

    def form() -> None:
        try:
            formed.set_result(dist.ProcessGroupGloo(store(), rank, size, COLLECTIVE_TIMEOUT))
        except RuntimeError:
            formed.set_result(None)

    threading.Thread(target=form, name="regrouping", daemon=True).start()
    for _ in range(int(_FORMING_SECONDS / 0.02)):
        if wait([formed], 0.02).done or is_given_up():
            break
    return formed.result() if formed.done() else None
