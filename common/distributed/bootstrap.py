"""From a launcher's variables to a working process group, in one call."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from common.distributed import cards, groups, network
from common.distributed.environment import (
    DeviceChoice,
    Placement,
    choose_device,
    describe_device,
    read_placement,
)
from common.distributed.rendezvous import Meeting, Rendezvous
from common.distributed.world import Member, World
from common.errors import Failure, Refusal

# A rank that is going to refuse does not wait long for the chance to tell the others.
_REFUSAL_TIMEOUT = 20.0


def bootstrap(
    device: DeviceChoice = "auto",
    *,
    rendezvous_timeout: float = 300,
    collective_timeout: float = 1800,
    refusal: Refusal | None = None,
    share_gpus: bool = False,
    peer_server: tuple[str, int] = ("", 0),
) -> World:
    """Join the other ranks under torchrun, srun or mpirun, or run alone.

    With several ranks this initialises torch.distributed's default group: NCCL on GPUs, else
    gloo. If any rank passes a `refusal`, or has no usable device, all of them raise it.
    With `share_gpus`, ranks may be on the same card, and so use gloo.
    """
    placement = read_placement(os.environ)
    name = "cpu"
    try:
        if not refusal and device != "cpu":
            cards.require_driver()
            chosen = choose_device(placement, device, torch.cuda.device_count(), share_gpus)
            if chosen != "cpu":
                cards.take(chosen)
            name = chosen
    except Refusal as error:
        refusal = error
    member = _member_on(name).model_copy(
        update={
            "refusal": refusal and refusal.args,
            "shares_gpu": share_gpus,
            "peer_server": peer_server,
        }
    )
    if placement.world_size == 1:
        refuse_together([member])
        return World(placement, torch.device(name), [member])

    timeout = min(rendezvous_timeout, _REFUSAL_TIMEOUT) if refusal else rendezvous_timeout
    rendezvous = Rendezvous(placement, timeout)
    try:
        meeting = rendezvous.meet(member)
    except Failure as failure:
        raise refusal or failure from None
    refuse_together(meeting.members)
    _choose_interface(meeting.members)
    backend, patience = backend_for(name, share_gpus), timedelta(seconds=collective_timeout)
    host_group = rendezvous.connect(
        lambda: _form_groups(placement, name, backend, meeting, patience)
    )
    return World(placement, torch.device(name), meeting.members, meeting.token, host_group)


def backend_for(device: str, share_gpus: bool = False) -> str:
    return "gloo" if device == "cpu" or share_gpus else "nccl"


def refuse_together(members: list[Member]) -> None:
    """Raise, identically on every rank, the first reason why these ranks cannot train together."""
    refusal = _first_objection(members)
    if refusal:
        refusal.known_to_all = True
        raise refusal


def _first_objection(members: list[Member]) -> Refusal | None:
    for rank, member in enumerate(members):
        if member.refusal:
            cause, remedy = member.refusal
            everywhere = all(other.refusal for other in members)
            where = "" if everywhere else f"On rank {rank} ({member.process.host}): "
            return Refusal(where + cause, remedy)
    users: dict[str, int] = {}
    for rank, member in enumerate(members):
        if (member.gpu_uuid is None) != (members[0].gpu_uuid is None):
            return Refusal(
                f"Rank 0 is on {members[0].device}, but rank {rank} is on {member.device}.",
                "Give every rank a GPU, or use --device cpu.",
            )
        if member.shares_gpu != members[0].shares_gpu:
            return Refusal(
                f"Rank {rank} and rank 0 were given different cuda.share.",
                "Start every node with the same command and the same files.",
            )
        exclusive = None if member.shares_gpu else member.gpu_uuid
        if exclusive and users.setdefault(exclusive, rank) != rank:
            return Refusal(
                f"Ranks {users[exclusive]} and {rank} would share {member.device} "
                f"on {member.process.host}.",
                "Start as many tasks on each node as it has GPUs (--gpus-per-node), or fewer.",
            )
    return None


def _member_on(device: str) -> Member:
    if device == "cpu":
        return Member(hardware=torch.backends.cpu.get_cpu_capability())
    card = torch.cuda.get_device_properties(device)
    return Member(
        device=describe_device(device, os.environ), gpu_uuid=str(card.uuid), hardware=card.name
    )


def _choose_interface(members: list[Member]) -> None:
    """gloo listens where the host's name points, and on loopback if it points nowhere."""
    interface = network.interface_towards(member.address for member in members)
    if interface and not network.is_own_outside_address(socket.gethostname()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _form_groups(
    placement: Placement, device: str, backend: str, meeting: Meeting, timeout: timedelta
) -> dist.ProcessGroup | None:
    if device != "cpu":
        torch.cuda.set_device(device)  # The current device is per thread.
    dist.init_process_group(
        backend,
        store=meeting.store,
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=timeout,
    )
    ones = torch.ones(1, device=device if backend == "nccl" else "cpu")
    dist.all_reduce(ones)
    if ones.item() != placement.world_size:
        raise RuntimeError(f"the first all-reduce gave {ones.item()}")
    if backend == "gloo":
        return None
    groups.warm_up(dist.group.WORLD, torch.device(device))
    return dist.new_group(backend="gloo", timeout=timeout)
