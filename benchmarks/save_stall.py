"""How long the loop stands still for a 1 GB checkpoint, against writing the same files blocking.

Run it alone, or under torchrun to include the comparison of the ranks' state.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from common.distributed.bootstrap import bootstrap
from common.runs.checkpoint_writer import CheckpointWriter
from common.runs.checkpoints import Checkpoints
from common.runs.manifest import Manifest
from common.runs.tensor_files import write_checkpoint
from common.state.progress import Progress
from common.state.replicas import require_equal_replicas, require_finite
from common.state.state import State

ROUNDS = 6


def gigabyte_of_state(device: torch.device) -> State:
    """A third is weights and the rest Adam's moments, as in a real run."""
    torch.manual_seed(0)
    network = torch.nn.ParameterList(torch.randn(833_334) for _ in range(100)).to(device)
    optimizer = torch.optim.Adam(network.parameters())
    for parameter in network.parameters():
        parameter.grad = parameter.detach()
    optimizer.step()
    return State(None, {"network": network, "optimizer": optimizer})


def longest_pause_while_saving(saver: CheckpointWriter, step: int) -> float:
    """Whether the writing thread holds Python's lock, which would stall training all the same."""
    longest, last = 0.0, time.perf_counter()
    while saver.saved_step != step:
        time.sleep(0.001)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    return longest


def main() -> None:
    stalls, pauses, blocking = [], [], []
    with bootstrap() as world, tempfile.TemporaryDirectory(dir=".") as scratch:
        torch.set_num_threads(1)
        state = gigabyte_of_state(world.device)
        checkpoints = Checkpoints(Path(scratch))
        saver = CheckpointWriter(checkpoints, keep=1, may_publish=lambda: None)
        if world.is_main:
            saver.reserve(state.tensors())
            saver.wait()
        for step in range(1, 2 * ROUNDS, 2):
            manifest = Manifest(
                trainer="", preset=None, step=step, progress=Progress(), config={}, data={}
            )
            world.barrier()
            began = time.perf_counter()
            require_equal_replicas(state, world)
            checked = time.perf_counter() - began
            if world.is_main:
                require_finite(state.capture(), set())
                saver.start(state.tensors(), manifest)
                stalls.append(time.perf_counter() - began)
                pauses.append(longest_pause_while_saving(saver, step))
                saver.wait()
                began = time.perf_counter()
                write_checkpoint(
                    checkpoints.path(step + 1), state.tensors(), manifest, lambda: None
                )
                blocking.append(checked + time.perf_counter() - began)
        world.barrier()
    if stalls:
        usual, whole = statistics.median(stalls[1:]), statistics.median(blocking)
        spread = f"{min(blocking):.2f} to {max(blocking):.2f}"
        print(f"{world.size} rank(s), blocking save: {whole:.2f} s ({spread})")
        print(f"stall of the first save: {stalls[0]:.2f} s; ratio {stalls[0] / whole:.2f}")
        print(f"stall of later saves: {usual:.2f} s; ratio {usual / whole:.2f}")
        print(f"longest pause while the background thread writes: {max(pauses):.3f} s")


if __name__ == "__main__":
    main()
