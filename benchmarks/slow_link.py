"""Our step beside DistributedDataParallel's and Accelerate's, across a slow link. It needs root.

Two ranks are in network namespaces of their own. `tc` slows the cable between them until sending
the gradients takes as long as a backward pass.
"""

import copy
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

import torch
import typer
from torch.nn.parallel import DistributedDataParallel

from anyrank import Refusal, World, bootstrap
from benchmarks.hosts import ADDRESSES, can_make_hosts, two_hosts
from benchmarks.speed.live import live_run
from benchmarks.speed.stack import STACK, Stack, adam, plain_step
from benchmarks.speed.timing import Contestant, interleave, ratio, spread, timed
from launch.refusing import refusing

_ROWS = 512
_OURS = {
    "ours": (),
    "ours, deterministic": ("deterministic=true",),
    "ours, overlap=false": ("overlap=false",),
}
# A phase overlaps from its third run on.
_FIRST_STEPS = 2


def main(rounds: int = 20, micro_batches: int = 1, throttle: bool = True) -> None:
    """`--micro-batches` are those of each rank."""
    if "RANK" in os.environ:
        with bootstrap("cpu") as world:
            return _compare(world, rounds, micro_batches, throttle)
    if not can_make_hosts():
        raise Refusal("No network namespace can be made.", "Install iproute2, and run it as root.")
    env = os.environ | {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "cable"}
    env |= {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:]]
    with two_hosts() as hosts:
        ranks = [
            subprocess.Popen(["ip", "netns", "exec", host, *command], env=env | {"RANK": str(rank)})
            for rank, host in enumerate(hosts)
        ]
        raise typer.Exit(max([abs(rank.wait()) for rank in ranks]))


def _compare(world: World, rounds: int, micro_batches: int, throttle: bool) -> None:
    from accelerate import Accelerator

    def contestant(step: Callable[[], object]) -> Contestant:
        for _ in range(_FIRST_STEPS):
            step()
        return lambda: max(world.gather_objects(timed(step, world.device)))

    size = ["width=1024", "depth=32", f"micro_batch={_ROWS}", f"batch={2 * micro_batches * _ROWS}"]
    with ExitStack() as runs:
        lives = {
            name: runs.enter_context(live_run(STACK, None, [*size, *changes], world))
            for name, changes in _OURS.items()
        }
        steps: dict[str, Callable[[], object]] = {n: live.advance for n, live in lives.items()}
        model = cast(Stack, lives["ours"].trainer)
        share = list(model.data.rows.split(_ROWS)[:micro_batches])
        first, second, third = (copy.deepcopy(model.network) for _ in range(3))
        steps["DDP"] = plain_step(DistributedDataParallel(first), adam(first), lambda: share)
        accelerator = Accelerator(cpu=True)
        prepared, optimizer = accelerator.prepare(second, adam(second))
        if not isinstance(prepared, DistributedDataParallel):
            raise RuntimeError("Accelerate did not see the other rank, so would sum nothing")
        steps["Accelerate"] = plain_step(prepared, optimizer, lambda: share, accelerator.backward)
        contestants = {name: contestant(step) for name, step in steps.items()}
        backward = max(world.gather_objects(_seconds_of_backward(third, share[0])))
        numbers = torch.zeros(sum(parameter.numel() for parameter in third.parameters()))
        if throttle:
            _throttle(8 * numbers.nbytes / backward)
        bare_sum = contestant(lambda: world.sum_(numbers))()
        seconds = interleave(contestants, rounds)
    if world.is_main:
        print(f"A backward pass takes {backward:.2f} s, and the sum alone {bare_sum:.2f} s.")
        for name, turns in seconds.items():
            over_ddp = "{median:.3f} ({low:.2f} to {high:.2f})".format(
                **ratio(turns, seconds["DDP"])
            )
            print(f"{name:22}{spread(turns)['median']:6.2f} s   over DDP: {over_ddp}")


def _seconds_of_backward(network: torch.nn.Module, rows: torch.Tensor) -> float:
    turns = []
    for _ in range(5):
        loss, began = network(rows).square().mean(), time.perf_counter()
        loss.backward()
        turns.append(time.perf_counter() - began)
        network.zero_grad()
    return spread(turns)["median"]


def _throttle(bits_a_second: float) -> None:
    limits = ["rate", f"{bits_a_second:.0f}bit", "burst", "1mb", "latency", "100ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "cable", "root", "tbf", *limits], check=True)


if __name__ == "__main__":
    typer.run(refusing(main))
