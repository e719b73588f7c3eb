"""The ranks that hold one copy of a sharded model, and those that hold the same slice of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from common.distributed.bootstrap import backend_for
from common.distributed.groups import COLLECTIVE_TIMEOUT, Subgroup, peers_of, warm_up
from common.distributed.world import World


def group_size_for(wanted: int, ranks: int) -> int:
    """Groups are equal. If they cannot be that small they are larger, which needs less memory."""
    return next((size for size in range(wanted or ranks, ranks) if ranks % size == 0), ranks)


def divide(world: World, group_size: int) -> dist.ProcessGroup:
    """Call this on every rank. Returns a further handle on its group, for torch's own use."""
    backend = backend_for(world.device.type, world.members[0].shares_gpu)

    def form(kind: str, backend: str) -> Any:
        everyones = {peers_of(r, world.size, group_size)[kind] for r in range(world.size)}
        lists = sorted(map(list, everyones))
        group = dist.new_subgroups_by_enumeration(lists, COLLECTIVE_TIMEOUT, backend)[0]
        if backend == "nccl":
            warm_up(group, world.device, exchanges=True)
        return group

    for kind, peers in peers_of(world.rank, world.size, group_size).items():
        if len(peers) > 1:
            host = form(kind, "gloo")
            world.subgroups[kind] = Subgroup(
                host, host if backend == "gloo" else form(kind, backend)
            )
    world.group_size, of_torch = group_size, form("within", backend)
    if backend == "gloo":
        world.subgroups["of torch"] = Subgroup(of_torch, of_torch)
    return of_torch


class Subworld(World):
    """`kind` is "within" a group or "across" the groups. It is of no use after a takeover."""

    def __init__(self, whole: World, kind: str) -> None:
        peers = peers_of(whole.rank, whole.size, whole.group_size)[kind]
        placement = replace(whole.placement, rank=peers.index(whole.rank), world_size=len(peers))
        super().__init__(placement, whole.device, [whole.members[rank] for rank in peers])
        self.whole, self.takeovers = whole, whole.takeovers
        self._subgroup = whole.subgroups.get(kind)

    def all_to_all(self, sent: Tensor, outgoing: Sequence[int], incoming: Sequence[int]) -> Tensor:
        """Each rank gets the next `outgoing` numbers. What arrives is concatenated by rank."""
        sendable = self._sendable(sent)
        received = sendable.new_empty(sum(incoming))
        with self._collective(sendable) as group:
            group.alltoall_base(received, sendable, list(incoming), list(outgoing)).wait()
        return received.to(sent.device)

    @property
    def is_severed(self) -> bool:
        return self.whole.is_severed

    def require_intact(self) -> None:
        self.whole.require_intact()

    def _group_for(self, tensor: Tensor) -> Any:
        assert self._subgroup
        return self._subgroup.host if tensor.device.type == "cpu" else self._subgroup.device
