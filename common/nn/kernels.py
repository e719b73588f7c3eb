"""Thread counts and kernel choices, which must be equal on all ranks for their state to be."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from common.distributed.cpus import usable_by
from common.distributed.world import World
from common.settings.run import RunSettings


def configure_kernels(settings: RunSettings, world: World) -> None:
    threads = 1 if settings.deterministic else min(world.gather_objects(_fair_threads(world)))
    torch.set_num_threads(threads)
    if settings.deterministic:
        # cuBLAS reads this when it is first used.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if world.device.type == "cuda":
        if settings.deterministic and world.uses_nccl:
            # The fixed tree needs NCCL's buffers for every peer, while there is room for them.
            world.exchange(
                torch.zeros(world.size, 1, 1 << 14, device=world.device), [1] * world.size
            )
        cuda = settings.cuda
        torch.backends.cudnn.benchmark = cuda.autotune and not settings.deterministic
        # The default is torch's own, and leaves alone what a trainer has chosen for itself.
        if cuda.tf32 != "convolutions":
            allowed = cuda.tf32 == "all"
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
    if settings.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(settings.deterministic)
        # That mode would also fill every new tensor with NaN, at the cost of a pass over it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def without_tf32() -> Iterator[None]:
    """Through `fp32_precision`, since `allow_tf32` cannot be read once a user has set that."""
    backends: Any = torch.backends
    kinds = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    rounding = [kind for kind in kinds if kind.fp32_precision == "tf32"]
    for kind in rounding:
        kind.fp32_precision = "ieee"
    try:
        yield
    finally:
        for kind in rounding:
            kind.fp32_precision = "tf32"


def _fair_threads(world: World) -> int:
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    own = world.members[world.rank]
    neighbours = [m.cpus for m in world.members if m.process.machine == own.process.machine]
    limits = [torch.get_num_threads(), usable_by(neighbours) // len(neighbours)]
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdecimal():
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, min(limits))
