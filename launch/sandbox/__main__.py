"""`python -m launch.sandbox FREE MODULE [WORDS]` runs a module. FREE is a JSON list of paths."""

import json
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

from common.errors import Refusal
from launch.refusing import refusing
from launch.sandbox import tracer
from launch.sandbox.entering import RESET_VARIABLE
from launch.sandbox.overlay import Overlay


def main(free: str, module: str, *words: str) -> None:
    attached, tell = os.pipe()
    os.environ[RESET_VARIABLE] = reset = f"/proc/anyrank-reset-{os.getpid()}"
    if not (child := os.fork()):
        os.close(tell)
        if not os.read(attached, 1):
            os._exit(1)
        try:
            tracer.stop_at_paths()
        except OSError as error:
            raise _unavailable(error) from None
        sys.argv = [module, *words]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        return
    # The terminal sends its interrupt to the child too.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    with tempfile.TemporaryDirectory(prefix="anyrank-copies-", ignore_cleanup_errors=True) as made:
        try:
            server = tracer.Tracer(Overlay(str(Path(made, "root")), json.loads(free)), reset)
            tracer.attach(child)
        except OSError as error:
            raise _unavailable(error) from None
        os.write(tell, b"!")
        sys.exit(server.serve(child))


def _unavailable(error: OSError) -> Refusal:
    return Refusal(
        "This command runs your code, and keeps it from changing your files by ptrace and "
        f"seccomp. They cannot be used here: {error.strerror}.",
        "Run it on another machine, and not under a debugger. Or add --unprotected, if your code "
        "writes nothing that you need outside run.folder.",
    )


if __name__ == "__main__":
    refusing(main)(*sys.argv[1:])
