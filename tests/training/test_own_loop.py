"""anyrank.Run's contract, on one process. tests/ranks has the rest."""

import itertools
import json
import math
import signal
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import anyrank as api
from common.distributed.signals import stop_request
from tests.support.commands import anyrank
from tests.support.runs import assert_identical, lines_of, saved_steps, status_of, tensors_of
from tests.support.scripts import X, fit, loop, network, start, tracked


@pytest.mark.parametrize("wrap", [iter, tqdm, lambda steps: (step for _, step in enumerate(steps))])
def test_a_break_finishes_and_saves_but_an_exception_does_not(wrap, tmp_path, ends):
    def train(folder, fails):
        with start(tmp_path / folder, 9) as run:
            model, optimizer = tracked(run)
            try:
                for step in wrap(run.steps(X)):
                    fit(step, model)
                    if step.index == 2 and fails:
                        raise KeyError
                    optimizer.step()
                    if step.index == 2:
                        break
            except KeyError:
                pass

    for _ in range(2):
        train("left", fails=False)
        assert (saved_steps(tmp_path / "left"), status_of(tmp_path / "left")["state"]) == (
            [3],
            "finished",
        )
    assert "left in step 3, and not by a break" in ends(1, lambda: train("failed", fails=True))
    assert not saved_steps(tmp_path / "failed")


def test_a_break_before_any_phase_counts_no_step_and_islice_is_a_break(tmp_path):
    with start(tmp_path / "top", 9, log_every=2) as run:
        model, optimizer = tracked(run)
        for step in run.steps(X):
            if step.index == 3:
                break
            fit(step, model)
            optimizer.step()
    assert [line["step"] for line in lines_of(tmp_path / "top")] == [2, 3]
    with start(tmp_path / "sliced", 9) as run:
        model, optimizer = tracked(run)
        for step in itertools.islice(run.steps(X), 3):
            fit(step, model)
            optimizer.step()
    assert_identical(tmp_path / "top", tmp_path / "sliced")


def by_epochs(folder, steps, inside=lambda step: False, after=lambda epoch: False):
    seen = {}
    with start(folder, steps, save_every=1, keep_checkpoints=20) as run:
        model, optimizer = tracked(run)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        run.track(scheduler=scheduler)
        for epoch in run.epochs(X[:20], start=1):
            for step in epoch.steps():
                fit(step, model)
                optimizer.step()
                seen.setdefault(epoch, []).append(step.index)
                if inside(step):
                    break
            scheduler.step()
            if after(epoch):
                break
    return seen


@pytest.mark.parametrize("first_length", [2, 3])
def test_what_follows_an_epoch_is_saved_with_its_last_step(first_length, tmp_path):
    assert by_epochs(tmp_path / "straight", "3 epochs") == {1: [0, 1, 2], 2: [3, 4], 3: [5, 6, 7]}
    by_epochs(tmp_path / "resumed", first_length)
    assert by_epochs(tmp_path / "resumed", "3 epochs")[2] == [3, 4]
    assert_identical(tmp_path / "resumed", tmp_path / "straight")


def test_only_a_break_from_the_loop_over_epochs_finishes(tmp_path, ends):
    by_epochs(tmp_path / "outer", 9, after=lambda epoch: epoch == 2)
    assert status_of(tmp_path / "outer")["state"] == "finished"
    assert saved_steps(tmp_path / "outer")[-1] == 5
    output = ends(1, lambda: by_epochs(tmp_path / "inner", 9, inside=lambda step: step.index == 1))
    assert "epoch 1 did not run to its end" in output
    assert "ZeroDivision" in ends(
        1, lambda: by_epochs(tmp_path / "error", 9, after=lambda _: 1 / 0)
    )
    assert (saved_steps(tmp_path / "inner"), saved_steps(tmp_path / "error")) == ([1], [1, 2])


def leaves_early(step, model, optimizer):
    for x in step.micro_batches():
        step.backward(model(x).sum())
        break


def updates_inside(step, model, optimizer):
    for x in step.micro_batches():
        step.backward(model(x).sum())
        optimizer.step()


def plain_backward(step, model, optimizer):
    for x in step.micro_batches():
        model(x).sum().backward()
    print(step.loss)


