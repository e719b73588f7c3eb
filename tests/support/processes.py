"""Real launchers as child processes, of which none outlives its test."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from torch.distributed.run import parse_args

from common.distributed.network import free_port
from tests.support.forked import SHOW_STACKS, Forked, can_fork, forks_in

REPOSITORY = Path(__file__).parents[2]
PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
ANYRANK = [PYTHON, "-m", "launch"]
TOY = "tests.support.toy"


def python_path():
    """The checkout, then what was there: a GPU node's libraries may come from PYTHONPATH."""
    entries = [REPOSITORY, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return os.pathsep.join(str(REPOSITORY / entry) for entry in entries)


def wait_for(condition, seconds=120, what=None, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if what else condition}"
        time.sleep(pause)
    return result


class Launched:
    def __init__(self, popen, log, register):
        self.register = register
        self.popen = popen
        self.log = log

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def until(self, condition, seconds=120):
        result = wait_for(lambda: condition() or not self.running, seconds, self._with_stacks)
        assert self.running or condition(), self.output
        return result

    def finish(self, status=None, seconds=240):
        wait_for(lambda: not self.running, seconds, self._with_stacks)
        assert status in (None, self.popen.returncode), f"{self.popen.returncode}\n{self.output}"
        return self.output

    def _with_stacks(self):
        """The output of a job that hangs, after its processes have added where they are."""
        with suppress(psutil.Error):
            for process in (first := psutil.Process(self.popen.pid), *first.children(True)):
                process.send_signal(SHOW_STACKS)
                time.sleep(0.2)
        return self.output

    def workers(self):
        """The launcher's live workers, by rank."""
        found, forks = {}, forks_in(self.register)
        with suppress(psutil.Error):
            for child in psutil.Process(self.popen.pid).children():
                with suppress(psutil.Error, KeyError):
                    found[forks[child] if child in forks else int(child.environ()["RANK"])] = child
        return found


class Processes:
    """Marks what it starts through the environment, so that orphans can be found too."""

    def __init__(self, folder, afresh=False):
        self.folder = folder
        self.afresh = afresh
        self.mark = secrets.token_hex(8)
        self.register = folder / f"forks-{self.mark}"
        self.launched = []

    def start(self, *command, env=None, cwd=None, afresh=False, host=None):
        """Python commands are forked, unless they are to start `afresh`."""
        command, log = [str(word) for word in command], self._new_log()
        env, cwd = self._environment(env), cwd or self.folder
        if can_fork(command) and not (afresh or self.afresh):
            popen = Forked(command, env, cwd, log, host)
        else:
            with log.open("w") as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                popen = subprocess.Popen(command, env=env, cwd=cwd, **streams)
        self.launched.append(Launched(popen, log, self.register))
        return self.launched[-1]

    def torchrun(self, ranks, module, *flags, options=(), **starting):
        # An older torchrun has one default port, which jobs side by side would fight over.
        port = [f"--master-port={free_port()}"] if parse_args(["script"]).master_port else []
        command = [*TORCHRUN, f"--nproc_per_node={ranks}", *port, *options, "-m", module, *flags]
        return self.start(*command, **starting)

    def ranks(self, count, *command, env=None):
        """Runs them to their end without torchrun's agent, and returns all that they said."""
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        meeting |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
        places = [meeting | dict.fromkeys(["RANK", "LOCAL_RANK"], str(r)) for r in range(count)]
        started = [
            self.start(PYTHON, *command, env=(env or {}) | place)
            for place in (places if count > 1 else [{}])
        ]
        return "".join(launched.finish() for launched in started)

    def _new_log(self):
        log = self.folder / f"output-{self.mark}-{len(self.launched)}.log"
        log.touch()
        return log

    def _environment(self, changes):
        ours = {"TEST_MARK": self.mark, "PYTHONPATH": python_path(), "TMPDIR": str(self.folder)}
        ours["TEST_FORKS"] = str(self.register)
        return {**os.environ, **ours, **(changes or {})}

    def alive(self):
        found = list(forks_in(self.register))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()

    def kill_all(self):
        while strays := self.alive():
            for process in strays:
                with suppress(psutil.Error):
                    process.kill()
        for launched in self.launched:
            launched.popen.wait()
