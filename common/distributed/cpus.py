"""How many CPUs the ranks of a node may use, and sparing its memory."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
REMEDY = (
    "Ask for more, such as with --cpus-per-gpu=4. If the job has them, look for a binding that "
    "it inherited: srun --cpu-bind=none, mpirun --bind-to none."
)


class Cpus(BaseModel, frozen=True):
    """`granted` is for all ranks of the node together, and need not be enforced by a binding."""

    bound_to: tuple[int, ...] = ()
    granted: int | None = None

    @classmethod
    def of_this_process(cls) -> "Cpus":
        limits = []
        with suppress(KeyError, ValueError):
            limits.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
        with suppress(OSError, ValueError):
            quota, period = map(int, _QUOTA_FILE.read_text().split())
            limits.append(max(1, quota // period))
        return cls(bound_to=tuple(os.sched_getaffinity(0)), granted=min(limits, default=None))


def usable_by(ranks: Sequence[Cpus]) -> int:
    bound = {number for rank in ranks for number in rank.bound_to}
    return min([len(bound), *(rank.granted for rank in ranks if rank.granted)])


def return_freed_memory() -> None:
    """glibc seldom reuses freed blocks that are aligned, as tensors are, and so hoards them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def shortage(ranks: Sequence[tuple[str, Cpus]]) -> str | None:
    """From each rank's host and CPUs."""
    by_host: dict[str, list[Cpus]] = {}
    for host, cpus in ranks:
        by_host.setdefault(host, []).append(cpus)
    short = [(host, of) for host, of in by_host.items() if 0 < usable_by(of) < len(of)]
    if not short:
        return None
    (host, of), more = min(short), f" (and on {len(short) - 1} more)" * (len(short) > 1)
    return f"{len(of)} ranks and their loaders share {usable_by(of)} CPU(s) on {host}{more}."