@pytest.mark.parametrize(
    ("body", "precision", "message"),
    [
        (leaves_early, "fp32", "was left early"),
        (updates_inside, "fp32", "optimizer.step() was called before"),
        (plain_backward, "fp16", "would miss the loss scale"),
        (plain_backward, "bf16", "step.loss is known only"),
        (lambda step, model, _: step.backward(model(X).sum()), "fp32", "belong inside the loop"),
        (lambda *_: 1 / 0, "fp32", "ZeroDivisionError"),
    ],
)
def test_a_misused_step_says_so_and_saves_nothing(body, precision, message, run_dir, ends):
    def train():
        with start(run_dir, precision=precision, save_every=1) as run:
            parts = tracked(run)
            for step in run.steps(X):
                body(step, *parts)

    assert message in ends(1, train)
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([], "failed")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda run: run.track(rate=0.1), "rate is a float, which has no state_dict"),
        (lambda run: run.track(notes={"a": [object()]}), "notes/a/0 is a object"),
        (
            lambda run: run.track(o=torch.optim.SGD(network().parameters())),
            "o holds 4 parameter(s)",
        ),
        (lambda run: run.steps(X), "Nothing is tracked"),
        (lambda run: run.steps(DataLoader(X, 5)), "batch size is 5"),
        (
            lambda run: (tracked(run), run.steps(DataLoader(X, 2, sampler=[]))),
            "list gives no batch",
        ),
        (lambda run: run.steps(iter(X)), "cannot be read by index"),
    ],
)
def test_what_cannot_work_is_refused_before_training(body, message, run_dir, ends):
    assert message in ends(2, lambda: body(start(run_dir)))
    assert not run_dir.exists()


def test_a_signal_saves_between_steps_and_exits(run_dir, tmp_path, ends, monkeypatch):
    monkeypatch.setattr(stop_request, "_reason", None)

    def each(step, parts):
        if step.index == 1:
            signal.raise_signal(signal.SIGUSR1)

    assert "Stopped and saved at step 2" in ends(75, lambda: loop(run_dir, each=each))
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    stop_request._reason = None
    loop(run_dir)
    loop(tmp_path / "straight")
    assert_identical(run_dir, tmp_path / "straight")


def test_flags_lie_over_keywords_and_a_sweep_gets_a_folder_each(own_folder, monkeypatch, ends):
    def folder(*arguments, flags="", **keywords):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        monkeypatch.setenv("ANYRANK_FLAGS", flags)
        with api.Run(**keywords) as run:
            return run.folder.name, run.settings.steps

    name, _ = folder(steps=5)
    assert name.startswith("train-")
    assert folder(steps=6, flags="--steps 7 --save-every 2") == (name, 7)
    others = folder("--lr", "1"), folder("--lr", "2"), folder(batch=32), folder(flags="--seed 1")
    assert len({name, *(other for other, _ in others)}) == 5
    assert "Did you mean batch?" in ends(2, lambda: folder(btach=2))
    assert json.loads(ends(0, lambda: folder(flags="--dry-run", seed=3)))["config"]["seed"] == 3


def test_evaluation_counts_every_token_once_and_chooses_the_best(run_dir, capsys):
    errors = [3, 1, math.nan, 2, math.inf, 4, 0]

    def train():
        with start(run_dir, 7, keep_checkpoints=1, scores={"patience": 2}) as run:
            model, optimizer = tracked(run)

            def measure(rows):
                assert not (model.training or torch.is_grad_enabled())
                return {
                    "row": rows.repeat_interleave(rows),
                    "error": rows * 0.0 + errors[step.index],
                }

            for step in run.steps(X):
                fit(step, model)
                optimizer.step()
                assert run.evaluate(range(5), measure, best="error")["row"] == 30 / 10
            run.restore("best")
        return model

    for _ in range(2):
        model = train()
        assert saved_steps(run_dir) == [2, 6]
    assert "early stop: val/error" in status_of(run_dir)["reason"]
    assert "Warning: A score is not finite" in capsys.readouterr().err
    assert model.training
    assert torch.equal(model[0].weight, tensors_of(run_dir, 2)["model.0.weight"])
    for file in ("metrics.jsonl", "scores.jsonl"):
        for line in (run_dir / file).read_text().splitlines():
            json.loads(line, parse_constant=pytest.fail)
    assert [line["val/error"] for line in lines_of(run_dir)] == [3, 1, None, 2, None, 4]
    anyrank("report", run_dir, "--out", run_dir / "report.html")
    assert "val/error 1 at step 2" in (run_dir / "report.html").read_text()


@pytest.mark.parametrize(
    ("measure", "message"),
    [(lambda x: {"a": x.mean()}, "a mean of means"), (lambda x: {"a": x}, "followed by an update")],
)
def test_an_evaluation_that_would_mislead_is_an_error(measure, message, run_dir, ends):
    def train():
        with start(run_dir) as run:
            model, _ = tracked(run)
            for step in run.steps(X):
                run.evaluate(X, measure, best="a")
                fit(step, model)

    assert message in ends(1, train)


def test_fine_tuning_and_the_commands_serve_a_script(run_dir, tmp_path):
    trained = loop(run_dir)["model"]
    with start(tmp_path / "tuned", init_from=run_dir) as run:
        assert torch.equal(tracked(run)[0][0].weight, trained[0].weight)
    assert "finished" in anyrank("status", run_dir).output
    assert "find_model" in anyrank("sample", run_dir, status=2).output
    anyrank("export", run_dir, "--out", tmp_path / "out")
    exported = api.find_model(tmp_path / "out")
    assert exported.parts == ("model",)
    assert torch.equal(exported.load("model", network())[0].weight, trained[0].weight)
    with pytest.raises(api.MissingPart):
        exported.load("modle", network())
