"""Where this process stands among the others, read from its environment."""

import os
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import psutil

from common.distributed.hostlist import expand_counts, expand_hosts
from common.errors import Refusal

Environment = Mapping[str, str]
DeviceChoice = Literal["auto", "cpu", "cuda"]

# Below the ports that Linux hands to outgoing connections.
_PORTS = range(20000, 32749)
# Open MPI, MPICH with Intel MPI, and MVAPICH: rank, size, local rank and local size.
_MPI_PARTS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{part}" for part in _MPI_PARTS),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    tuple(f"MV2_COMM_WORLD_{part}" for part in _MPI_PARTS),
)
# Signs of a launch that cannot be joined, each with the value that a lone process would have.
_OTHER_LAUNCHES = {
    **dict.fromkeys(("WORLD_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE", "PALS_LOCAL_SIZE"), "1"),
    **dict.fromkeys(("RANK", "LOCAL_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"), "0"),
}
# Slurm numbers its batch, extern and interactive steps from here. They are no parallel launch.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    launcher: Literal["torchrun", "srun", "mpirun", "none"] = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str | None = None
    master_port: int | None = None
    warning: str | None = None


def read_placement(env: Environment) -> Placement:
    """The innermost launcher wins: srun may start mpirun's daemons, and both torchrun's agents."""
    in_step = is_srun_task(env)
    # srun sets PMI's rank and size too, but not the rest.
    mpi = next((v for v in _MPI_VARIABLES if {*v[: 3 if in_step else 2]} <= env.keys()), None)
    if "RANK" in env and "WORLD_SIZE" in env:
        outer = mpi[:2] if mpi else ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if in_step else None
        placement = _under_torchrun(env)
        placement = _checked_against(placement, env, *outer) if outer else placement
    elif mpi:
        placement = _under_mpirun(env, *mpi)
    elif in_step:
        placement = _under_srun(env)
    else:
        return _alone(env)
    if placement.rank >= placement.world_size:
        raise Refusal(
            f"This process is rank {placement.rank} of only {placement.world_size}.",
            "Ranks count from 0. Unset RANK and WORLD_SIZE, and let torchrun or srun set them.",
        )
    return placement


def choose_device(
    placement: Placement, wanted: DeviceChoice, visible_gpus: int, share: bool = False
) -> str:
    """The logical device of this rank, counted within CUDA_VISIBLE_DEVICES."""
    if wanted == "cpu" or (wanted == "auto" and visible_gpus == 0):
        return "cpu"
    if visible_gpus == 0:
        raise Refusal(
            "--device cuda was asked for, but PyTorch sees no GPU.",
            "Check the driver, the PyTorch build and the job's GPU request, or use --device cpu.",
        )
    # srun may give each task GPUs of its own. Real sharing is found once the ranks have met.
    if placement.launcher in ("srun", "mpirun") or share:
        return f"cuda:{placement.local_rank % visible_gpus}"
    if placement.local_world_size > visible_gpus:
        raise Refusal(
            f"{placement.local_world_size} ranks on this node would share {visible_gpus} GPU(s).",
            f"Use --nproc_per_node={visible_gpus}, or --device cpu.",
        )
    return f"cuda:{placement.local_rank}"


def describe_device(device: str, env: Environment) -> str:
    """`cuda:1 (card 7)` where CUDA_VISIBLE_DEVICES renumbers the cards."""
    cards = env.get("CUDA_VISIBLE_DEVICES")
    if device == "cpu" or not cards:
        return device
    return f"{device} (card {cards.split(',')[int(device.partition(':')[2])].strip()})"


def _under_torchrun(env: Environment) -> Placement:
    world_size = _number(env, "WORLD_SIZE")
    local_rank = _number(env, "LOCAL_RANK", default=0)
    has_master = world_size > 1 or "MASTER_PORT" in env
    return Placement(
        launcher="torchrun",
        rank=_number(env, "RANK"),
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=_number(env, "LOCAL_WORLD_SIZE", default=local_rank + 1),
        master_addr=_text(env, "MASTER_ADDR") if world_size > 1 else env.get("MASTER_ADDR"),
        master_port=_port(env) if has_master else None,
    )


def _checked_against(placement: Placement, env: Environment, rank: str, size: str) -> Placement:
    """`rank` and `size` are the variables of the launcher around torchrun."""
    tasks, by_hand = _number(env, size), "TORCHELASTIC_RUN_ID" not in env
    if by_hand and tasks == placement.world_size and placement.rank == 0 < _number(env, rank):
        raise Refusal(
            f"RANK is 0, though {rank} is {env[rank]}: it was set once for all tasks.",
            "Do not export RANK and WORLD_SIZE. They are not needed.",
        )
    is_apart = not by_hand and _number(env, "GROUP_WORLD_SIZE", default=tasks) < tasks
    if not (is_apart or placement.world_size < tasks):
        return placement
    remedy = "Unset RANK and WORLD_SIZE" if by_hand else "Give torchrun --nnodes and an endpoint"
    warning = (
        f"{size} is {tasks}, but those tasks do not all train together. {remedy} to join them."
    )
    return replace(placement, warning=warning)


