"""Healthy state is never thrown away, and no other is saved."""

import errno
import json
import math
import os
import re
import shutil
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from common.distributed.signals import stop_request
from common.engine import checkpointer
from common.files import building, remove_partials
from common.runs import checkpoint_writer
from common.runs.folder import RunFolder
from launch.template import MyTrainer
from tests.support.commands import anyrank
from tests.support.runs import (
    assert_identical,
    checkpoint,
    flip_bit,
    lines_of,
    saved_steps,
    status_of,
    tensors_of,
)
from tests.support.scripts import X, fit, loop, network, start, tracked
from tests.support.toy import Toy

SCORED = ["--set=scores.every=1", "--set=errors=[5,1,4,4,4,4,4,4]", "--set=keep_checkpoints=2"]


def scaled_by(factor):
    class Scaled(Toy):
        def misbehave(self):
            return factor(self.index + 1)

    return Scaled


def test_a_gradient_whose_square_overflows_is_skipped(train, run_dir):
    output = train(trainer=scaled_by(lambda step: 1e26 if step == 3 else 1))
    assert "Not finite at step 3: the gradient's square" in output
    assert all(tensor.isfinite().all() for tensor in tensors_of(run_dir).values())


@pytest.mark.parametrize("victim", ["moment", "buffer", "helper"])
def test_no_kind_of_state_is_saved_once_it_is_not_finite(victim, run_dir, capsys):
    def build(model):
        model.register_buffer("mask", torch.tensor(-torch.inf))
        model.register_buffer("statistic", torch.zeros(2))
        return {"notes": {"mean": torch.zeros(2)}}

    def each(step, parts):
        moment = parts["optimizer"].state[parts["model"][0].bias]["exp_avg_sq"]
        tensors = {"buffer": parts["model"].statistic, "helper": parts["notes"]["mean"]}
        if step.index == 2:
            tensors.get(victim, moment)[0] = torch.inf

    with pytest.raises(SystemExit, match="1"):
        loop(run_dir, 9, build, each, save_every=1, keep_checkpoints=1)
    assert "is no longer finite" in capsys.readouterr().err
    assert saved_steps(run_dir) == [2]


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (1.0, math.nan),
        (1.0, -math.inf),
        (math.inf, math.nan),
        ([1.0], [1.0, math.nan]),
        ({"a": (0.0,)}, {"a": (math.nan,)}),
        (np.float32(1), np.float32("nan")),
        (np.ones(2), np.array([1, np.inf])),
        (torch.tensor(math.inf), torch.tensor(math.nan)),
    ],
    ids=str,
)
def test_nor_is_a_number_that_is_no_tensor(first, then, run_dir, ends):
    def each(step, parts):
        if step.index == 2:
            parts["notes"]["x"] = then

    build = lambda _: {"notes": {"x": first}}  # noqa: E731
    output = ends(1, lambda: loop(run_dir, 9, build, each, save_every=1, keep_checkpoints=1))
    assert re.search(r"notes\.x\S* is no longer finite", output)
    assert saved_steps(run_dir) == [2]


def test_an_infinity_that_the_code_began_with_is_saved_also_after_a_resume(run_dir):
    def build(model):
        optimizer = torch.optim.Adam(model.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "plateau": plateau, "notes": {"best": math.inf}}

    def each(step, parts):
        step.log("undefined", math.nan)
        parts["notes"]["best"] = 1.0 if step.index == 1 else math.inf

    for steps in (2, 4):
        loop(run_dir, steps, build, each, save_every=1, log_every=9)
    assert saved_steps(run_dir) == [1, 2, 3, 4]
    assert all(RunFolder(run_dir).checkpoints.choose(step) for step in "1234")


@pytest.mark.parametrize("first_length", [13, 30])
def test_the_last_checkpoint_before_a_divergence_is_kept(first_length, train, run_dir):
    climbing = scaled_by(lambda step: 10.0 ** min(max(0, step - 10), 13))
    flags = ["--save-every=2", "--set=keep_checkpoints=2", "--set=lr=0"]
    output = "".join(train("--steps", n, *flags, trainer=climbing) for n in (first_length, 30))
    assert output.count("Diverging: the loss of phase main") == 1
    assert "from step 10 or before" in output
    assert saved_steps(run_dir) == [8, 10, 28, 30]


