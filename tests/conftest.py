import gc
import os
import sys
import tempfile

import pytest
import torch

from common.training.command import run
from tests import simulated_cuda
from tests.support.processes import Processes, python_path
from tests.support.toy import Toy

pytest_plugins = ["tests.support.sabotage"]

_LAUNCHER_VARIABLES = ("SLURM", "TORCHELASTIC", "ANYRANK", "MASTER_", "RANK", "LOCAL_", "WORLD_")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Tests see no launcher and no cache of the machine that runs them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
            patch.delenv(name)
        patch.setenv("ANYRANK_CACHE", str(tmp_path_factory.mktemp("cache")))
        # No test may find credentials, or ask any server but its own.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def hidden_gpus():
    """Simulated ones stay, and every run then takes one."""
    with pytest.MonkeyPatch.context() as patch:
        if not simulated_cuda.is_on():
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def races(request, tmp_path_factory, monkeypatch):
    """A race on the simulated cards gives right values, so it must fail the test by itself."""
    if not simulated_cuda.is_on():
        if request.node.get_closest_marker("cards"):
            pytest.skip("`make test-simulated` runs this")
        yield None
        return
    (found := tmp_path_factory.mktemp("races") / "races").touch()
    monkeypatch.setenv(simulated_cuda.RACES_VARIABLE, str(found))
    yield found
    assert not {*found.read_text().splitlines()}


@pytest.fixture(autouse=True)
def small_heap():
    """A script's run looks through all objects, which would include those of every earlier test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_compiled():
    """A resume is checked less closely in a process that has compiled something."""
    if utils := sys.modules.get("torch._dynamo.utils"):
        utils.counters.clear()


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(run_dir, capsys):
    """Runs a trainer's command line in this process, checks its status, returns its output."""

    def train(*flags, trainer=Toy, status=0, run_dir=run_dir):
        where = ["--run-dir", run_dir] if run_dir else []
        actual = run(trainer, [str(flag) for flag in [*where, *flags]])
        output = "".join(capsys.readouterr())
        assert actual == status, output
        assert status != 2 or "Traceback" not in output
        return output

    return train


@pytest.fixture
def ends(capsys):
    """Runs a script's work, which must exit with that status, and returns its output."""

    def ends(status, work):
        with pytest.raises(SystemExit) as ending:
            work()
        output = "".join(capsys.readouterr())
        assert ending.value.code == status, output
        return output

    return ends


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """A user's current folder. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", python_path())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