def _under_mpirun(env: Environment, rank: str, size: str, local: str, local_size: str) -> Placement:
    world_size, local_rank = _number(env, size), _number(env, local, default=0)
    here = _number(env, local_size, default=local_rank + 1)
    master = env.get("MASTER_ADDR") or ("127.0.0.1" if here == world_size else None)
    if not master:
        raise Refusal(
            "mpirun does not tell ranks on several nodes where rank 0 is.",
            "Pass its host: -x MASTER_ADDR=HOST for Open MPI, -genv MASTER_ADDR HOST for MPICH.",
        )
    job = [env.get("PMIX_NAMESPACE"), env.get("SLURM_JOB_ID"), sys.argv[1:]]
    slot = zlib.crc32(ascii(job).encode())
    return Placement(
        launcher="mpirun",
        rank=_number(env, rank),
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=here,
        master_addr=master,
        master_port=_port(env, slot),
    )


def _under_srun(env: Environment) -> Placement:
    local_rank = _number(env, "SLURM_LOCALID")
    layout = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE")
    node = _number(env, "SLURM_NODEID", default=0)
    try:
        counts = expand_counts(layout) if layout else []
        master = env.get("MASTER_ADDR") or expand_hosts(_node_list(env))[0]
    except ValueError as error:
        raise Refusal(f"{error}.", "Let srun set the SLURM_ variables.") from None
    # The factor keeps the steps of neighbouring jobs apart.
    slot = _number(env, "SLURM_JOB_ID", default=0) * 61 + _number(env, "SLURM_STEP_ID")
    return Placement(
        launcher="srun",
        rank=_number(env, "SLURM_PROCID"),
        world_size=_number(env, "SLURM_STEP_NUM_TASKS"),
        local_rank=local_rank,
        local_world_size=max(local_rank + 1, counts[node] if node < len(counts) else 0),
        master_addr=master,
        master_port=_port(env, slot),
    )


def _node_list(env: Environment) -> str:
    return env.get("SLURM_STEP_NODELIST") or _text(env, "SLURM_JOB_NODELIST")


def _alone(env: Environment) -> Placement:
    for name, unit in (("SLURM_NTASKS", "tasks"), ("SLURM_JOB_NUM_NODES", "nodes")):
        if env.get(name, "").isdecimal() and int(env[name]) > 1:
            return Placement(
                warning=f"This Slurm job has {env[name]} {unit}, but this process was started "
                "without srun and trains alone. Put srun in front of the command to use them."
            )
    for name, usual in _OTHER_LAUNCHES.items():
        if env.get(name, usual) != usual:
            return Placement(
                warning=f"{name} is {env[name]}, but this process trains alone. To join others it "
                "needs RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT."
            )
    return Placement()


def _text(env: Environment, name: str) -> str:
    if not env.get(name):
        raise Refusal(
            f"The environment describes a parallel launch, but {name} is not set.",
            f"Start the command with torchrun or srun, or set {name}.",
        )
    return env[name]


def _number(env: Environment, name: str, default: int | None = None) -> int:
    if default is not None and name not in env:
        return default
    text = _text(env, name).strip()
    if not text.isdecimal():
        raise Refusal(f"{name} is {text!r}, which is not a whole number.", f"Correct {name}.")
    return int(text)


def _port(env: Environment, slot: int | None = None) -> int:
    if slot is not None and "MASTER_PORT" not in env:
        return _PORTS[slot % len(_PORTS)]
    port = _number(env, "MASTER_PORT")
    if not 0 < port < 65536:
        raise Refusal(f"MASTER_PORT is {port}.", "Choose a port between 1024 and 65535.")
    return port


def is_srun_task(env: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID too, and all the rest if it was submitted from a step."""
    step = env.get("SLURM_STEP_ID", "")
    if not ("SLURM_STEP_NUM_TASKS" in env and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP):
        return False
    if env.get("SLURM_PROCID", "0") != "0":
        return True
    # `srun --pty` runs one shell, whose own sruns inherit this but have no terminal.
    is_shell = "SLURM_PTY_PORT" in env
    with suppress(KeyError, ValueError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        is_shell = is_shell and task.pid != os.getpid() and task.terminal() is not None
        # Its parent's title is "slurmstepd: [JOB.STEP]".
        is_shell |= ".batch" in " ".join(psutil.Process(task.ppid()).cmdline())
    return not is_shell
