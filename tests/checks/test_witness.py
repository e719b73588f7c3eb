import json
import secrets

import pytest
import torch

from common.checks.variables import digests_of
from common.checks.witness import Witness, _difference
from tests.resumes import resume_often
from tests.support.runs import assert_identical, lines_of, saved_steps, status_of
from tests.support.scripts import X, start, tracked

CHECKED = "The resume is checked"


def train(run_dir, stop=None, data=X, factor=1.0, draws=0, plainly=False, top=bool, **settings):
    with start(run_dir, 6, **settings) as run:
        model, optimizer = tracked(run)
        for step in run.steps(data):
            top(step)
            for x in step.micro_batches():
                loss = (model(x + torch.randn(draws + 1, 4)[-1]) * factor).square().mean()
                loss.backward() if plainly else step.backward(loss)
            optimizer.step()
            if step.index + 1 == stop:
                (run_dir / "stop-requested").touch()


class Shifted(torch.utils.data.Dataset):
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.shift


@pytest.mark.parametrize("plainly", [False, True])
def test_a_stop_leaves_a_witness_and_no_other_trace(plainly, tmp_path, ends, capsys):
    train(tmp_path / "straight", plainly=plainly)
    ends(75, lambda: train(tmp_path / "stopped", 3, plainly=plainly))
    assert (status_of(tmp_path / "stopped")["step"], len(lines_of(tmp_path / "stopped"))) == (3, 3)
    train(tmp_path / "stopped", plainly=plainly)
    assert CHECKED in capsys.readouterr().out
    assert_identical(tmp_path / "stopped", tmp_path / "straight")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"factor": 1.001}, "its result is not. The first micro-batch's loss is"),
        ({"factor": 1.01, "plainly": True}, "The first micro-batch's gradient's norm is"),
        ({"factor": 2.0}, "These variables differ too: factor"),
        ({"draws": 4}, "it draws other random numbers"),
        ({"data": Shifted(1)}, "its data is other"),
    ],
)
def test_a_difference_stops_until_it_is_accepted(change, words, run_dir, ends, monkeypatch):
    monkeypatch.setattr("common.engine.start.Start._probe_data", lambda *_: None)
    ends(75, lambda: train(run_dir, 3, Shifted(0), plainly="plainly" in change))
    for _ in range(2):
        output = ends(1, lambda: train(run_dir, **{"data": Shifted(0)} | change))
        assert words in output
        assert "--set accept_difference=3" in output
        assert saved_steps(run_dir) == [3]
    train(run_dir, accept_difference=3, **{"data": Shifted(0)} | change)
    assert lines_of(run_dir, "attempts.jsonl")[-1]["changes"] == {"accept_difference": [0, 3]}


def test_other_data_is_refused_until_it_is_accepted(run_dir, ends):
    ends(75, lambda: train(run_dir, 3))
    assert "accept_difference=3" in ends(2, lambda: train(run_dir, data=X + 1))
    train(run_dir, data=X + 1, accept_difference=3)
    assert saved_steps(run_dir) == [3, 6]


def test_data_that_differs_by_rounding_raises_no_alarm(run_dir, ends):
    ends(75, lambda: train(run_dir, 3, deterministic=True))
    train(run_dir, data=X * (1 + 1e-5), deterministic=True)
    assert saved_steps(run_dir) == [3, 6]


@pytest.mark.parametrize("edit", ["setting", "code"])
def test_a_change_on_purpose_is_only_announced(edit, run_dir, ends, capsys, monkeypatch):
    code = {"the script": "old"}
    monkeypatch.setattr("common.training.run.digests_of_code", code.copy)
    ends(75, lambda: train(run_dir, 3))
    code["the script"] = "new" if edit == "code" else "old"
    train(run_dir, factor=2.0, **{"precision": "bf16"} if edit == "setting" else {})
    named = "the script" if edit == "code" else "precision"
    assert f"Training goes on, since you changed {named}." in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["", "{", '{"3": 4}'])
def test_without_a_witness_the_resume_says_so(damage, run_dir, ends, capsys):
    ends(75, lambda: train(run_dir, 3))
    (run_dir / "witnesses.json").write_text(damage)
    train(run_dir, factor=2.0)
    assert "This resume is unchecked" in capsys.readouterr().out


def test_a_stop_does_not_wait_for_a_slow_step(run_dir, ends, monkeypatch):
    monkeypatch.setattr("common.checks.witness._MOST_SECONDS", 0)
    begun = []
    ends(75, lambda: train(run_dir, 3, top=lambda step: begun.append(step.index)))
    assert begun == [0, 1, 2]


def test_only_kept_checkpoints_keep_a_witness_and_none_outlives_its_history(run_dir, capsys):
    train(run_dir, save_every=1, keep_checkpoints=3)
    steps = [w["step"] for w in json.loads((run_dir / "witnesses.json").read_text()).values()]
    assert steps[-2:] == [4, 5]
    assert steps[0] > 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYRANK_FLAGS", "--checkpoint 4")
        patch.setattr("common.checks.witness.Witnesses.write", lambda *_: None)
        train(run_dir, factor=2.0, accept_difference=4)
        patch.setenv("ANYRANK_FLAGS", "--checkpoint 5")
        train(run_dir, factor=2.0)
    assert "step 5 has no witness" in capsys.readouterr().out


def test_items_that_are_random_without_a_seed_raise_no_alarm(run_dir, ends, capsys):
    class Unseeded(Shifted):
        def __getitem__(self, index):
            return X[index] + secrets.randbelow(10**6) / 10**6

    ends(75, lambda: train(run_dir, 3, Unseeded(0)))
    train(run_dir, data=Unseeded(0))
    assert "an item differs each time that it is read" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "tolerance", "expected"),
    [
        ({"loss": 1 + 1e-7}, 0, "model"),
        ({"loss": 1.01}, 0.02, None),
        ({"loss": 1.1}, 0.02, "model"),
        ({"data": "other", "noise": "other"}, 0, None),
        ({"data": "other", "loss": 1.001, "mass": 9.001}, 0.02, None),
        ({"device": "cuda", "loss": 5, "noise": "other"}, 0.02, None),
        ({"device": "cuda", "data": "other", "mass": 8}, 0.02, "data"),
        ({"is_compiled": True, "loss": 5, "noise": "other"}, 0.02, None),
    ],
)
def test_what_counts_as_a_difference(change, tolerance, expected):
    same = {"step": 1, "data": "d", "mass": 9, "loss": 1, "is_norm": False, "noise": "n"}
    same |= {"device": "cpu", "kernels": "", "threads": 1, "is_compiled": False, "variables": {}}
    assert _difference(Witness(**same), Witness(**same | change), tolerance, 0) == expected


@pytest.mark.ranks
def test_a_bundled_trainer_raises_no_alarm(tmp_path):
    """The short form of `make resumes`."""
    tally = resume_often("biggan", 3, 0, tmp_path)
    assert tally["checked"] + tally["announced"] == 3


def test_a_lazy_mapping_among_the_variables_is_not_loaded():
    class Lazy(dict):
        def values(self):
            raise ImportError

        __iter__ = __len__ = values

    assert digests_of({"names": Lazy(a=1)}) == digests_of({"names": {"a": 1}})
