import importlib.util
import json
import os
from pathlib import Path

import pytest

from tests.support.processes import ANYRANK, PYTHON, Processes, wait_for

SCRIPTS = Path(__file__).with_name("scripts")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
_LIBRARIES = ("transformers.trainer", "transformers.models.llama.modeling_llama", "lightning")


class Scripts:
    """Starts those in scripts/. Each writes into the folder `out` of its working folder."""

    def __init__(self, processes, server, requests, folder):
        self.processes, self.server, self.requests = processes, server, requests
        self.folder = folder

    def call(self, *command, status=0, cwd=".", **env):
        (cwd := self.folder / cwd).mkdir(exist_ok=True)
        log = cwd / f"{len(list(cwd.glob('*.log')))}.log"
        env = self.processes._environment(OFFLINE | {"TMPDIR": str(self.folder)} | env)
        request = {"args": list(map(str, command)), "cwd": str(cwd), "env": env, "log": str(log)}
        self.requests.write_text(json.dumps(request))
        ended = Path(f"{log}.status")
        wait_for(lambda: ended.exists() or not self.server.running, 400, log.read_text)
        statuses = status if isinstance(status, tuple) else [status]
        assert int(ended.read_text()) in statuses, log.read_text()[-6000:]
        return log.read_text()

    def run(self, script, *own, ranks=1, flags=(), **calling):
        """Under anyrank, with the run folder `run`."""
        path, flags = self.path_of(script), ["--run-dir=run", "--deterministic", *flags]
        command = [*ANYRANK, "run", path, f"--nproc={ranks}"]
        if ranks == 1 and "kill" not in calling.get("FAULT", ""):
            command = [PYTHON, "-m", "anyrank.script", path]
        return self.call(*command, *flags, "--set=save_share=0", "--", *own, **calling)

    def stock(self, script, *own, **calling):
        return self.call(PYTHON, self.path_of(script), *own, **calling)

    def result(self, cwd="."):
        return json.loads((self.folder / cwd / "out" / "result.json").read_text())

    def path_of(self, script):
        return script if isinstance(script, Path) else SCRIPTS / f"{script}.py"

    def edited(self, script, *changes):
        """A copy, in which each old text gives way to the new one that follows it."""
        text = self.path_of(script).read_text()
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new)
        (self.folder / "toy.py").write_text((SCRIPTS / "toy.py").read_text())
        (copy := self.folder / f"edited_{len(list(self.folder.glob('*.py')))}.py").write_text(text)
        return copy


@pytest.fixture(scope="package")
def warm(tmp_path_factory):
    for name in ("accelerate", "transformers", "trl", "lightning"):
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")
    folder = tmp_path_factory.mktemp("warm")
    os.mkfifo(requests := folder / "requests")
    with Processes(folder) as processes:
        command = [PYTHON, Path(__file__).with_name("warm.py"), requests, *_LIBRARIES]
        yield processes, processes.start(*command, env=OFFLINE), requests


@pytest.fixture
def scripts(warm, tmp_path):
    return Scripts(*warm, tmp_path)
