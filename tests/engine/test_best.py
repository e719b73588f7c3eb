"""The best checkpoint is the best, and an evaluation costs no step."""

import errno
import math
import shutil

import pytest
import torch

import anyrank as api
from common.engine import checkpointer
from common.errors import Refusal
from common.runs import checkpoint_writer
from common.runs.lines import JsonLines
from tests.support.processes import PYTHON
from tests.support.runs import assert_identical, checkpoint, lines_of, saved_steps, status_of
from tests.support.scripts import X, fit, loop, network, start, tracked


def scored(run_dir, steps=12, **settings):
    """Step 6 is the best. Returns the step that restore() loads."""
    with start(run_dir, steps, keep_checkpoints=1, disk_patience=0, **settings) as run:
        model, optimizer = tracked(run)
        run.track(at=(at := {"step": 0}))
        for step in run.steps(X):
            fit(step, model)
            optimizer.step()
            at["step"] += 1
            if step.every(3):
                run.evaluate(
                    X[:2], lambda x: {"e": torch.full([2], abs(at["step"] - 6.0))}, best="e"
                )
        run.restore("best")
    return at["step"]


@pytest.fixture
def full_disk(monkeypatch):
    """Makes saves fail for as long as the given function says so of their step."""
    write, flush, is_full = checkpoint_writer.write_checkpoint, JsonLines.flush, [False]

    def fill(fails):
        def write_unless_full(target, tensors, manifest, *rest):
            is_full[0] = fails(manifest.step)
            if is_full[0]:
                raise OSError(errno.ENOSPC, "No space left on device")
            write(target, tensors, manifest, *rest)

        monkeypatch.setattr(checkpoint_writer, "write_checkpoint", write_unless_full)
        monkeypatch.setattr(JsonLines, "flush", lambda lines: is_full[0] or flush(lines))

    return fill


@pytest.mark.parametrize("until", [8, 11])
def test_a_best_step_that_a_full_disk_kept_out_is_saved_later(until, full_disk, run_dir):
    tried = set()
    full_disk(lambda step: tried.add(step) or 6 <= max(tried) <= until)
    assert scored(run_dir) == 6
    assert saved_steps(run_dir) == [6, 12]


def test_a_run_that_can_never_save_its_best_fails_and_so_does_restoring(full_disk, run_dir, ends):
    full_disk(lambda step: step == 6)
    assert "Step 6 could not be saved" in ends(1, lambda: scored(run_dir))
    with pytest.raises(Refusal, match=r"of step 6 \(val/e 0\), is gone"):
        scored(run_dir)


def test_a_state_too_large_to_copy_waits_for_the_disk(run_dir, full_disk, monkeypatch):
    monkeypatch.setattr(checkpointer, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setenv("ANYRANK_FLAGS", "--set=disk_patience=20")
    failures = [6, 6]
    full_disk(lambda step: step in failures and bool(failures.pop()))
    assert scored(run_dir) == 6


def test_a_best_that_is_gone_is_an_error_everywhere(run_dir, train, ends):
    scored(run_dir)
    shutil.rmtree(checkpoint(run_dir, 6))
    with pytest.raises(Refusal, match="Step 12 is the best that is saved"):
        api.find_model(run_dir, "best")


SLOW_DISK = """
import os, sys, time, torch
from common.engine import checkpointer
from tests.support.scripts import X, fit, start, tracked
dies_at, dying, checkpointer._MOST_COPIED_BYTES = eval(sys.argv[1])
model, optimizer = tracked(run := start("run", 12, deterministic=True))
run.track(at=(at := {"step": 0}))
fsync, is_doomed = os.fsync, int(os.environ.get("RANK", -1)) in dying
def slow_fsync(number):
    if at["step"] >= 6 and is_doomed:
        time.sleep(60) if dies_at else os.kill(os.getpid(), 9)
    fsync(number)
os.fsync = slow_fsync
for step in run.steps(X):
    if step.index == dies_at > 0 and is_doomed:
        os.kill(os.getpid(), 9)
    fit(step, model)
    optimizer.step()
    at["step"] += 1
    if step.index == 5:
        run.evaluate(X[:2], lambda x: {"e": x[:, 0]}, best="e")
run.restore("best")
print("Restored", at["step"])
"""


@pytest.mark.ranks
@pytest.mark.parametrize(("ranks", "how"), [(3, "8, [0, 1], 1e9"), (2, "0, [0], 0")])
def test_whoever_survives_saves_the_best(ranks, how, processes, run_dir, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_DISK)
    assert "died" in processes.torchrun(ranks, "slow", how).finish(1)
    assert 6 in saved_steps(run_dir)
    assert "Restored 6" in processes.start(PYTHON, "slow.py", how).finish(0)


@pytest.mark.parametrize("second", [{"best": "b"}, {"name": "test"}, {"higher_is_better": True}])
def test_a_second_ranking_is_refused_and_costs_no_step(second, run_dir, ends):
    def train(second):
        with start(run_dir, 9, keep_checkpoints=1) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                fit(step, model)
                optimizer.step()
                options = {"best": "a"} | (second if step.index % 2 else {})
                run.evaluate(X, lambda x: {"a": x * 0, "b": x * 0}, **options)

    assert "A run has one best checkpoint" in ends(1, lambda: train(second))
    assert saved_steps(run_dir) == [1]
    train({})
    assert saved_steps(run_dir) == [1, 9]


def evaluating(folder, is_due, fails_at=None, uses="nothing", data=X):
    with start(folder, 12) as run:
        optimizer = torch.optim.Adam((model := network()).parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n))
        run.track(model=model, optimizer=optimizer, plateau=plateau, schedule=schedule)

        def measure(x):
            if step.index + 1 == fails_at:
                raise torch.OutOfMemoryError("in validation")
            return {"e": (model(x) - x).square()}

        for step in run.steps(X):
            fit(step, model)
            optimizer.step()
            if is_due(step):
                backup = model[0].bias.detach().clone()
                model[0].bias.data.zero_()
                means = run.evaluate(data, measure)
                model[0].bias.data.copy_(backup)
                print(f"{means['e']:.3f}", means)
                if uses == "the score":
                    plateau.step(means["e"])
            schedule.step()