def test_a_preview_that_fails_does_not_end_the_run(train, run_dir, tmp_path):
    class Clumsy(Toy):
        def preview(self, path):
            self.body.eval()
            torch.empty(2**60, dtype=torch.uint8)

    assert train("--set=preview_every=2", trainer=Clumsy).count("A preview failed") == 1
    train(run_dir=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm")


@pytest.mark.parametrize("swaps", [False, True])
def test_a_scripts_preview_is_forgiven_unless_it_leaves_other_weights(swaps, run_dir):
    def train():
        with start(run_dir) as run:
            model = network()
            run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
            for step in run.steps(X):
                with run.previewing():
                    model[0].bias.data += swaps and step.index == 3
                    raise MemoryError
                fit(step, model)
                optimizer.step()

    with pytest.raises(SystemExit) if swaps else nullcontext():
        train()
    assert saved_steps(run_dir) == ([] if swaps else [4])


class Killing(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index == 24:
            os.kill(os.getpid(), signal.SIGKILL)
        return X[index]


def test_a_killed_reader_costs_no_step(run_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_OUTCOME_FILE", str(outcome := tmp_path / "outcome.json"))
    with pytest.raises(SystemExit), start(run_dir, data={"workers": 1}) as run:
        model = network()
        run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        for step in run.steps(torch.utils.data.DataLoader(Killing(), 2, num_workers=1)):
            fit(step, model)
            optimizer.step()
    assert (saved_steps(run_dir), json.loads(outcome.read_text())["retry"]) == ([3], True)


EARLY = {
    "nothing": lambda parts: None,
    "a weight": lambda parts: parts["model"][1].bias.detach().add_(1),
    "a weight's data": lambda parts: parts["model"][1].bias.data.add_(1),
    "a statistic": lambda parts: parts["model"](X),
    "a rate": lambda parts: parts["optimizer"].param_groups[0].update(lr=torch.rand(()).item()),
    "a counter": lambda parts: parts["notes"].update(n=parts["notes"]["n"] + 1),
}


@pytest.mark.parametrize("changed", [*EARLY, "after an update"])
def test_an_error_saves_the_step_before_only_if_nothing_has_changed(changed, tmp_path):
    def train(folder, steps):
        with start(tmp_path / folder, steps, log_every=9) as run:
            model = torch.nn.Sequential(network(), torch.nn.BatchNorm1d(4))
            optimizer = torch.optim.Adam(model.parameters())
            run.track(**(parts := {"model": model, "optimizer": optimizer, "notes": {"n": 0}}))
            for step in run.steps(X):
                step.log("index", step.index)
                EARLY.get(changed, id)(parts)
                for x in step.micro_batches():
                    step.backward(model(x).square().mean())
                    assert (
                        changed not in EARLY
                        or (step.index, step.micro.index) != (3, 2)
                        or steps < 9
                    )
                optimizer.step()
                assert step.index < 3 or steps < 9

    with pytest.raises(SystemExit):
        train("failed", 9)
    assert saved_steps(tmp_path / "failed") == ([3] if changed == "nothing" else [])
    for folder in ("failed", "calm"):
        train(folder, 5)
    assert_identical(tmp_path / "failed", tmp_path / "calm")
    assert lines_of(tmp_path / "failed")[-1]["index"] == 2


UNCOUNTED = {
    "a weight": lambda model, optimizer, notes: model[0].weight.data.mul_(0.5),
    "signs": lambda model, optimizer, notes: model[0].weight.data.neg_(),
    "through NumPy": lambda model, optimizer, notes: model[0].bias.detach().numpy().__iadd__(1),
    "assigned": lambda model, optimizer, notes: setattr(model[0].bias, "data", model[0].bias + 1),
    "a moment": lambda model, optimizer, _: optimizer.state[model[0].bias]["exp_avg"].data.mul_(2),
    "a helper": lambda model, optimizer, notes: notes["average"].data.add_(1),
    "a large one's last": lambda model, optimizer, notes: notes["large"].data[-1:].add_(1),
    "a transposed one": lambda model, optimizer, notes: notes["turned"].data.add_(1),
}


@pytest.mark.parametrize("in_the_phase", [False, True])
@pytest.mark.parametrize("edit", UNCOUNTED)
def test_a_write_that_torch_does_not_count_is_never_saved_by_half(edit, in_the_phase, tmp_path):
    def train(folder, fails):
        with start(tmp_path / folder, 8, save_every=2) as run:
            model, optimizer = tracked(run)
            shapes = {"average": torch.zeros(3), "large": torch.zeros(300_000)}
            run.track(notes=(notes := shapes | {"turned": torch.zeros(2, 3).T}))
            for step in run.steps(X):
                if step.index == 5 and not in_the_phase:
                    UNCOUNTED[edit](model, optimizer, notes)
                for x in step.micro_batches():
                    if (step.index, step.micro.index, in_the_phase, fails) == (5, 0, True, True):
                        UNCOUNTED[edit](model, optimizer, notes)
                    step.backward(model(x).square().mean())
                    assert not (fails and step.index == 5)
                optimizer.step()

    with pytest.raises(SystemExit):
        train("failed", fails=True)
    assert saved_steps(tmp_path / "failed") == [2, 4]
    for folder in ("failed", "calm"):
        train(folder, fails=False)
    assert_identical(tmp_path / "failed", tmp_path / "calm")


@pytest.mark.parametrize("moment", ["in the first deletion", "after the tidying"])
def test_tidying_never_lets_a_live_writer_publish_an_emptied_folder(moment, tmp_path, monkeypatch):
    unlink, target = os.unlink, tmp_path / "step-1"
    folder = (writer := building(target)).__enter__()
    for name in "abc":
        (folder / name).touch()

    def publish():
        with pytest.raises(FileNotFoundError):
            folder.rename(target)

    def unlink_and_publish(*arguments, **options):
        unlink(*arguments, **options)
        publish()

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_and_publish if "first" in moment else unlink)
        assert remove_partials(tmp_path, only_abandoned=False) == 1
    with pytest.raises(FileNotFoundError):
        writer.__exit__(None, None, None)
    assert not list(tmp_path.iterdir())


def test_pruning_spares_a_scripts_own_files_among_the_frozen_ones(run_dir):
    (run_dir / "frozen").mkdir(parents=True)
    (own := run_dir / "frozen" / "encoder.safetensors").write_text("mine")
    loop(run_dir, save_every=1)
    assert own.read_text() == "mine"


@pytest.mark.parametrize(("room", "kept"), [(3, [2, 7, 8]), (2, [2, 3])])
def test_old_checkpoints_make_room_but_not_the_best_or_the_last(
    room, kept, train, run_dir, monkeypatch
):
    write = checkpoint_writer.write_checkpoint

    def on_a_small_disk(*arguments):
        if len(saved_steps(run_dir)) >= room:
            raise OSError("I/O error: No space left on device (os error 28)")
        write(*arguments)

    monkeypatch.setattr(checkpoint_writer, "write_checkpoint", on_a_small_disk)
    flags = [*SCORED, "--set=keep_checkpoints=5", "--set=disk_patience=0"]
    assert train(*flags, status=0 if room == 3 else 1).count("old checkpoints make room") == 1
    assert saved_steps(run_dir) == kept


def test_a_partial_save_is_cleared_before_anything_is_written(train, run_dir, monkeypatch):
    train("--steps", 2)
    (partial := run_dir / "checkpoints" / ".partial-1").mkdir()
    mkdir = os.mkdir

    def on_a_full_disk(path, *rest, **more):
        if partial.exists() and not os.path.exists(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        mkdir(path, *rest, **more)

    monkeypatch.setattr(os, "mkdir", on_a_full_disk)
    assert "Finished at step 4" in train("--steps", 4)


def test_a_run_that_lost_its_checkpoints_is_refused(train, run_dir):
    train("--save-every=4")
    shutil.rmtree(checkpoint(run_dir))
    assert "step 8 is gone" in train("--steps", 6)
    assert len(lines_of(run_dir / "checkpoints" / "set-aside-1")) == 8
    shutil.rmtree(run_dir / "checkpoints")
    assert "The run saved step 6" in train(status=2)
    assert len(lines_of(run_dir)) == 6


def test_the_best_is_known_from_the_checkpoints(train, run_dir):
    train("--steps", 4, *SCORED)
    (run_dir / "scores.jsonl").write_text("")
    train("--steps", 8)
    assert saved_steps(run_dir) == [2, 7, 8]


@pytest.mark.parametrize("name", ["attempts", "metrics", "scores"])
def test_a_wrong_character_costs_only_its_line(name, train, run_dir, tmp_path):
    for steps in (2, 3):
        train("--steps", steps, *SCORED)
    lines = (run_dir / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    wrongs = [
        (b'"step": ', b'"step":9'),
        (b'"step"', b'"stxp"'),
        (b"{", b"\xff"),
        (b'"job', b'"jxb'),
    ]
    wrongs += [(b'"step": ', b'"step":"'), (b'"agents": []', b'"agents": 11')]
    for number, (right, wrong) in enumerate(wrongs):
        copy = shutil.copytree(run_dir, tmp_path / str(number))
        damaged = [*lines[:1], lines[1].replace(right, wrong, 1), *lines[2:]]
        (copy / f"{name}.jsonl").write_bytes(b"".join(damaged))
        train("--steps", 4, run_dir=copy)
        assert {lines[0], *lines[2:]} <= {*(copy / f"{name}.jsonl").read_bytes().splitlines(True)}
        assert status_of(copy)["attempt"] == 3
        anyrank("report", copy, "--out", copy / "report.html")


def test_after_going_back_the_advice_leaves_out_the_checkpoint(train, monkeypatch):
    train("--save-every=4")
    monkeypatch.setattr(stop_request, "_reason", "SIGTERM")
    assert "The same command without --checkpoint continues" in train("--checkpoint=4", status=75)


@pytest.mark.parametrize(("share", "seen"), [(0.99, [4, 8, 10]), (0, [4, 8])])
def test_interim_checkpoints_crowd_out_nothing(share, seen, train, run_dir, monkeypatch):
    monkeypatch.setattr(
        checkpointer.Checkpointer,
        "clocks",
        lambda self: [False, self.settings.save_share > 0, False],
    )

    class Halting(Toy):
        def step(self, step):
            super().step(step)
            assert step.index < 10

    flags = ["--save-every=4", "--set=keep_checkpoints=2", f"--set=save_share={share}"]
    train("--steps", 12, *flags, trainer=Halting, status=1)
    assert saved_steps(run_dir) == seen
    flip_bit(checkpoint(run_dir) / "head.safetensors")
    train("--steps", 12, *flags)
    assert saved_steps(run_dir) == [8, 12]


@pytest.mark.parametrize(("cost", "waited", "due"), [(1, 99, False), (1, 101, True), (0, 4, False)])
def test_an_interim_save_waits_until_it_costs_its_share(cost, waited, due, run_dir):
    with start(run_dir, save_share=0.01) as run:
        run.track(model=network())
        steps = run.steps(X)
        policy = run._loop.checkpointer
        policy.writer.cost, policy._last_of_any = cost, checkpointer.time.monotonic() - waited
        assert policy.clocks() == [False, due, False]
        for _ in steps:
            break


def test_a_failure_saves_the_tensor_that_an_attribute_is_now(train, run_dir):
    class Rebinding(MyTrainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.count = torch.zeros(1)

        def step(self, step):
            assert step.index < 3
            super().step(step)
            self.count = self.count + 1

    train("--steps=5", trainer=Rebinding, status=1)
    assert (saved_steps(run_dir), tensors_of(run_dir)["count.value"].item()) == ([3], 3)
