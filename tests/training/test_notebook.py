"""With a real kernel."""

import time

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.processes import python_path, wait_for
from tests.support.runs import assert_identical, last_step, saved_steps, status_of

pytestmark = pytest.mark.ranks

SET_UP = """
import pathlib, time, torch, anyrank
run = anyrank.Run(run_dir=FOLDER, batch=8, micro_batch=4, steps=12, log_every=1, hang_timeout=1)
"""
BUILD = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
run.track(model=model, optimizer=optimizer, schedule=schedule)
data, pause, fails_at, fails_late_at = torch.arange(128.0).view(32, 4).sin(), 0, None, None
"""
LOOP = """
for step in run.steps(data):
    time.sleep(pause)
    for x in step.micro_batches():
        step.backward((model(x) - x).square().mean())
        assert step.index != fails_at
    optimizer.step()
    assert step.index != fails_late_at
    schedule.step()
"""


class Notebook:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=folder, startup_timeout=120)

    def begin(self, cell):
        return self.client.execute(cell, stop_on_error=False)

    def error_of(self, request):
        reply = self.client.get_shell_msg(timeout=120)
        while reply["msg_type"] == "kernel_info_reply":  # A slow start is asked about twice.
            reply = self.client.get_shell_msg(timeout=120)
        assert reply["parent_header"]["msg_id"] == request
        return reply["content"].get("ename")

    def run(self, *cells):
        return [self.error_of(self.begin(cell)) for cell in cells]


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    opened = Notebook(tmp_path)
    yield opened
    opened.client.stop_channels()
    opened.manager.shutdown_kernel(now=True)


def test_a_run_outlasts_idling_an_interrupt_and_errors(notebook, tmp_path):
    assert not any(notebook.run("FOLDER = 'straight'", SET_UP, BUILD, LOOP, LOOP))
    run_dir = tmp_path / "troubled"
    assert not any(notebook.run("FOLDER = 'troubled'", SET_UP, BUILD, BUILD, "pause = 0.4"))
    time.sleep(7)  # Five times hang_timeout is what a script may take to set up.

    request = notebook.begin(LOOP)
    wait_for(lambda: last_step(run_dir) >= 2)
    notebook.manager.interrupt_kernel()
    assert notebook.error_of(request) == "KeyboardInterrupt"
    assert (status_of(run_dir)["state"], saved_steps(run_dir)[-1]) == (
        "stopped",
        last_step(run_dir),
    )

    assert notebook.run("pause, fails_at = 0, 8", LOOP) == [None, "AssertionError"]
    assert (status_of(run_dir)["state"], saved_steps(run_dir)[-1]) == ("failed", 8)
    assert notebook.run("fails_at, fails_late_at = None, 10", LOOP) == [None, "AssertionError"]
    assert notebook.run("fails_late_at = None", "run.steps(3)", LOOP) == [None, "RunEnded", None]
    assert_identical(run_dir, tmp_path / "straight")

    # With nothing saved, the objects must be built again.
    assert not any(notebook.run("FOLDER = 'unsaved'", SET_UP, BUILD, "fails_late_at = 0"))
    assert notebook.run(LOOP, "fails_late_at = None", LOOP) == ["AssertionError", None, "RunEnded"]
    assert not any(notebook.run(BUILD, LOOP))
    assert_identical(tmp_path / "unsaved", tmp_path / "straight")
