"""Variables that a job inherits from the shell or job that submitted it, and that would mislead."""

import re
from collections.abc import Mapping

from common.identity import RELAUNCH_VARIABLE
from common.runs.outcome import OUTCOME_VARIABLE, SIGNALS_ARE_FINAL_VARIABLE

_OF_ANOTHER_LAUNCH = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|TORCHELASTIC_.*|OMPI_COMM_WORLD_.*|PMIX?_(RANK|SIZE)"
    rf"|MPI_LOCAL.*|SLURM_(PTY_|STEP).*|{RELAUNCH_VARIABLE}|{SIGNALS_ARE_FINAL_VARIABLE}"
)
# srun takes each for a request of its own. With it, the field of scontrol that must bear it out.
_REQUESTS = {
    "SLURM_CPUS_PER_TASK": "CPUs/Task",
    "SLURM_NTASKS_PER_NODE": "NtasksPerN:B:S:C",
    "SLURM_CPUS_PER_GPU": "CpusPerTres",
    "SLURM_GPUS": "TresPerJob",
    "SLURM_GPUS_PER_NODE": "TresPerNode",
    "SLURM_GPUS_PER_TASK": "TresPerTask",
    "SLURM_TRES_PER_TASK": "TresPerTask",
}
_MEMORY = {"SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE"}


def misleading(env: Mapping[str, str], job: Mapping[str, str]) -> set[str]:
    """`job` is scontrol's description, and may be empty."""
    names = {name for name in env if _OF_ANOTHER_LAUNCH.fullmatch(name)}
    if "RANK" in env or "SLURM_STEP_ID" in env:
        names |= {"SLURM_DISTRIBUTION"}
    if "RANK" in env or ("SLURM_STEP_ID" in env and OUTCOME_VARIABLE in env):
        names |= {"MASTER_ADDR", "MASTER_PORT", OUTCOME_VARIABLE}
    # Only srun sets the list. Its mask is for another job's CPUs.
    for kind in ("SLURM_CPU_BIND", "SLURM_MEM_BIND"):
        names |= {name for name in env if name.startswith(kind) and f"{kind}_LIST" in env}
    if len(_MEMORY & env.keys()) > 1:
        names |= _MEMORY  # srun refuses two, and without any takes the job's.
    if job:
        names |= {name for name, field in _REQUESTS.items() if not _agrees(env, name, job, field)}
        per_node = 0 if "SLURM_NTASKS_PER_NODE" in names else int(env["SLURM_NTASKS_PER_NODE"])
        tasks = (job.get("NumTasks"), str(per_node * int(env.get("SLURM_JOB_NUM_NODES", 1))))
        if env.get("SLURM_NTASKS") not in tasks:
            names |= {"SLURM_NTASKS", "SLURM_NPROCS"}
    return names & env.keys()


def _agrees(env: Mapping[str, str], name: str, job: Mapping[str, str], field: str) -> bool:
    if name not in env or field not in job:
        return False
    has_count = field in ("CPUs/Task", "NtasksPerN:B:S:C")
    return not has_count or job[field].partition(":")[0] == env[name]
