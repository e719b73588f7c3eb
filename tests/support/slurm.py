"""A real two-node Slurm on loopback, and jobs on it."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.processes import ANYRANK, PYTHON, REPOSITORY, python_path, wait_for

SANDBOX = Path(__file__).with_name("slurm-sandbox")
TRAIN_SH = REPOSITORY / "slurm" / "train.sh"
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED")


def missing_programs():
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    return [
        p for p in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(p, path=path)
    ]


@contextmanager
def sandbox():
    # Not under pytest's folders, whose paths are too long for a Unix socket.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        try:
            subprocess.run([SANDBOX, "up", folder], check=True, stdout=subprocess.DEVNULL)
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([SANDBOX, "down", folder], check=True)


class Cluster:
    def __init__(self, configuration, folder):
        self.folder = folder
        self.home = Path(configuration).parent
        self.env = {**os.environ, "SLURM_CONF": configuration}
        if not (REPOSITORY / ".venv").exists():
            self.env["ANYRANK_PYTHON"] = PYTHON

    def call(self, *command, env=None, status=0):
        done = subprocess.run(
            [str(word) for word in command],
            env=self.env | (env or {}),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def sbatch(self, *words, env=None):
        return Job(self, self.call("sbatch", "--parsable", *words, env=env).strip())

    def submit(self, *words, env=None):
        said = self.call(*ANYRANK, "submit", *words, env=env)
        return Job(self, re.search(r"job (\d+)", said)[1])

    def call_on_terminal(self, *command):
        code = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
        return self.call(PYTHON, "-c", code, *command, env={"PYTHONPATH": python_path()})

    def kill_node(self, name):
        """As in a power cut: its daemon and all its processes vanish without a word."""
        ours = {"SLURM_CONF": self.env["SLURM_CONF"], "SLURMD_NODENAME": name}
        doomed = [psutil.Process(int((self.home / f"{name}.pid").read_text()))]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if ours.items() <= process.environ().items():
                    doomed.append(process)
                    if process.parent().name() == "slurmstepd":
                        doomed.insert(0, process.parent())
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        # Spares the test the minutes that the controller takes to notice.
        self.call("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=test")

    def revive_node(self, name):
        self.call("scontrol", "update", f"NodeName={name}", "State=RESUME")
        self.call(SANDBOX, "up", self.home)

    def clear(self):
        if jobs := self.call("squeue", "-h", "-o", "%A").split():
            self.call("scancel", *jobs)
        wait_for(lambda: not self.call("squeue", "-h"))


class Job:
    def __init__(self, cluster, number):
        self.cluster = cluster
        self.number = number

    def field(self, name):
        return re.search(
            rf"\b{name}=(\S*)", self.cluster.call("scontrol", "show", "job", self.number)
        )[1]

    @property
    def output(self):
        log = self.cluster.folder / f"slurm-{self.number}.out"
        return log.read_text() if log.exists() else ""

    def until(self, condition, seconds=150):
        def settled():
            return condition() or self.field("JobState") in _ENDED

        wait_for(settled, seconds, lambda: self.output, pause=0.3)
        assert condition(), self.output

    def end(self):
        """The final state, exit status and number of requeues."""
        self.until(lambda: self.field("JobState") in _ENDED)
        return (
            self.field("JobState"),
            int(self.field("ExitCode").split(":")[0]),
            int(self.field("Restarts")),
        )
