"""The srun command that starts a job's ranks, perhaps in containers."""

import re
import shlex
import sys
from collections.abc import Mapping

from common.errors import Refusal
from common.identity import RELAUNCH_VARIABLE
from launch.slurm.containers import with_lasting_folders

SRUN_OPTIONS_VARIABLE = "ANYRANK_SRUN_OPTIONS"
PREFIX_VARIABLE = "ANYRANK_PREFIX"
RANK_PYTHON_VARIABLE = "ANYRANK_RANK_PYTHON"


def srun_command(module: str, flags: list[str], env: Mapping[str, str]) -> list[str]:
    """One rank per task; but a node's only task runs torchrun if it has several GPUs."""
    # The survivors of a rank or a node must be left to finish the step.
    srun = ["srun", "--kill-on-bad-exit=0", "--no-kill", "--wait=0"]
    if RELAUNCH_VARIABLE in env:
        # What is left of the last step may still count as using these nodes.
        srun += ["--overlap", f"--nodelist={env['SLURM_JOB_NODELIST']}"]
    options, prefix, python = (
        words_of(env.get(name, ""), name)
        for name in (SRUN_OPTIONS_VARIABLE, PREFIX_VARIABLE, RANK_PYTHON_VARIABLE)
    )
    options, variable = with_lasting_folders(options, flags, env)
    srun.append(",".join(filter(None, ["--export=ALL", variable])))
    srun += [*options, *prefix, *(python or [sys.executable]), "-u", "-m"]
    nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
    one_task_per_node = re.fullmatch(r"1(\(x\d+\))?", env.get("SLURM_TASKS_PER_NODE", "1"))
    unasked = "SLURM_NTASKS" not in env
    has_gpus = int(env.get("SLURM_GPUS_ON_NODE") or 0) > (0 if nodes > 1 else 1)
    nproc = env.get("ANYRANK_NPROC")
    # With nothing said about tasks, Slurm's variables count CPUs although srun starts one a node.
    one_gpu_each = env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == "1"
    if not (nproc or (has_gpus and (one_task_per_node or unasked) and not one_gpu_each)):
        return [*srun, module, *flags]
    if not (one_task_per_node or unasked):
        raise Refusal(
            "ANYRANK_NPROC starts torchrun in each task, but a node has several tasks.",
            "Use --ntasks-per-node=1, or unset ANYRANK_NPROC.",
        )
    endpoint = f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
    options = [
        f"--nnodes={nodes}",
        f"--rdzv-endpoint={endpoint}",
        f"--rdzv-id={env['SLURM_JOB_ID']}",
    ]
    # The job restarts all nodes together, and leaves out those that are lost.
    options += ["--max-restarts=0", *([f"--nproc={nproc}"] if nproc else [])]
    return [*srun, "launch", "run", *options, module, *flags]


def words_of(text: str, origin: str) -> list[str]:
    """Split as a shell would, but with nothing expanded or run."""
    try:
        # A command that is copied from a web page may have no-break spaces.
        return shlex.split(text.replace("\\\n", "").replace("\xa0", " "))
    except ValueError as error:
        raise Refusal(
            f"{origin} cannot be split into words: {error}.", "Check its quotes."
        ) from None
