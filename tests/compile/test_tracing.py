import os
import pkgutil
import shutil

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from anyrank import untraced
from common.compile import modules, traced_phases
from common.compile.traced_phases import PhaseTracer
from common.data.cache.cache import cache_root
from launch.template import MyTrainer
from tests.support.runs import assert_identical, losses_of, saved_steps, tensors_of
from trainers import TRAINERS

COMPILED = ("--set", "compile=true")


@pytest.fixture
def graphs(monkeypatch):
    """They run as they were recorded, without Inductor."""
    made = []
    monkeypatch.setattr(PhaseTracer, "compile", lambda _, graph, __: made.append(graph) or graph)
    return made


@pytest.fixture
def both_ways(train, tmp_path):
    def both_ways(trainer, *flags):
        train(*flags, trainer=trainer, run_dir=tmp_path / "eager")
        train(*flags, *COMPILED, trainer=trainer, run_dir=tmp_path / "traced")
        return tmp_path / "eager", tmp_path / "traced"

    return both_ways


def bundled(name):
    return pkgutil.resolve_name(TRAINERS[name])


def assert_same(eager, traced):
    assert_identical(eager, traced, but=["config.compile"])


def assert_close(eager, traced):
    assert tensors_of(eager).keys() == tensors_of(traced).keys()
    for expected, actual in zip(losses_of(eager), losses_of(traced), strict=True):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.long
def test_every_phase_is_one_graph_that_does_what_eager_code_does(name, both_ways, graphs):
    flags = ["--preset=smoke", "--steps=5", "--set=scores.every=0", "--set=log_every=1"]
    eager, traced = both_ways(bundled(name), *flags)
    phases = {key.split("/")[0] for line in losses_of(eager) for key in line if "/" in key}
    assert len(graphs) == len(phases) or (name == "stylenerf" and len(graphs) > len(phases))
    # ADA reads through wider margins.
    has_ada = name.endswith(("stylegan2", "insgen", "diffusion_gan"))
    (assert_close if has_ada else assert_same)(eager, traced)


class Traceable(MyTrainer):
    traceable = True


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_stock_layers_autocast_and_the_loss_scale_are_traced(precision, both_ways, graphs):
    assert_same(*both_ways(Traceable, "--steps=6", f"--set=precision={precision}"))
    assert len(graphs) == 1


def with_factor(factor, variant=lambda self: None):
    class Changing(MyTrainer):
        traceable = True
        trace_variant = variant

        def step(self, step):
            self.index = step.index
            self.noise = [torch.rand(())]
            super().step(step)

        def loss(self, micro):
            return super().loss(micro) * factor(self, micro)

        def as_tensor(self):
            return torch.tensor(self.index + np.random.rand())

    return Changing


def test_what_changes_comes_through_untraced_or_has_a_graph_for_each_value(both_ways, graphs):
    trainer = with_factor(
        lambda self, _: untraced(self.as_tensor) * (1 + self.index % 2), lambda self: self.index % 2
    )
    assert_same(*both_ways(trainer, "--steps=6"))
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "factor, reason",
    [
        (lambda self, _: 1.0 + self.index, "1.0) has become aten.mul"),
        (lambda self, _: np.random.rand(), "has become"),
        (lambda self, _: torch.tensor(1.0 + self.index), "has been replaced"),
        (lambda self, _: self.noise[0], "has been replaced"),
        (lambda self, _: untraced(torch.tensor, 1.0 + self.index), "arguments of untraced()"),
        (lambda self, _: untraced(np.random.rand), "other shapes or values"),
        (lambda _, micro: float(micro.data.mean()), f"values, at {__file__}:"),
        (lambda _, micro: micro.data[micro.data > 0].sum(), "reads a tensor's values"),
    ],
)
def test_a_value_that_a_trace_would_freeze_ends_the_run(factor, reason, train, graphs):
    output = train("--steps=3", *COMPILED, trainer=with_factor(factor), status=1)
    assert "marked as traceable, but phase denoise is not" in output
    assert reason in output


def test_a_value_that_changes_late_is_found_soon_and_can_be_undone(
    train, run_dir, graphs, monkeypatch
):
    monkeypatch.setattr(traced_phases, "_LONGEST_GAP", 5)
    trainer = with_factor(lambda self, _: 2.0 if self.index < 8 else 3.0)
    flags = ["--steps=15", *COMPILED, "--save-every=1", "--set=keep_checkpoints=1"]
    output = train(*flags, trainer=trainer, status=1)
    assert "Steps from 8 on may have had the old value. --checkpoint 6 goes back" in output
    assert saved_steps(run_dir) == [6, 11]


def test_a_subclass_must_vouch_for_itself(train, graphs, monkeypatch):
    class Derived(Traceable):
        pass

    monkeypatch.setattr(modules, "BACKEND", "eager")
    train("--deterministic", "--steps=1", *COMPILED, trainer=Derived)
    assert counters["stats"]["unique_graphs"]
    assert not graphs


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_generated_kernels_train_and_a_restart_finds_them(both_ways, train, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    trainer = bundled("audio2motion.vq")
    flags = ["--preset=smoke", "--deterministic", "--set=scores.every=0", "--set=log_every=1"]
    eager, compiled = both_ways(trainer, *flags, "--steps=4")
    assert_close(eager, compiled)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(cache_root() / "compiled")
    counters.clear()
    for steps in (2, 4):
        train(*flags, *COMPILED, f"--steps={steps}", trainer=trainer, run_dir=tmp_path / "resumed")
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    assert not counters["inductor"]["fxgraph_cache_miss"]
    assert_identical(tmp_path / "resumed", compiled)
