import json
import pkgutil

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from common.compile import modules
from launch.template import MyTrainer
from tests.support.runs import losses_of, tensors_of
from tests.support.scripts import X, network, start, tracked
from trainers import TRAINERS


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


def assert_compiling_changes_only_rounding(train, tmp_path, name, *flags):
    flags = ["--preset", "smoke", "--steps", 3, "--set", "scores.every=0", *flags]
    trainer, runs = (
        pkgutil.resolve_name(TRAINERS[name]),
        (tmp_path / "eager", tmp_path / "compiled"),
    )
    for run, switch in zip(runs, ("false", "true"), strict=True):
        train(*flags, "--set", f"compile={switch}", trainer=trainer, run_dir=run)
    assert counters["stats"]["unique_graphs"]
    assert not counters["graph_break"]
    assert tensors_of(runs[0]).keys() == tensors_of(runs[1]).keys()
    for eager, compiled in zip(*map(losses_of, runs), strict=True):
        assert compiled == pytest.approx(eager, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["biggan", "stylegan2", "audio2motion"])
@pytest.mark.long
def test_without_traceable_the_networks_are_compiled(name, train, tmp_path, monkeypatch):
    monkeypatch.setattr(pkgutil.resolve_name(TRAINERS[name]), "traceable", False)
    monkeypatch.setattr(modules, "BACKEND", "aot_eager")
    every_step = ["--set", "r1.interval=1", "--set", "path_length.interval=1"]
    assert_compiling_changes_only_rounding(train, tmp_path, name, *every_step * ("style" in name))


@pytest.mark.slow
def test_a_penalty_that_joins_later_takes_its_phase_out_of_compiling(train, tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "BACKEND", "aot_eager")

    class Lazy(MyTrainer):
        def step(self, step):
            step.optimize("main", self.penalized if step.index == 1 else self.loss, self.optimizer)

        def penalized(self, micro):
            x = micro.data.requires_grad_()
            (slope,) = torch.autograd.grad(self.model(x).square().sum(), x, create_graph=True)
            return slope.square().mean()

    for switch in ("false", "true"):
        train("--steps", 3, "--set", f"compile={switch}", trainer=Lazy, run_dir=tmp_path / switch)
    assert counters["stats"]["unique_graphs"]
    assert losses_of(tmp_path / "true")[0] == pytest.approx(losses_of(tmp_path / "false")[0], 1e-3)
    assert tensors_of(tmp_path / "true")["model.2.num_batches_tracked"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("penalized", [(), (0, 1, 2), (1,)], ids=["never", "always", "later"])
def test_a_scripts_modules_are_compiled_unless_it_has_a_penalty(penalized, tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "BACKEND", "aot_eager")
    for switch in (False, True):
        with start(tmp_path / str(switch), 3, compile=switch) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                for x in step.micro_batches():
                    loss = model(x.mul_(2).requires_grad_()).square().mean()
                    if step.index in penalized:
                        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                        loss = loss + 100 * slope.square().sum()
                    loss.backward()
                optimizer.step()
    assert bool(counters["stats"]["unique_graphs"]) == (0 not in penalized)
    assert not counters["graph_break"]
    torch.testing.assert_close(tensors_of(tmp_path / "True"), tensors_of(tmp_path / "False"))


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers, self.is_penalized = kind, network(), False
        if kind == "assigned":
            self.forward = lambda x: 2 * self.layers(x)

    def forward(self, x):
        y = self.layers(x.requires_grad_() if self.kind == "inside" else x)
        if self.kind == "inside" and self.is_penalized:
            return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]
        return y


def refusing_backend(graph, inputs):
    raise NotImplementedError("an odd layer")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["assigned", "inside", "func", "refused"])
def test_what_cannot_be_compiled_gives_the_eager_result(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "BACKEND", refusing_backend if kind == "refused" else "aot_eager")
    for switch in (False, True):
        with start(tmp_path / str(switch), 3, compile=switch) as run:
            model, optimizer = tracked(run, Odd(kind))
            for step in run.steps(X):
                model.is_penalized = step.index == 1
                for x in step.micro_batches():
                    loss = model(x).square().mean()
                    if kind == "func" and model.is_penalized:
                        loss = loss + torch.func.grad(lambda x, m: m(x).sum())(x, model).norm()
                    step.backward(loss)
                optimizer.step()
    torch.testing.assert_close(tensors_of(tmp_path / "True"), tensors_of(tmp_path / "False"))


def test_chosen_steps_are_traced_and_nothing_changes(train, run_dir, tmp_path):
    assert "step-00000003-rank-0.json" in train("--set", "profile.steps=3,5")
    traces = sorted((run_dir / "profiles").iterdir())
    assert [path.name for path in traces] == [f"step-0000000{n}-rank-0.json" for n in (3, 5)]
    names = {event.get("name") for event in json.loads(traces[0].read_text())["traceEvents"]}
    assert {"phase main", "phase penalty", "aten::addmm"} <= names
    train(run_dir=tmp_path / "plain")
    assert losses_of(run_dir) == losses_of(tmp_path / "plain")
