"""Python commands, and those that they start, as forks of a process that has imported torch.

That spares each of them seconds. But forks share one hash seed, so a check of the promise should
also start some ranks afresh.
"""

import atexit
import ctypes
import faulthandler
import inspect
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "torch.distributed.run",
        "torch._dynamo",
        "torch._inductor.config",
        "common.training.launching",
        "common.training.run",
        "common.sharding.strategy",
        "common.sharding.models",
    ]
)
# Any other process ignores it.
SHOW_STACKS = signal.SIGURG
_EXECUTE = subprocess.Popen._execute_child


def can_fork(command):
    return command[0] == sys.executable and command[1] != "-c"


class Forked:
    """Has as much of subprocess.Popen as the tests use. `host` is a network namespace."""

    def __init__(self, command, env, cwd, log, host=None):
        self._process = _SERVER.Process(target=_begin, args=(command, env, cwd, log, host))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.wait, self.terminate = self._process.join, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)


def forks_in(register):
    """Each with its rank, if any: /proc shows only the environment that a fork began with."""
    lines = map(str.split, register.read_text().splitlines() if register.exists() else [])
    ranks = {int(pid): int(rank[0]) if rank else None for pid, *rank in lines}
    processes = (p for p in psutil.process_iter(["cmdline"]) if p.pid in ranks)
    return {p: ranks[p.pid] for p in processes if "forkserver" in str(p.info["cmdline"])}


def _begin(command, env, cwd, log, host):
    if host:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{host}", os.O_RDONLY), 0) == 0
    subprocess.Popen._execute_child = _execute_child
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    _become(command, env, cwd, [-1, output, output])


def _execute_child(*arguments):
    given = inspect.signature(_EXECUTE).bind(*arguments).arguments
    popen = given["self"]
    if not can_fork(command := given["args"]):
        return _EXECUTE(*arguments)
    popen.pid, popen._child_created = os.fork(), True
    if popen.pid == 0:
        if given["start_new_session"]:
            os.setsid()
        streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        _become(command, dict(given["env"] or os.environ), given["cwd"] or ".", streams)
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    return popen._close_pipe_fds(*(given[name] for name in pipes))


def _become(command, env, cwd, streams):
    for number, stream in enumerate(streams):
        if stream != -1:
            os.dup2(stream, number)
    # The agent's sockets must close when it dies. Their numbers stay taken, for their owners.
    nothing = os.open(os.devnull, os.O_RDONLY)
    for link in list(Path("/proc/self/fd").iterdir()):
        if int(link.name) > 2 and link.is_socket():
            os.dup2(nothing, int(link.name))
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    with open(env["TEST_FORKS"], "a") as register:
        register.write(f"{os.getpid()} {env.get('RANK', '')}\n")
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(SHOW_STACKS, 2)
    logging.disable(logging.NOTSET)
    atexit._clear()
    status = _interpret([word for word in command[1:] if word != "-u"])
    threading._shutdown()
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()
    sys.stdout.flush()
    os._exit(status)


def _interpret(words):
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    first = os.getcwd() if is_module else str(Path(words[0]).parent)
    sys.path[:0] = [first, *os.environ["PYTHONPATH"].split(os.pathsep)]
    sys.stdout.reconfigure(line_buffering=True)
    try:
        if is_module:
            sys.modules.pop(words[1], None)
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        return int(ending.code or 0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0
