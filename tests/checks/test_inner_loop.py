"""What the catalogue of habits does not show: the values, and the words."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyrank
from launch.template import MyTrainer
from tests.support.runs import assert_identical, saved_steps
from tests.support.scripts import X, fit, network, start, tracked

IN_ORDER = anyrank.TorchData(X, shuffle=False)


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("updates", torch.tensor(0))

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        self.mask.data.add_(1)
        self.updates += 1
        return x


def trained(run_dir, how=None, steps=1, each=lambda step: None, **settings):
    with start(run_dir, steps, **settings) as run:
        centre = anyrank.merge_buffers(Centre(), how) if how else Centre()
        model, optimizer = tracked(run, nn.Sequential(centre, network()))
        for step in run.steps(IN_ORDER):
            each(step)
            fit(step, model)
            optimizer.step()
    return centre


@pytest.mark.parametrize(
    ("how", "size", "rows"), [("mean", 2, 8), ("first", 2, 2), (None, 8, 8)], ids=str
)
def test_a_buffer_moves_once_a_step(how, size, rows, run_dir):
    centre = trained(run_dir, how, micro_batch=size)
    torch.testing.assert_close(centre.centre.float(), 0.1 * X[:rows].mean(0))
    assert (centre.updates, centre.mask.tolist()) == (1, [1, -torch.inf])


def test_a_skipped_step_leaves_the_buffers_alone(run_dir):
    assert trained(run_dir, "mean", 3, skip_steps=["2"]).updates == 2


def test_the_stop_gives_the_line_to_add(run_dir, ends):
    output = ends(1, lambda: trained(run_dir))
    assert "change model.0.centre in different ways" in output
    assert 'anyrank.merge_buffers(model.get_submodule("0"), "mean")' in output
    assert not saved_steps(run_dir)


def test_a_collective_without_a_group_is_explained(run_dir, ends):
    def work():
        with start(run_dir) as run:
            tracked(run)
            for step in run.steps(X):
                for x in step.micro_batches():
                    dist.all_reduce(x)

    assert "step.backward_whole(embed, loss)" in ends(1, work)


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_buffer_too_large_to_copy_must_be_declared(is_declared, run_dir, ends, monkeypatch):
    monkeypatch.setattr("common.state.copies.MOST_BYTES", 16)
    if is_declared:
        assert trained(run_dir, "first", micro_batch=8).updates == 1
    else:
        centre = Centre()
        centre.forward = lambda x: x + centre.centre.add_(1).float()

        def work():
            with start(run_dir) as run:
                model, _ = tracked(run, nn.Sequential(centre, network()))
                for step in run.steps(X):
                    fit(step, model)

        assert "changes model.0.centre. That cannot be undone" in ends(1, work)


def test_a_parameter_written_through_data_later_on_is_found_at_a_spot_check(run_dir, ends):
    def work():
        with start(run_dir, 9, spot_check_every=6) as run:
            model, _ = tracked(run)
            for step in run.steps(X):
                for x in step.micro_batches():
                    model[0].bias.data += step.index > 3
                    step.backward(model(x).mean())

    assert "changes model.0.bias. Parameters may" in ends(1, work)


def test_a_failure_saves_the_step_before_with_its_attributes(tmp_path, ends):
    def work(folder, steps=5, fails_at=None):
        with start(tmp_path / folder, steps) as run:
            model, optimizer = tracked(run, nn.Sequential(Centre(), network()))
            anyrank.merge_buffers(model, "mean").fade = 1.0
            for step in run.steps(X):
                model.fade *= 0.5
                for x in step.micro_batches():
                    step.backward(model(x).square().mean() * model.fade)
                    assert (step.index, step.micro.index) != (fails_at, 1)
                optimizer.step()
        return model

    assert "resumes from step 3" in ends(1, lambda: work("failed", fails_at=3))
    assert work("failed").fade == work("straight").fade == 2**-5
    assert_identical(tmp_path / "failed", tmp_path / "straight")


def test_an_evaluation_leaves_no_trace_in_buffers(run_dir):
    with start(run_dir, 2) as run:
        model, _ = tracked(run, nn.Sequential(anyrank.merge_buffers(Centre(), "mean"), network()))
        for step in run.steps(X):
            fit(step, model)
            run.evaluate(X, lambda x: {"y": model(x)})
    assert model[0].updates == 2


class Counting(MyTrainer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.taken, self.source = 0, torch.Generator().manual_seed(0)

    def step(self, step):
        self.taken += 1
        self.optimizer.param_groups[0]["lr"] = (
            torch.rand((), generator=self.source).item() / self.taken
        )
        super().step(step)


def test_a_trainers_own_numbers_and_generators_are_restored(train, tmp_path):
    for folder, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        train(f"--steps={steps}", trainer=Counting, run_dir=tmp_path / folder)
    assert_identical(tmp_path / "resumed", tmp_path / "straight")


def test_only_two_merges_are_known():
    with pytest.raises(anyrank.Refusal, match='"mean" or "first"'):
        anyrank.merge_buffers(network(), "sum")