@pytest.mark.parametrize(
    ("is_due", "fails_at", "uses", "saved"),
    [
        (lambda step: step.every(5), 5, "the score", 4),
        (lambda step: step.every(5), 10, "the score", 9),
        (lambda step: step.every("2 epochs"), 8, "the score", 7),
        (lambda step: step.is_last, 12, "the score", 11),
        (lambda step: step.index % 4 == 3, 8, "the score", 7),
        (lambda step: step.index % 4 == 3, 4, "nothing", 4),
    ],
)
def test_an_error_in_an_evaluation_costs_no_step(is_due, fails_at, uses, saved, tmp_path, ends):
    output = ends(1, lambda: evaluating(tmp_path / "run", is_due, fails_at, uses))
    assert "out of memory" in output or "in validation" in output
    assert (saved_steps(tmp_path / "run")[-1], status_of(tmp_path / "run")["state"]) == (
        saved,
        "failed",
    )
    for folder in ("run", "calm"):
        evaluating(tmp_path / folder, is_due, uses=uses)
    assert_identical(tmp_path / "run", tmp_path / "calm")


def test_nor_does_data_that_cannot_be_evaluated_on(run_dir, ends):
    assert "no samples" in ends(1, lambda: evaluating(run_dir, lambda s: s.index == 6, data=[]))
    assert saved_steps(run_dir) == [7]


def test_a_step_that_needed_the_missing_score_is_not_saved(run_dir, ends):
    output = ends(1, lambda: evaluating(run_dir, lambda s: s.index == 6, 7, "the score"))
    assert "in validation" in output
    assert not saved_steps(run_dir)


def test_a_step_that_only_looked_at_the_missing_score_is_saved(run_dir, ends):
    def train():
        with start(run_dir, 12) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                fit(step, model)
                optimizer.step()
                if step.index == 6:
                    error = run.evaluate([], lambda x: {"e": x})["e"]
                    print(math.exp(2 * error), error < 1)

    assert "no samples" in ends(1, train)
    assert saved_steps(run_dir) == [7]


def test_a_score_from_just_before_a_break_counts_and_a_new_ranking_is_announced(run_dir, capsys):
    def train(last, **ranking):
        with start(run_dir, last + 1) as run:
            model, optimizer = tracked(run)
            run.track(at=(at := {"step": 0}))
            for step in run.steps(X):
                if step.index == last:
                    run.evaluate(X[:2], lambda x: {"e": torch.zeros(2)}, best="e", **ranking)
                    break
                fit(step, model)
                optimizer.step()
                at["step"] += 1
                if step.index == 2:
                    run.evaluate(X[:2], lambda x: {"e": torch.ones(2)}, best="e")
            run.restore("best")
        return at["step"]

    assert train(6) == 6
    train(8, higher_is_better=True)
    assert "with the lowest val/e, and is now the highest val/e" in capsys.readouterr().err


def test_an_interval_that_brings_no_evaluation_is_saved_ahead_only_once(run_dir, monkeypatch):
    saves, write = [], checkpoint_writer.write_checkpoint
    monkeypatch.setattr(
        checkpoint_writer, "write_checkpoint", lambda *a: saves.append(a[2].step) or write(*a)
    )
    loop(run_dir, 12, each=lambda step, _: step.every(3))
    assert saves == [2, 12]
    assert len(lines_of(run_dir)) == 12
