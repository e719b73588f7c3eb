"""Scripts under real launchers."""

import pytest

from tests.support.commands import anyrank
from tests.support.processes import ANYRANK, PYTHON, REPOSITORY
from tests.support.runs import is_training, saved_steps, status_of

pytestmark = pytest.mark.ranks

SCRIPT = REPOSITORY / "tests" / "support" / "own_loop.py"


def test_a_sound_loop_is_verified(processes):
    assert processes.start(*ANYRANK, "verify", SCRIPT).finish(0).count("identical") == 3


def test_verify_fails_for_an_average_that_is_not_tracked(processes):
    output = processes.start(*ANYRANK, "verify", SCRIPT, "--", "--fault", "forgets").finish(1)
    assert "average changes in training but is not tracked" in output


@pytest.mark.parametrize(
    ("fault", "message", "saved"),
    [
        # The other rank has finished the step.
        ("raises", "ValueError: the loop broke", [1, 2, 3]),
        ("raises-on-all", "AssertionError", [1, 2]),
        ("leaves", "Only some ranks left the loop", [1, 2]),
    ],
)
def test_one_ranks_trouble_is_shown_once(fault, message, saved, processes, run_dir):
    flags = ["--run-dir", run_dir, "--save-every=1", "--", "--fault", fault]
    output = processes.torchrun(2, "anyrank.script", SCRIPT, *flags).finish(1)
    assert output.count("Failed: ") == 1
    assert message in output
    assert "After the loop" not in output
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == (saved, "failed")


def test_an_error_in_a_child_of_multiprocessing_ends_the_run(processes, run_dir):
    code = (
        "import multiprocessing as mp, anyrank.script as s; p = mp.get_context('fork').Process("
        f"target=s.main, args=({str(SCRIPT)!r}, '--run-dir=run', '--', '--fault=raises-on-all'));"
        "p.start(); p.join(); exit(p.exitcode)"
    )
    assert "not by a break" in processes.start(PYTHON, "-c", code).finish(1, seconds=100)
    assert status_of(run_dir)["state"] == "failed"


def test_stop_exits_with_75_and_a_failure_after_the_loop_is_one(processes, run_dir):
    def run(steps, *own):
        flags = ["--max-restarts=0", "--run-dir", run_dir, "--steps", steps]
        return processes.start(*ANYRANK, "run", SCRIPT, *flags, "--", *own)

    job = run(10**6, "--pause", 0.1)
    job.until(lambda: is_training(run_dir))
    anyrank("stop", run_dir)
    assert "After the loop" not in job.finish(75)
    assert "After the loop" in run(saved_steps(run_dir)[-1] + 1, "--fault=fails-afterwards").finish(
        1
    )
