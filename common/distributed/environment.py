"""Where this process stands among the others, as a pure function of its environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from common.distributed.hostlist import expand_counts, expand_hosts
from common.errors import Refusal

Environment = Mapping[str, str]
DeviceChoice = Literal["auto", "cpu", "cuda"]

# Below the ports that Linux hands to outgoing connections.
_SLURM_PORTS = range(20000, 32749)
# Slurm numbers its batch, extern and interactive steps from here. They are no parallel launch.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    launcher: Literal["torchrun", "srun", "none"] = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str | None = None
    master_port: int | None = None
    warning: str | None = None


def read_placement(env: Environment) -> Placement:
    """torchrun's variables win: under srun, Slurm's describe its agents and not its workers."""
    if "RANK" in env and "WORLD_SIZE" in env:
        placement = _under_torchrun(env)
    elif _is_srun_task(env):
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
    if placement.launcher == "srun" or share:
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


def _is_srun_task(env: Environment) -> bool:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, and `srun --pty` runs one shell.
    return (
        "SLURM_STEP_ID" in env
        and "SLURM_STEP_NUM_TASKS" in env
        and "SLURM_PTY_PORT" not in env
        and env["SLURM_STEP_ID"].isdecimal()
        and int(env["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP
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
        master_port=_port(env) if "MASTER_PORT" in env else _SLURM_PORTS[slot % len(_SLURM_PORTS)],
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


def _port(env: Environment) -> int:
    port = _number(env, "MASTER_PORT")
    if not 0 < port < 65536:
        raise Refusal(f"MASTER_PORT is {port}.", "Choose a port between 1024 and 65535.")
    return port
