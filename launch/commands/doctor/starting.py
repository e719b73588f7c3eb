"""Starting the doctor's ranks as a job would, and listening to them with a deadline."""

import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree

import psutil

from common.distributed import network
from common.distributed.environment import DeviceChoice
from common.distributed.hostlist import expand_hosts
from common.errors import refusing_os_errors
from common.runs.outcome import OUTCOME_VARIABLE
from launch.commands.doctor.records import Record
from launch.slurm import allocation
from launch.slurm.inherited import misleading
from launch.slurm.rank_command import srun_command
from launch.slurm.tasks import NPROC_VARIABLE, Tasks

_LAST_LINES = 25
_LEAVING_SECONDS = 10


class Ranks:
    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        self.records: list[Record] = []
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self.has_ended = False
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        with refusing_os_errors(f"start {command[0]}", "See that it is on PATH."):
            self._launcher = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        threading.Thread(target=self._read, daemon=True).start()

    def listen_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """False if the time runs out first, or the ranks end."""
        deadline = time.monotonic() + seconds
        while not (condition() or self.has_ended) and (left := deadline - time.monotonic()) > 0:
            with suppress(queue.Empty):
                if (line := self._lines.get(timeout=left)) is None:
                    self.has_ended = True
                elif record := Record.in_line(line):
                    self.records.append(record)
                elif line:
                    self.last_lines.append(line)
        return bool(condition())

    def of_kind(self, kind: str) -> list[Record]:
        return sorted((r for r in self.records if r.kind == kind), key=lambda r: r.rank)

    def end(self, kills_children: bool) -> None:
        if self._launcher.poll() is None:
            for child in _descendants_of(self._launcher.pid) if kills_children else ():
                with suppress(psutil.Error):
                    child.kill()
            self._launcher.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._launcher.wait(_LEAVING_SECONDS)
        self._launcher.kill()

    def _read(self) -> None:
        assert self._launcher.stdout
        with self._launcher.stdout as output:
            for line in output:
                self._lines.put(line.decode(errors="replace").rstrip())
        self._lines.put(None)


class Launcher:
    """srun inside an allocation, and `anyrank run` outside one."""

    def __init__(self, nproc: int | None, device: DeviceChoice) -> None:
        env = {name: value for name, value in os.environ.items() if name != OUTCOME_VARIABLE}
        self.nodes = expand_hosts(env["SLURM_JOB_NODELIST"]) if "SLURM_JOB_ID" in env else []
        if not self.nodes:
            self._options, self._env = [f"--nproc={nproc or _cards(device) or 2}"], env
            return
        # A shell that srun has started holds the job's resources itself.
        overlaps, job = "SLURM_STEP_ID" in env, allocation.describe_job(env)
        for name in misleading(env, job):
            del env[name]
        env |= {NPROC_VARIABLE: str(nproc)} if nproc else {}
        env.setdefault("MASTER_ADDR", network.slurm_node_address(self.nodes[0]))
        self._options, self._env = Tasks.of_job(env, job).step_in(env, overlaps)
        self._options += ["--overlap"] * overlaps

    @contextmanager
    def running(self, module: str, flags: list[str]) -> Iterator[Ranks]:
        module = f"{__package__}.{module}"
        if self.nodes:
            command = srun_command(module, flags, self._env, self._options)
        else:
            run = [sys.executable, "-m", "launch", "run", "--max-restarts=0", *self._options]
            command = [*run, module, *flags]
        ranks = Ranks(command, self._env)
        try:
            yield ranks
        finally:
            # At TERM srun kills its tasks, but torchrun would wait for them.
            ranks.end(kills_children=not self.nodes)

    def remove(self, folder: Path) -> None:
        """Nodes that share no disk each have a copy."""
        if self.nodes:
            allocation.output_on(self.nodes, "rm", "-rf", "--", str(folder))
        rmtree(folder, ignore_errors=True)


def _cards(device: DeviceChoice) -> int:
    import torch

    return 0 if device == "cpu" else torch.cuda.device_count()


def _descendants_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []
