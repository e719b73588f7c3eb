"""Gradient norms, spikes, times, the names of samples, and steps that are left out."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import anyrank
from common.diagnostics.real_pictures import save_sheet
from common.monitoring.timing import RankTimes, slowest
from common.runs.replay import MicroResult, worst_first
from common.settings.run import RunSettings
from common.state.loss_history import Level
from launch.commands.report.story import failures
from tests.support.runs import assert_identical, lines_of, saved_steps, tensors_of
from tests.support.scripts import X, fit, loop, start, tracked


def test_the_norm_and_the_clipping_are_torchs(tmp_path):
    norms = {}
    for name in ("ours", "torchs"):
        with start(tmp_path / name) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                fit(step, model)
                if name == "ours":
                    norm = step.clip_grad_norm(0.1)
                else:
                    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                norms.setdefault(name, []).append(float(norm))
                optimizer.step()
    assert_identical(tmp_path / "ours", tmp_path / "torchs")
    assert [line["grad_norm"] for line in lines_of(tmp_path / "ours")] == norms["torchs"]
    assert norms["ours"] == norms["torchs"] and min(norms["ours"]) > 0.1


def test_a_scripts_own_grad_norm_is_not_mixed_with_ours(run_dir):
    loop(run_dir, each=lambda step, _: step.log("grad_norm", 7))
    assert {line["grad_norm"] for line in lines_of(run_dir)} == {7}


def test_a_spike_is_noted_at_its_own_step_also_across_a_resume(run_dir):
    for steps in (11, 30):
        with start(run_dir, steps, log_every=50) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                for x in step.micro_batches():
                    factor = {12: 50, 20: math.nan}.get(step.index + 1, 1)
                    step.backward(factor * (model(x) - x).square().mean())
                optimizer.step()
    found = [(s["step"], s["name"]) for s in lines_of(run_dir, "spikes.jsonl")]
    assert found == [(12, "grad_norm"), (12, "loss"), (20, "loss of the step")]


def test_noise_and_a_falling_loss_are_no_spikes():
    source, level = random.Random(0), Level()
    values = (5 * 0.999**n * source.lognormvariate(0, 0.15) for n in range(5000))
    assert not [value for value in values if level.observe("loss", value) is not None]


def test_the_parts_of_the_time_are_logged_for_every_step(run_dir):
    loop(run_dir, 25, log_every=5)
    lines = lines_of(run_dir, "timing.jsonl")
    assert [(line["step"], line["steps"]) for line in lines] == [(10, 10), (20, 10), (25, 5)]
    assert all(line["computing"] > 0 and line["data"] > 0 for line in lines)
    assert [line["saving"] > 0 for line in lines] == [False, False, True]


@pytest.mark.parametrize(
    ("ranks", "slow"),
    [
        ([(1.0, 1), (1.1, 1), (1.0, 1)], 1),
        ([(1.0, 1), (1.02, 1), (1.0, 1)], None),
        ([(2.0, 2), (1.0, 1), (1.0, 1)], None),
        ([(2.5, 2), (1.0, 1), (1.0, 1)], 0),
        ([(2.0, 2), (1.5, 1), (1.0, 1)], None),
        ([(1.0, 1), (0.01, 0)], None),
    ],
)
def test_more_micro_batches_do_not_make_a_rank_slow(ranks, slow):
    found = slowest([RankTimes({}, [0.99 * t, t, 1.01 * t], count) for t, count in ranks])
    assert (found and found[0]) == slow


def test_the_worst_micro_batch_may_stand_out_by_loss_or_by_norm():
    values = [(1, 1), (1.1, 9), (30, 1), (math.nan, math.nan), (0.9, 1.1), (1, 1)]
    results = [MicroResult(index=n, loss=a, norm=b) for n, (a, b) in enumerate(values)]
    assert [result.index for result in worst_first(results)][:3] == [3, 2, 1]


def test_samples_are_named_by_the_paths_that_a_dataset_keeps():
    class Folder(torch.utils.data.Dataset):
        def __init__(self, samples):
            self.captions, self.samples = ["A cat. It sits.", "No 1.5"], samples

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

    parts = Folder([("a/0.jpg", 0), ("a/1.jpg", 1)]), Folder([Path("b0"), Path("b1")]), X
    data = anyrank.TorchData(Subset(ConcatDataset(parts), [3, 0, 9]))
    assert data.sample_names(np.arange(3), None) == ["b1 (item 1)", "a/0.jpg (item 0)", "item 5"]


def test_a_step_that_is_left_out_changes_nothing_and_moves_no_data(tmp_path):
    seen = {}
    for name, skipped in (("all", []), ("some", "2,4-5")):
        with start(tmp_path / name, 6, skip_steps=skipped, save_every=1, keep_checkpoints=9) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                for x in step.micro_batches():
                    seen.setdefault(name, {})[step.index + 1] = x.tolist()
                    step.backward(model(x).square().mean())
                step.log("own", step.loss + step.clip_grad_norm(1))
                optimizer.step()
    assert seen["some"] == {step: seen["all"][step] for step in (1, 3, 6)}
    before, after = (tensors_of(tmp_path / "some", step) for step in (3, 5))
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert lines_of(tmp_path / "some")[-1]["skipped_updates"] == 3


def test_a_checkpoint_with_a_logged_nan_opens(run_dir):
    flags = {"skip_steps": 2, "log_every": 9, "save_every": 1}
    loop(run_dir, 3, each=lambda step, _: step.log("own", step.loss), **flags)
    assert anyrank.find_model(run_dir, "2").step == 2


def test_a_step_that_the_checkpoint_has_had_cannot_be_left_out(train, run_dir):
    train("--steps=4", "--save-every=1")
    assert "--checkpoint" in train("--steps=6", "--set=skip_steps=3-5", status=2)
    assert "120,300-310" in train("--steps=6", "--set=skip_steps=5-3", status=2)
    assert "skip_steps: [] -> " in train("--steps=6", "--set=skip_steps=3", "--checkpoint=2")
    train("--steps=8", "--set=skip_steps=3,7")
    assert (saved_steps(run_dir)[-1], lines_of(run_dir)[-1]["skipped_updates"]) == (8, 4)


def test_a_change_that_the_checkpoint_lacks_is_not_dropped_in_silence(train):
    train("--steps=4", "--save-every=2")
    assert "give it again" not in train("--steps=6", "--checkpoint=2", "--set=skip_steps=4")
    assert "give it again" not in train("--steps=7", "--set=keep_checkpoints=9")
    assert 'skip_steps was changed to ["4"] after this' in train("--steps=6", "--checkpoint=2")
    assert "give it again" not in train("--steps=6", "--checkpoint=2")


def test_default_spot_checks_meet_every_lazy_phase():
    assert all(math.gcd(RunSettings().spot_check_every, lazy) == 1 for lazy in range(2, 65))


def test_real_pictures_keep_their_transparency(tmp_path):
    premultiplied = torch.tensor([51, 0, 0, 51], dtype=torch.uint8).view(1, 4, 1, 1)
    save_sheet([premultiplied.expand(1, 4, 8, 12)], tmp_path / "real.png")
    with Image.open(tmp_path / "real.png") as sheet:
        assert (sheet.size, sheet.getpixel((0, 0))) == ((12, 8), (255, 0, 0, 51))


def test_going_back_is_not_counted_as_steps_lost_to_a_failure():
    killed = {"state": "running", "step": 17, "saved_step": 15}
    attempts = [{"step": 0}, {"step": 10, "previous": killed}]
    (failure,) = failures(attempts, {"state": "finished", "step": 20, "saved_step": 20})
    assert failure.steps_lost == 2
