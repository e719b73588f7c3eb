"""torch.compile in a script, by its own call or by the setting, keeps the promise."""

import os
import shutil
from threading import get_ident

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import anyrank
from common.compile import modules, setup
from common.distributed import activity
from common.distributed.sender import Sender
from common.runs.checkpoints import find_checkpoint
from common.runs.tensor_files import read_parts
from common.step import sums
from tests.support import compiled
from tests.support.runs import assert_identical, losses_of, saved_steps, status_of
from tests.support.scripts import X, network, start, tracked
from tests.support.steps import Stepper
from tests.support.threads import on_ranks

SCRIPT = ("-m", "tests.support.compiled")


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(modules, "BACKEND", compiled.marking)
    torch._dynamo.reset()
    yield
    setup.govern_compiling(anyrank.RunSettings())


def assert_a_restart_changes_nothing(train, tmp_path, capsys, after=2):
    """`train` takes a folder. The restart is in a process that has compiled nothing."""
    train(tmp_path / "calm")
    assert counters["stats"]["unique_graphs"]
    shutil.copytree(tmp_path / "calm", tmp_path / "resumed")
    torch._dynamo.reset()
    counters.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYRANK_FLAGS", f"--checkpoint {after}")
        train(tmp_path / "resumed")
    assert "The resume is checked" in "".join(capsys.readouterr())
    assert_identical(tmp_path / "calm", tmp_path / "resumed")


LONG = pytest.mark.long


@pytest.mark.parametrize(
    "how", ["wrapped", *(pytest.param(how, marks=LONG) for how in ("setting", "dynamic", "marked"))]
)
def test_what_is_compiled_does_not_depend_on_what_came_before(how, tmp_path, capsys):
    shapes = []

    def backend(graph, inputs):
        shapes.extend(n.meta["example_value"] for n in graph.graph.find_nodes(op="placeholder"))
        return compiled.marking(graph, inputs)

    assert_a_restart_changes_nothing(
        lambda folder: compiled.train(folder, how, backend, steps=3), tmp_path, capsys
    )
    assert all(isinstance(example, torch.Tensor) for example in shapes)


def test_a_penalty_now_and_then_takes_only_its_own_micro_batches_out(tmp_path, capsys):
    def train(folder):
        with start(folder, 4, batch=4, compile=True, deterministic=True, save_every=1) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X):
                for x in step.micro_batches():
                    loss = model(x.mul_(2).requires_grad_()).square().mean()
                    if (step.index, step.micro.index) in ((0, 1), (1, 0), (2, 0)):
                        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()
                    step.backward(loss)
                optimizer.step()

    assert_a_restart_changes_nothing(train, tmp_path, capsys)


class Sharing(nn.Linear):
    def normalized(self):
        return self.weight / self.weight.norm()

    def forward(self, x):
        return (x.sin() @ anyrank.once_per_phase(self.normalized) + self.bias).tanh()


def test_the_micro_batch_that_derives_a_shared_tensor_is_compiled_as_the_others(run_dir):
    losses = []
    with start(run_dir, 1, deterministic=True) as run:
        model, optimizer = tracked(run, Sharing(4, 4).to(run.device))
        model.compile(backend=compiled.marking)
        for step in run.steps(X):
            for x in step.micro_batches():
                step.backward(loss := model(torch.ones_like(x)).sum())
                losses.append(loss.item())
            optimizer.step()
    assert counters["stats"]["unique_graphs"]
    assert len(set(losses)) == 1


def test_too_many_shapes_stop_the_run_by_name_and_cost_no_step(run_dir, ends, monkeypatch):
    def train():
        with start(run_dir, batch=2, deterministic=True) as run:
            model, optimizer = tracked(run)
            fast = torch.compile(model, backend="eager")
            for step in run.steps(X):
                for x in step.micro_batches():
                    step.backward(fast(x.repeat(step.index + 1, 1)).sum())
                optimizer.step()

    monkeypatch.setattr(setup, "_MOST_GRAPHS", 2)
    with torch._dynamo.config.patch(recompile_limit=1, suppress_errors=True):
        assert "Pad batches to a few shapes" in ends(1, train)
        setup.govern_compiling(anyrank.RunSettings())
        assert (torch._dynamo.config.recompile_limit, torch._dynamo.config.suppress_errors) == (
            1,
            True,
        )
    assert saved_steps(run_dir) == [2]


@pytest.mark.parametrize("most_rows", [2, 4])
def test_a_function_that_the_compiler_gives_up_later_is_named(most_rows, run_dir):
    def moody(x):
        for _ in range(2):
            x = x.sin()
            if len(x) > most_rows:
                torch._dynamo.graph_break()
        return x

    fast = torch.compile(moody, backend="eager")
    with start(run_dir, 2, batch=2, deterministic=True) as run:
        model, optimizer = tracked(run)
        for step in run.steps(X):
            for x in step.micro_batches():
                step.backward(fast(model(x.repeat(step.index + 1, 1))).sum())
            optimizer.step()
    assert ("moody()" in str(status_of(run_dir)["omissions"])) == (most_rows == 2)


