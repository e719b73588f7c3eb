"""The check that a run folder outlives the container in which a Slurm job's ranks run."""

import os
from pathlib import Path

import psutil

from common.errors import Refusal

# The folders that the job has mounted into pyxis's container.
MOUNTED_VARIABLE = "ANYRANK_MOUNTED"
_IN_A_CONTAINER = {MOUNTED_VARIABLE, "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}


def require_lasting(folder: Path) -> None:
    if not ("SLURM_JOB_ID" in os.environ and _IN_A_CONTAINER & os.environ.keys()):
        return
    mounted = filter(None, os.environ.get(MOUNTED_VARIABLE, "").split(os.pathsep))
    disks = psutil.disk_partitions(all=True)
    others = (disk.mountpoint for disk in disks if disk.fstype != "tmpfs")
    lasting = {*mounted, *others} - {"/"}
    if not any(map(folder.resolve().is_relative_to, lasting)):
        raise Refusal(
            f"{folder.resolve()} would vanish with the container, and every requeue would begin "
            "at step 0.",
            "Mount a folder of the host there, or choose a --run-dir in one that is mounted.",
        )
