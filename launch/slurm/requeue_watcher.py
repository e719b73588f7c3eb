"""Requeues a job that has lost its batch script's node.

With --no-kill, Slurm lets such a job run on to its time limit, with nothing left to start ranks.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from common.distributed.hostlist import expand_hosts
from launch.slurm import allocation

_MOST_DEPUTIES = 2
_POLL_SECONDS = 60


class RequeueWatchers:
    """On the job's last nodes, for as long as the batch script lives."""

    def __init__(self) -> None:
        self._nodes: list[str] = []
        self._srun: subprocess.Popen[bytes] | None = None

    def keep_posted(self, env: Mapping[str, str]) -> None:
        here = env.get("SLURMD_NODENAME", "")
        others = [n for n in expand_hosts(env["SLURM_JOB_NODELIST"]) if n != here]
        nodes = others[-_MOST_DEPUTIES:] if here else []
        if nodes == self._nodes and self._srun and self._srun.poll() is None:
            return
        self.dismiss()
        command = [sys.executable, "-m", "launch.slurm.requeue_watcher", here]
        self._nodes = nodes
        if nodes:
            self._srun = subprocess.Popen(
                [*allocation.small_step_on(nodes), "--job-name=deputy", "--no-kill", *command],
                env=allocation.without_requests(env),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def dismiss(self) -> None:
        if self._srun:
            self._srun.terminate()
            self._srun = None


def main(batch_host: str) -> None:
    for warning in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(warning, signal.SIG_IGN)
    while (job := allocation.describe_job(os.environ)).get("JobState", "RUNNING") == "RUNNING":
        is_lost = job and batch_host not in expand_hosts(job["NodeList"])
        # Survivors that are still saving get TERM first, as at any preemption.
        if is_lost and allocation.requeue(os.environ):
            return
        # The input ends when srun dies, but a node that vanishes closes nothing.
        select.select([sys.stdin], [], [], _POLL_SECONDS)
        time.sleep(2)


if __name__ == "__main__":
    main(sys.argv[1])
