"""Leaving a script's loop: by a break, by an exception, and by run.finish()."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from tests.support.processes import PYTHON, REPOSITORY
from tests.support.runs import assert_identical, saved_steps, status_of
from tests.support.scripts import X, fit, start, tracked


def other_pythons():
    """Those on PATH, pyenv's, and any that TEST_PYTHONS lists."""
    pyenv = Path.home().glob(".pyenv/versions/3.1[0-9]*/bin/python")
    named = (shutil.which(f"python3.{minor}") for minor in range(10, 20))
    listed = os.environ.get("TEST_PYTHONS", "").split(os.pathsep)
    found = {str(Path(p).resolve()) for p in (sys.executable, *pyenv, *named, *listed) if p}
    return sorted(python for python in found if "/shims/" not in python)


@pytest.mark.parametrize("python", other_pythons())
def test_every_way_out_is_told_apart_on_every_python(python):
    script = REPOSITORY / "tests/support/ways_out.py"
    done = subprocess.run([python, script], capture_output=True, text=True)
    assert done.stdout + done.stderr == "All are right.\n"


class Script:
    def __init__(self, run):
        self.model, self.optimizer = tracked(run)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.5**n)
        run.track(scheduler=self.scheduler)

    def take(self, step, fails_at=None):
        fit(step, self.model)
        self.optimizer.step()
        if step.index == fails_at:
            raise KeyError("a bug")
        self.scheduler.step()


@pytest.fixture
def calm(tmp_path):
    def calm(steps):
        with start(tmp_path / "calm", steps) as run:
            script = Script(run)
            for step in run.steps(X):
                script.take(step)
        return tmp_path / "calm"

    return calm


def assert_finished_at(step, run_dir, calm):
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([step], "finished")
    assert_identical(run_dir, calm(step))


@pytest.mark.parametrize("is_caught", [False, True])
def test_an_exception_in_a_generator_is_a_failure(is_caught, run_dir, calm, ends):
    def train(fails_at):
        def losses():
            for step in run.steps(X):
                script.take(step, fails_at)
                yield step.loss

        with (
            start(run_dir, 6) as run,
            pytest.raises(KeyError) if fails_at and is_caught else nullcontext(),
        ):
            script = Script(run)
            for _ in losses():
                pass

    assert ("not by a break" if is_caught else "a bug") in ends(1, lambda: train(3))
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([], "failed")
    train(None)
    assert_finished_at(6, run_dir, calm)


def held_loop(run, script, last=3, fails_at=None):
    steps = enumerate(run.steps(X))
    for number, step in steps:
        script.take(step, fails_at)
        if number == last:
            break


@pytest.mark.parametrize("last", [0, 3])
@pytest.mark.parametrize("then", ["the end", "finish", "restore"])
def test_a_break_out_of_a_held_iterator_finishes(then, last, run_dir, calm):
    for _ in range(2):
        with start(run_dir, 9) as run:
            held_loop(run, Script(run), last)
            {"finish": run.finish, "restore": lambda: run.restore("latest")}.get(then, int)()
    assert_finished_at(last + 1, run_dir, calm)


@pytest.mark.parametrize(("last", "finishes"), [(0, False), (3, False), (3, True)])
def test_weights_that_changed_after_such_a_break_are_not_saved(last, finishes, run_dir, ends):
    def train():
        with start(run_dir, 9) as run:
            held_loop(run, script := Script(run), last)
            script.model[0].weight.data.zero_()
            if finishes:
                run.finish()

    assert "model may have changed since" in ends(1, train)
    assert not saved_steps(run_dir)


@pytest.mark.parametrize("finishes", [False, True])
def test_an_exception_that_a_caller_swallows_is_no_break(finishes, run_dir, ends):
    def train():
        with start(run_dir, 9) as run:
            with pytest.raises(KeyError):
                held_loop(run, Script(run), fails_at=2)
            if finishes:
                run.finish()

    assert "not by a break" in ends(1, train)
    assert not saved_steps(run_dir)


@pytest.mark.parametrize("by_epochs", [False, True])
def test_nor_is_one_that_is_caught_just_outside_the_loop(by_epochs, run_dir, ends):
    def take_held(run, script):
        steps = iter(run.steps(X))
        try:
            for step in steps:
                script.take(step, fails_at=2)
        except KeyError:
            pass
        run.finish()

    def take_epochs(run, script):
        for epoch in run.epochs(X):
            try:
                for step in epoch.steps():
                    script.take(step, fails_at=2)
            except KeyError:
                break

    def train():
        with start(run_dir, 9) as run:
            (take_epochs if by_epochs else take_held)(run, Script(run))

    assert "not by a break" in ends(1, train)
    assert not saved_steps(run_dir)


def test_where_it_may_have_been_either_only_a_whole_step_is_saved(run_dir, calm, ends):
    def train(fails_at):
        with start(run_dir, 9) as run:
            script, steps = Script(run), enumerate(run.steps(X))
            try:
                for number, step in steps:
                    script.take(step, fails_at)
                    if number == 3:
                        break
            except KeyError:
                pass

    assert "not by a break" in ends(1, lambda: train(3))
    assert not saved_steps(run_dir)
    train(None)
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([4], "stopped")
    assert_identical(run_dir, calm(4))


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("by_epochs", [False, True])
def test_finish_saves_at_once_and_ends_the_loop(by_epochs, breaks, run_dir, calm):
    with start(run_dir, 9) as run:
        script = Script(run)
        for epoch in run.epochs(X) if by_epochs else [None]:
            for step in epoch.steps() if by_epochs else run.steps(X):
                script.take(step)
                if step.index == 5:
                    run.finish()
                    assert saved_steps(run_dir) == [6]
                    script.model[0].weight.data.zero_()
                    if breaks:
                        break
        run.finish()
    assert_finished_at(6, run_dir, calm)


@pytest.mark.parametrize("is_held", [False, True])
def test_finish_in_a_finally_saves_no_half_step(is_held, run_dir, ends):
    def train():
        with start(run_dir, 9) as run:
            script, steps = Script(run), run.steps(X)
            steps = iter(steps) if is_held else steps
            try:
                for step in steps:
                    script.take(step, fails_at=2)
            finally:
                run.finish()

    assert "a bug" in ends(1, train)
    assert not saved_steps(run_dir)


HELD = """
import sys, anyrank
from tests.support.scripts import X, fit, start, tracked
model, optimizer = tracked(run := start("run", 9))
steps = enumerate(run.steps(X))
for number, step in steps:
    fit(step, model)
    {inside}
    optimizer.step()
    if number == 3:
        break
{after}
"""


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "inside", "after", "status", "saved"),
    [
        (2, "", "", 0, [4]),
        (1, "", "sys.exit(0)", 0, [4]),
        (1, "", "1 / 0", 1, [4]),
        (1, "number == 2 and sys.exit(0)", "", 1, []),
    ],
)
def test_the_programs_end_saves_it_too(ranks, inside, after, status, saved, processes, run_dir):
    (script := run_dir.with_name("held.py")).write_text(HELD.format(inside=inside, after=after))
    job = processes.torchrun(2, "held") if ranks > 1 else processes.start(PYTHON, script)
    job.finish(status)
    assert saved_steps(run_dir) == saved
