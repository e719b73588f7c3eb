"""Whether Slurm's step variables are about this process, or were only inherited."""

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

# Slurm numbers its batch, extern and interactive steps from here. They are no parallel launch.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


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
