"""torchrun and its workers as forks of a process that has already imported torch.

That spares each of them seconds. But forks share one hash seed, so a check of the promise should
also start some ranks afresh.
"""

import ctypes
import multiprocessing
import os
import runpy
import sys

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["torch.distributed.run", "torch._dynamo", "torch._inductor.config", "common.training.attempt"]
)


class ForkedTorchrun:
    """Has as much of subprocess.Popen as the tests use."""

    def __init__(self, ranks, module, flags, env, cwd, log, options=(), host=None):
        words = [f"--nproc_per_node={ranks}", *options]
        words += [] if host else ["--standalone", "--local-addr=127.0.0.1"]
        words += ["--start-method=fork", "--run-path", __file__, module, *map(str, flags)]
        self._process = _SERVER.Process(target=_agent, args=(words, env, cwd, log, host))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        # torchrun passes this on to its workers.
        self._process.terminate()
        self._process.join()


def _agent(words, env, cwd, log, host):
    from torch.distributed.run import main

    if host:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{host}", os.O_RDONLY), 0) == 0
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    main(words)


if __name__ == "__main__":
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except Exception:
        sys.excepthook(*sys.exc_info())  # As the interpreter would.
        sys.exit(1)
