"""One rank of `anyrank doctor --ranks`: `-m ...measuring --run-dir DIR DEVICE TIMEOUT`.

Each stage ends in a record, sent before the next collective. So the doctor can tell which rank
is stuck from which only wait for it.
"""

import hashlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from common.distributed.bootstrap import bootstrap
from common.distributed.environment import DeviceChoice, read_placement
from common.distributed.world import World
from common.errors import ExitStatus, ExplainedError
from common.training.command import exit_at_once
from launch.commands.doctor import checks
from launch.commands.doctor.findings import Finding
from launch.commands.doctor.records import Record

# Sizes grow until the work takes this long, so that it hides the cost of starting it.
_ENOUGH_SECONDS = 0.004
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
_MESSAGE_BYTES = (4 << 20, 16 << 20, 64 << 20, 256 << 20)
_TRIES = 10


def main(run_dir: Path, device: DeviceChoice, timeout: float) -> None:
    placement = read_placement(os.environ)

    def send(kind: str, **facts: Any) -> None:
        Record(kind, placement.rank, facts).send()

    def tell(findings: Iterable[Finding]) -> None:
        for finding in findings:
            send("finding", **asdict(finding))

    # First, so that a report has the versions even if the ranks never meet.
    tell(checks.of_this_node() if placement.local_rank == 0 else ())
    send("started", size=placement.world_size)
    torch.set_num_threads(1)
    try:
        world = bootstrap(device, rendezvous_timeout=timeout, collective_timeout=10 * timeout)
    except ExplainedError as error:
        tell([Finding("launch", error.cause, error.remedy)])
        exit_at_once(ExitStatus.FAILED)
    with world:
        own = world.members[world.rank]
        send(
            "met",
            host=own.process.host,
            device=own.device,
            uuid=own.gpu_uuid,
            hardware=own.hardware,
        )
        findings = checks.of_all_ranks(world, run_dir, timeout)
        tell(findings if world.is_main else ())
        send("looked")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        side = _first_long_enough(_SIDES, lambda side: _product_seconds(side, world.device))
        send("warmed")
        side = max(world.gather_objects(side))
        send("timed", side=side, seconds=_product_seconds(side, world.device))
        # Large enough to keep every part of a card busy.
        digests = [_digests(min(side, 4096) // 2, world.device) for _ in range(3)]
        send("computed", digests=digests[0], is_steady=digests[1:] == digests[:-1])
        for ranks, facts in _sums(world):
            if world.rank == ranks[0] or not facts["is_right"]:
                send("sum", **facts)
        send("summed")


def _first_long_enough(sizes: Iterable[int], seconds_for: Callable[[int], float]) -> int:
    for size in sizes:
        if seconds_for(size) > _ENOUGH_SECONDS:
            break
    return size


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best try, since whatever else the node does can only add to it."""
    least = math.inf
    for _ in range(_TRIES):
        _wait_for(device)
        began = time.perf_counter()
        work()
        _wait_for(device)
        least = min(least, time.perf_counter() - began)
    return least


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _numbers(device: torch.device, *shape: int) -> Tensor:
    """From integers, which are the same on every kind of CPU."""
    drawn = torch.randint(-(1 << 20), 1 << 20, shape, generator=torch.Generator().manual_seed(0))
    return (drawn.float() / (1 << 20)).to(device)


def _product_seconds(side: int, device: torch.device) -> float:
    square = _numbers(device, side, side)
    return _least_seconds(lambda: torch.matmul(square, square), device)


def _digests(side: int, device: torch.device) -> dict[str, str]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    square = _numbers(device, side, side)
    pictures, filters = square.view(1, 16, -1, side // 4), _numbers(device, 16, 16, 3, 3)
    results = {
        "fp32 products": torch.matmul(square, square),
        "fp16 products": torch.matmul(square.half(), square.half()),
        "convolutions": F.conv2d(pictures, filters),
        "softmax": square.softmax(1),
        "sums": square.sum(0),
    }
    return {
        name: hashlib.sha256(result.cpu().contiguous().numpy().tobytes()).hexdigest()[:16]
        for name, result in results.items()
    }


def _sums(world: World) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Over all ranks, within each node, and over each node with the next."""
    if world.size == 1:
        return
    nodes: dict[str, list[int]] = {}
    for rank, member in enumerate(world.members):
        nodes.setdefault(member.process.host, []).append(rank)
    size = _first_long_enough(
        _MESSAGE_BYTES, lambda size: min(world.gather_objects(_sum(world, None, size)["seconds"]))
    )
    yield [0], _sum(world, None, size) | {"hosts": []}
    for at_once in rounds_for(list(nodes)):
        parties = [sorted(rank for host in hosts for rank in nodes[host]) for hosts in at_once]
        # Every rank must take part in making every group.
        groups = [dist.new_group(ranks) if len(ranks) > 1 else None for ranks in parties]
        for hosts, ranks, group in zip(at_once, parties, groups, strict=True):
            if group is not None and world.rank in ranks:
                yield ranks, _sum(world, group, size) | {"hosts": hosts}
        world.barrier()


def rounds_for(hosts: list[str]) -> list[list[list[str]]]:
    """In each round, no node is in two sums. The sum over all covers one node, or two."""
    ring = [[host, hosts[(number + 1) % len(hosts)]] for number, host in enumerate(hosts)]
    even = len(hosts) // 2 * 2
    pairs = [ring[:even:2], ring[1:even:2], ring[even:]] if len(hosts) > 2 else []
    return [[[host] for host in hosts], *filter(None, pairs)] if len(hosts) > 1 else []


def _sum(world: World, group: dist.ProcessGroup | None, size: int) -> dict[str, Any]:
    count = dist.get_world_size(group)
    values = torch.full((size // 4,), dist.get_rank(group) + 1.0, device=world.device)
    dist.all_reduce(values, group=group)
    is_right = bool((values == count * (count + 1) // 2).all())
    values.zero_()
    seconds = _least_seconds(lambda: dist.all_reduce(values, group=group), world.device)
    return {"ranks": count, "bytes": size, "seconds": seconds, "is_right": is_right}


if __name__ == "__main__":
    main(Path(sys.argv[2]), cast(DeviceChoice, sys.argv[3]), float(sys.argv[4]))
