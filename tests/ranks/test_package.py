"""anyrank as users install it, used from an empty folder."""

import shutil
import subprocess
import sysconfig
import zipfile

import pytest

from tests.support.processes import PYTHON, REPOSITORY
from tests.support.runs import status_of

pytestmark = pytest.mark.ranks

PACKAGES = ("anyrank", "common", "launch", "trainers")
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def call(*words, **options):
    subprocess.run([str(word) for word in words], check=True, **options)


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in (*PACKAGES, "benchmarks", "examples"):
        shutil.copytree(
            REPOSITORY / name, copy / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


def as_wheel(source):
    files = {str(f.relative_to(source)) for p in PACKAGES for f in (source / p).rglob("*.*")}
    call(PYTHON, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    (wheel,) = (source / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
    return wheel


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Add everything"]):
        call("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installation_trains_and_submits(packaged, source, processes, tmp_path):
    # It borrows this environment's libraries, but not its editable anyrank.
    call(PYTHON, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "anyrank"))
    (site,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", packaged(source))
    shutil.rmtree(source)
    (empty := tmp_path / "empty").mkdir()

    def run(*words):
        return processes.start(*words, env={"PYTHONPATH": ""}, cwd=empty, afresh=True).finish(0)

    assert str(site) in run(python, "-c", "import common; print(common.__file__)")
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run(*torchrun, "--nproc_per_node=2", "-m", "trainers.biggan", "--steps", 2)
    (folder,) = (empty / "runs").glob("biggan-quickstart-*")
    assert (status_of(folder)["state"], status_of(folder)["world_size"]) == ("finished", 2)
    assert f"exec {python} -m launch.job trainers.biggan" in run(command, "submit", "--dry-run")
    assert "Wrote report.html" in run(command, "report", "runs")
    assert "Wrote mine.py" in run(command, "new", "mine")
