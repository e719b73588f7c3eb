"""Breaking off a process group's waits, ending it, and forming a new group of the survivors."""

import atexit
import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from common.threads import in_a_thread

# The watchdog decides what is a hang; a collective's own timeout cannot tell it from long work.
COLLECTIVE_TIMEOUT = timedelta(days=14)
_FORMING_SECONDS = 15.0
_LEAVING_SECONDS = 60.0
# NCCL picks its algorithm by the size of a sum.
_WARM_UP_SIZES = (1 << 14, 1 << 22)
_OF_TORCHS_WATCHDOG = (
    *("ASYNC_ERROR_HANDLING", "RETHROW_CUDA_ERRORS", "ENABLE_MONITORING"),
    *("DUMP_ON_TIMEOUT", "WAIT_TIMEOUT_DUMP_MILSEC"),
)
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
            group.recv_anysource([torch.zeros(1, device="cpu")], tag).wait(
                timedelta(milliseconds=1)
            )


def disarm_torchs_watchdog() -> None:
    """It would hold up or end a survivor, and its flag in torchrun's store ends later attempts."""
    os.environ.update({f"TORCH_NCCL_{name}": "0" for name in _OF_TORCHS_WATCHDOG})


def warm_up(group: Any, device: torch.device, exchanges: bool = False) -> None:
    """NCCL connects and takes memory at each algorithm's first use, when the card may be full."""
    for count in _WARM_UP_SIZES:
        dist.all_reduce(torch.zeros(count, device=device), group=group)
    whole = torch.zeros(group.size(), _WARM_UP_SIZES[0], device=device)
    all_gather(group, whole.view(-1), whole[0].clone())
    group.broadcast(whole, 0).wait()
    # This takes buffers for every peer, so only a group that will need them does it.
    if exchanges:
        group.alltoall_base(torch.empty_like(whole), whole, [], []).wait()
    torch.cuda.synchronize(device)


def all_gather(group: Any, whole: torch.Tensor, own: torch.Tensor) -> None:
    # Renamed in torch 2.13.
    (getattr(group, "all_gather_single", None) or group._allgather_base)(whole, own).wait()


def abort_nccl() -> None:
    """This frees a rank that waits for its GPU, whose pending collectives then give garbage.

    All at once, since freeing one waits for the kernels of the others. They stay registered,
    because sharded tensors ask for theirs.
    """
    for group, (backend, _) in list(dist.distributed_c10d._world.pg_map.items()):
        if "nccl" in backend:
            in_a_thread("aborting", group.abort)


def destroy_default(uses_nccl: bool) -> None:
    """Whoever drops a gloo group last joins its threads, which may be waiting for the GIL.

    Python's handle releases the GIL for that and DistributedDataParallel does not, so a handle
    is kept until the exit.
    """
    handles = [dist.group.WORLD]
    atexit.register(handles.clear)
    if not uses_nccl:
        dist.destroy_process_group()
    # NCCL waits for its peers here, which may be gone.
    elif not wait([in_a_thread("leaving", dist.destroy_process_group)], _LEAVING_SECONDS).done:
        abort_nccl()


def form_gloo(
    store: Callable[[], dist.Store], rank: int, size: int, is_given_up: Callable[[], bool]
) -> Any:
    """None if that fails. It needs no default group, so an attempt that hangs can be left."""
    formed = in_a_thread(
        "regrouping", lambda: dist.ProcessGroupGloo(store(), rank, size, COLLECTIVE_TIMEOUT)
    )
    for _ in range(int(_FORMING_SECONDS / 0.02)):
        if wait([formed], 0.02).done or is_given_up():
            break
    return formed.result() if formed.done() and not formed.exception() else None
