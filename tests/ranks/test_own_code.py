"""Users' scripts and datasets under real launchers."""

import shutil
import signal
import sys

import pytest

from tests.support.processes import ANYRANK, REPOSITORY, wait_for
from tests.support.runs import is_training, status_of

pytestmark = pytest.mark.ranks


EXAMPLES = REPOSITORY / "examples"


def test_three_lines_serve_a_ddp_script(processes, tmp_path):
    shutil.copy(EXAMPLES / "ddp_script.py", tmp_path)
    fresh = processes.torchrun(2, "ddp_script").finish(0)
    resumed = processes.start(sys.executable, "ddp_script.py", "weights.pt").finish(0)
    before, after = (float(out.split("): loss ")[1].split()[0]) for out in (fresh, resumed))
    assert "on 2 rank(s)" in fresh
    assert after < before / 100


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_readers_outlast_a_warning_but_not_their_rank(number, processes, run_dir):
    flags = ["--nproc", 2, "--max-restarts", 0, "--run-dir", run_dir, "--steps", 10**6]
    job = processes.start(*ANYRANK, "run", "launch.template", *flags)
    job.until(lambda: is_training(run_dir))
    workers = list(job.workers().values())
    readers = [reader for worker in workers for reader in worker.children()]
    assert len(readers) == 2
    for process in workers + readers * (number == signal.SIGTERM):
        process.send_signal(number)
    job.finish(75 if number == signal.SIGTERM else 1)
    assert (status_of(run_dir)["state"] == "stopped") == (number == signal.SIGTERM)
    wait_for(lambda: not processes.alive(), 10)
