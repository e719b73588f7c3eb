"""Names for a process and for the job around it that stay unambiguous over time."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from pydantic import BaseModel

RELAUNCH_VARIABLE = "ANYRANK_RELAUNCH_COUNT"
# Set by a scheduler that replaces torchrun's agents, such as Kubernetes, to the id of its job.
JOB_VARIABLE = "ANYRANK_JOB_ID"


@cache
def this_machine() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def _start_time(process: psutil.Process) -> float:
    # Counted from boot on Linux, where setting the clock would shift the absolute time.
    return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)


class ProcessId(BaseModel, frozen=True):
    host: str
    machine: str
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            machine=this_machine(),
            pid=pid,
            started=_start_time(psutil.Process(pid)),
        )

    def is_alive(self) -> bool | None:
        """None where the process is on another machine, so that this one cannot tell."""
        if self.machine != this_machine():
            return None
        try:
            process = psutil.Process(self.pid)
            same = abs(_start_time(process) - self.started) < 1.5
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None


class JobId(BaseModel, frozen=True):
    """What outlives an attempt and starts the next: a Slurm job, torchrun's agents, or both."""

    slurm_job: str | None = None
    slurm_restarts: int = 0
    # How often the job has started its ranks again inside this allocation.
    slurm_relaunches: int = 0
    agents: tuple[ProcessId, ...] = ()
    name: str | None = None

    @classmethod
    def of_this_process(cls) -> "JobId":
        env = os.environ
        return cls(
            slurm_job=env.get("SLURM_JOB_ID"),
            slurm_restarts=int(env.get("SLURM_RESTART_COUNT") or 0),
            slurm_relaunches=int(env.get(RELAUNCH_VARIABLE) or 0),
            agents=(ProcessId.of(os.getppid()),) if "TORCHELASTIC_RUN_ID" in env else (),
            name=env.get(JOB_VARIABLE) or None,
        )

    @classmethod
    def merged(cls, jobs: Iterable["JobId"]) -> "JobId":
        jobs = list(jobs)
        agents = dict.fromkeys(agent for job in jobs for agent in job.agents)
        return jobs[0].model_copy(update={"agents": tuple(agents)})

    def restarts(self, earlier: "JobId") -> bool:
        """Whether this is a later attempt of `earlier`, begun by the launcher and not the user."""
        requeued = (
            self.slurm_job is not None
            and self.slurm_job == earlier.slurm_job
            and (self.slurm_restarts, self.slurm_relaunches)
            > (earlier.slurm_restarts, earlier.slurm_relaunches)
        )
        is_same_job = self.name is not None and self.name == earlier.name
        replaced = is_same_job and not any(agent.is_alive() for agent in earlier.agents)
        # An agent ends its old workers before it starts new ones.
        return requeued or replaced or not set(self.agents).isdisjoint(earlier.agents)