def test_no_rank_goes_on_eagerly_where_its_compiler_fails(run_dir, ends):
    def backend(graph, inputs):
        raise NotImplementedError("an odd layer")

    assert "an odd layer" in ends(1, lambda: compiled.train(run_dir, "setting", backend))
    assert "The compiler has failed" in status_of(run_dir)["last_error"]


def test_a_stance_that_counts_calls_is_refused(run_dir, ends):
    with torch.compiler.set_stance("eager_then_compile"):
        assert "eager_then_compile" in ends(2, lambda: compiled.train(run_dir, "wrapped"))


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_scripts_own_compiling_is_kept_and_is_no_hang(is_writable, tmp_path, monkeypatch):
    def backend(graph, inputs):
        seen.append((activity.current.label, activity.current.watched))
        return graph

    seen = []
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    if not is_writable:
        (tmp_path / "cache").touch()
    with start(tmp_path / "run", 1) as run:
        model, optimizer = tracked(run)
        torch.compile(model, backend=backend)(X.to(run.device))
        for step in run.steps(X):
            for x in step.micro_batches():
                step.backward(model(x).sum())
            optimizer.step()
    assert seen == [("compiling", False)]
    is_kept = os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "cache/compiled")
    assert is_kept == is_writable


@pytest.mark.parametrize(("how", "under_way"), [("whole", [0]), ("layers", [2, 1, 0])])
def test_the_sum_overlaps_with_the_graphs_that_are_still_to_come(how, under_way, monkeypatch):
    """`under_way` is how many graphs' backward passes had yet to run when buckets were sent."""
    monkeypatch.setattr(sums, "_SMALLEST_PIECE", 20)
    settings, waiting, sent = anyrank.RunSettings(batch=2, micro_batch=1), {}, {}
    offer = Sender.offer

    def note(sender, *arguments):
        sent.setdefault(get_ident(), []).append(waiting[get_ident()])
        offer(sender, *arguments)

    def arrive(_gradient):
        waiting[get_ident()] -= 1

    def train(world):
        model = models[world.rank]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        stepper = Stepper(settings, {"model": model, "optimizer": optimizer}, world)
        for stepper.progress.step in range(4):
            sent[get_ident()], step = [], stepper.step([dict.fromkeys(world.share(2), X)])
            for x in step.micro_batches(optimizer):
                waiting[get_ident()] = len(model)
                for part in model:
                    (x := part(x)).register_hook(arrive)
                step.backward(x.sum())
        return list(dict.fromkeys(sent[get_ident()]))

    def build():
        layers = [network() for _ in range(3)]
        parts = [nn.Sequential(*layers)] if how == "whole" else layers
        model = nn.Sequential(*(torch.compile(part, backend="aot_eager") for part in parts))
        model(X).sum().backward()  # The compiler is not for several threads at once.
        return model

    models = [build(), build()]
    monkeypatch.setattr(Sender, "offer", note)
    assert on_ranks(2, train) == [under_way] * 2


def on_ranks_and_resumed(processes, tmp_path, how, options, ranks, resumed_on):
    """Returns what the resumed run has said."""
    for count, name, steps in ((1, "alone", 4), (ranks, "moved", 2), (resumed_on, "moved", 4)):
        output = processes.ranks(count, *SCRIPT, name, how, repr(options | {"steps": steps}))
        assert status_of(tmp_path / name).get("saved_step") == steps, output
    alone, moved = (read_parts(find_checkpoint(tmp_path / name)) for name in ("alone", "moved"))
    torch.testing.assert_close(moved, alone, rtol=0, atol=0)
    return output


@LONG
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("how", "shards"),
    [("setting", False), ("setting", True), ("wrapped first", True), ("blocks", True)],
)
def test_the_number_of_processes_changes_no_bit(how, shards, processes, tmp_path):
    on_ranks_and_resumed(processes, tmp_path, how, {"shards": shards}, 3, 2)
    compiled.train(tmp_path / "eager", "not at all", shards=shards)
    assert losses_of(tmp_path / "eager")[0] != losses_of(tmp_path / "alone")[0]


@LONG
@pytest.mark.ranks
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")
def test_nor_with_inductor_whose_code_a_restart_finds_again(processes, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    options = {"backend": "inductor", "shards": True}
    output = on_ranks_and_resumed(processes, tmp_path, "in place", options, 2, 1)
    assert "fxgraph_cache_hit" in output
    assert "fxgraph_cache_miss" not in output
    assert not list(tmp_path.glob("torchinductor_*/fxgraph"))
