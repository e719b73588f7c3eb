"""Whatever an optimiser, a scheduler or a helper holds comes back exactly."""

import inspect

import numpy as np
import pytest
import torch
from diffusers.training_utils import EMAModel
from prodigyopt import Prodigy
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim import lr_scheduler as schedules

import anyrank as api
from launch.template import MyTrainer
from tests.support.commands import anyrank
from tests.support.runs import assert_identical, checkpoint, flip_bit, lines_of, tensors_of
from tests.support.scripts import X, fit, loop, network, start


def subclasses(module, base):
    found = (
        kind for name, kind in vars(module).items() if inspect.isclass(kind) and name[0] != "_"
    )
    return {kind.__name__: kind for kind in found if issubclass(kind, base) and kind is not base}


OPTIMIZERS = subclasses(torch.optim, torch.optim.Optimizer) | {
    "Prodigy": Prodigy,
    "free": AdamWScheduleFree,
}
SCHEDULERS = subclasses(schedules, schedules.LRScheduler) | {"SWALR": torch.optim.swa_utils.SWALR}
ARGUMENTS = {
    **dict.fromkeys(["LambdaLR", "MultiplicativeLR"], (lambda n: 1 / (n + 1),)),
    **dict.fromkeys(["StepLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts"], (2,)),
    "MultiStepLR": ([1, 4],),
    "ExponentialLR": (0.7,),
    "CyclicLR": (0.01, 0.1, 2),
    "OneCycleLR": (0.1, 7),
    "ReduceLROnPlateau": ("max", 0.5, 1),
    "SWALR": (0.01,),
}


@pytest.fixture(autouse=True)
def no_search_for_untracked_state(monkeypatch):
    """It has tests of its own, and takes longer than these runs."""
    monkeypatch.setattr("common.diagnostics.untracked.Untracked.look", lambda self: None)


@pytest.fixture
def resumes_exactly(tmp_path):
    def check(train):
        for name, steps in (("straight", 6), ("resumed", 3), ("resumed", 6)):
            result = train(tmp_path / name, steps)
        assert_identical(tmp_path / "resumed", tmp_path / "straight")
        a, b = (
            (checkpoint(tmp_path / n) / "state.json").read_text() for n in ("resumed", "straight")
        )
        assert a == b
        return result

    return check


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"SparseAdam"}))
def test_every_optimiser_resumes_exactly(name, resumes_exactly):
    def train(folder, steps):
        with start(folder, steps) as run:
            model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())
            options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(name, {})
            optimizer, first = (
                OPTIMIZERS[name](model.parameters(), **options),
                model[0].weight.clone(),
            )
            run.track(model=model, optimizer=optimizer)
            getattr(optimizer, "train", tuple)()
            for step in run.steps(X):
                optimizer.step(lambda step=step: fit(step, model) or torch.tensor(step.loss))
        assert not torch.equal(model[0].weight, first)

    resumes_exactly(train)


def test_sparse_adam_is_refused_through_its_layer(run_dir, capsys):
    with pytest.raises(SystemExit), start(run_dir) as run:
        table = nn.Embedding(2, 2, sparse=True)
        run.track(table=table, optimizer=torch.optim.SparseAdam(table.parameters()))
    assert "Refused: table has sparse gradients" in capsys.readouterr().err


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_resumes_exactly(name, resumes_exactly, run_dir, capsys):
    def build(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        arguments = optimizer, *ARGUMENTS.get(name, ())
        if name in ("SequentialLR", "ChainedScheduler"):
            inner = [schedules.LinearLR(optimizer), schedules.ExponentialLR(optimizer, 0.5)]
            arguments = (optimizer, inner, [4]) if name == "SequentialLR" else (inner,)
        return {"optimizer": optimizer, "schedule": SCHEDULERS[name](*arguments)}

    def each(step, parts):
        parts["schedule"].step(*[step.loss] * (name == "ReduceLROnPlateau"))

    # In torch 2.9, the state of SWALR holds a function.
    if "anneal_func" in build(network())["schedule"].state_dict():
        with pytest.raises(SystemExit, match="2"):
            loop(run_dir, 1, build, each)
        assert "schedule/anneal_func is a function" in capsys.readouterr().err
    else:
        resumes_exactly(lambda folder, steps: loop(folder, steps, build, each))


def test_helpers_dictionaries_and_extra_state_resume_exactly(resumes_exactly):
    class Noting(nn.Module):
        notes = ()

        def get_extra_state(self):
            return {"notes": self.notes}

        def set_extra_state(self, state):
            self.notes = state["notes"]

    def build(model):
        return {
            "ema": EMAModel(model.parameters(), use_ema_warmup=True),
            "sums": {},
            "noting": Noting(),
        }

    def each(step, parts):
        parts["ema"].step(parts["model"].parameters())
        parts["sums"][step.index % 2] = parts["sums"].get(step.index % 2, 0) + step.loss
        parts["noting"].notes += (torch.tensor(step.loss),)
        parts["optimizer"].state[parts["model"][0].bias]["master"] = torch.ones(4).double() / 3

    parts = resumes_exactly(lambda folder, steps: loop(folder, steps, build, each))
    assert (parts["ema"].optimization_step, len(parts["noting"].notes)) == (6, 6)


def test_an_optimiser_that_gains_a_group_resumes_exactly(resumes_exactly):
    def build(model):
        model[0].requires_grad_(False)
        return {"optimizer": torch.optim.Adam(model[2].parameters())}

    def each(step, parts):
        if step.index == 1:
            thawed = parts["model"][0].requires_grad_()
            parts["optimizer"].add_param_group({"params": thawed.parameters(), "lr": 0.5})

    parts = resumes_exactly(lambda folder, steps: loop(folder, steps, build, each))
    assert parts["optimizer"].state[parts["model"][0].bias]["step"] == 4


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_changed_hyperparameter_takes_effect_once_and_is_announced(scheduled, run_dir, capsys):
    def rate_after(steps, lr, betas=(0.9, 0.999)):
        def build(model):
            optimizer = torch.optim.Adam(model.parameters(), lr, betas)
            schedule = {"schedule": schedules.ExponentialLR(optimizer, 0.5)} if scheduled else {}
            return {"optimizer": optimizer, **schedule}

        parts = loop(run_dir, steps, build, lambda _, parts: scheduled and parts["schedule"].step())
        (group,) = parts["optimizer"].param_groups
        assert group["betas"] == betas
        return group["lr"] * (2**steps if scheduled else 1), capsys.readouterr().out

    rate_after(2, 0.1)
    rate, output = rate_after(3, 0.2, (0.5, 0.9))
    assert rate == 0.2
    assert "optimizer.param_groups.0.lr: 0.1 -> 0.2" in output
    rate, output = rate_after(4, 0.2, (0.5, 0.9))
    assert (rate, "optimizer" in output) == (0.2, False)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        schedules.CosineAnnealingLR,
        schedules.PolynomialLR,
        lambda o, n: schedules.LinearLR(o, 1, 0, n),
        lambda o, n: schedules.SequentialLR(
            o, [schedules.LinearLR(o, 0.1, 1, 2), schedules.CosineAnnealingLR(o, n - 2)], [2]
        ),
    ],
)
def test_a_longer_run_follows_its_new_schedule(make, apart, tmp_path, capsys):
    def rates(folder, steps):
        with start(tmp_path / folder, steps) as run:
            model = network()
            schedule = make(optimizer := torch.optim.SGD(model.parameters(), 0.01), steps)
            run.track(model=model, optimizer=optimizer, **{} if apart else {"schedule": schedule})
            run.track(**{"schedule": schedule} if apart else {})
            for step in run.steps(X):
                fit(step, model)
                yield optimizer.param_groups[0]["lr"]
                optimizer.step()
                schedule.step()

    list(rates("extended", 4))
    assert list(rates("extended", 8)) == pytest.approx(list(rates("straight", 8))[4:])
    assert "schedule." in capsys.readouterr().out


def test_a_changed_rate_keeps_the_reductions_on_a_plateau(run_dir):
    def rate_after(steps, lr):
        def build(model):
            optimizer = torch.optim.SGD(model.parameters(), lr)
            plateau = schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "plateau": plateau}

        parts = loop(run_dir, steps, build, lambda _, parts: parts["plateau"].step(1.0))
        return parts["optimizer"].param_groups[0]["lr"]

    assert [rate_after(3, 0.4), rate_after(4, 0.2), rate_after(5, 0.2)] == [0.1, 0.025, 0.0125]


def test_a_dictionarys_contents_return_in_place_unless_they_were_replaced(resumes_exactly):
    def train(folder, steps):
        total, losses, counts, zero = torch.zeros(2), [], np.zeros(2), torch.zeros(())
        notes = {"in": ({"total": total}, losses), "counts": counts, "last": zero}

        def each(step, _):
            total.add_(step.loss)
            losses.append(step.loss)
            counts[step.index % 2] += 1
            notes["last"] = zero + step.loss

        loop(folder, steps, lambda _: {"notes": notes}, each)
        return total, losses, counts, zero

    total, losses, counts, zero = resumes_exactly(train)
    assert (len(losses), counts.tolist(), zero.item()) == (6, [3, 3], 0)
    assert total[0].item() == pytest.approx(sum(losses))


def test_a_preview_leaves_the_modules_in_their_modes(run_dir):
    with start(run_dir, 1) as run:
        run.track(model=(model := network()))
        for _ in run.steps(X):
            with run.previewing():
                model.eval()
            assert model[0].training


def test_another_kind_of_optimiser_is_refused(run_dir, capsys):
    loop(run_dir, 2, lambda model: {"optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)})
    with pytest.raises(SystemExit):
        loop(run_dir)
    assert "Refused: optimizer is Adam" in capsys.readouterr().err


def with_base(seed=0):
    def build(model):
        torch.manual_seed(seed)
        model.base, model.head = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)
        model.head.weight = model.base.weight.requires_grad_(False)
        model[2].weight = model[0].weight
        model.forward = lambda x: model[2](model[0](x).tanh()) + model.base.weight[0, :4]
        return {}

    return build


def test_tied_weights_are_stored_once_and_a_frozen_base_once_a_run(resumes_exactly, tmp_path):
    trained = resumes_exactly(lambda folder, steps: loop(folder, steps, with_base(), save_every=1))
    run = tmp_path / "resumed"
    (base,) = (run / "frozen").iterdir()
    written = base.stat().st_mtime_ns
    assert 256_000 < base.stat().st_size < 257_000
    assert sorted(load_file(checkpoint(run) / "model.safetensors")) == [
        "0.bias",
        "0.weight",
        "2.bias",
    ]
    # The run's own base counts, whatever the program builds.
    other = loop(run, 7, with_base(seed=1))["model"]
    assert torch.equal(other.base.weight, trained["model"].base.weight)
    assert base.stat().st_mtime_ns == written
    anyrank("export", run, "--out", tmp_path / "out")
    for path in (run, tmp_path / "out"):
        torch.testing.assert_close(api.find_model(path).read("model"), dict(other.state_dict()))
    flip_bit(base)
    with pytest.raises(api.Refusal, match="missing or damaged"):
        api.find_model(run).read("model")
    loop(run, 8, with_base())
    assert "base.weight" in api.find_model(run).read("model")


def test_a_base_that_starts_to_change_returns_to_the_checkpoint(resumes_exactly, tmp_path):
    def each(step, parts):
        parts["model"].base.weight.data += step.index > 3

    resumes_exactly(
        lambda folder, steps: loop(
            folder, steps, with_base(), each, save_every=1, keep_checkpoints=1
        )
    )
    assert "model.base.weight" in tensors_of(tmp_path / "resumed")
    assert not list((tmp_path / "resumed" / "frozen").iterdir())


def test_a_base_from_elsewhere_is_only_fingerprinted(resumes_exactly, tmp_path, capsys):
    trained = resumes_exactly(
        lambda folder, steps: loop(folder, steps, with_base(), save_frozen=False)
    )
    run, fresh = tmp_path / "resumed", network()
    assert not (run / "frozen").exists()
    anyrank("export", run, "--out", tmp_path / "out")
    for path in (run, tmp_path / "out"):
        with_base(seed=1)(fresh)
        with pytest.raises(api.Refusal, match=r"not those that the run had: model\.base\.weight"):
            api.find_model(path).load("model", fresh)
        with_base()(fresh)
        loaded = api.find_model(path).load("model", fresh)
        torch.testing.assert_close(loaded.state_dict(), trained["model"].state_dict())
    with pytest.raises(SystemExit):
        loop(run, 7, with_base(seed=1), save_frozen=False)
    assert "Refused: These frozen weights" in capsys.readouterr().err


class Modern(MyTrainer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.optimizer = Prodigy(self.model.parameters())
        self.schedule = schedules.CosineAnnealingLR(self.optimizer, 6)
        self.ema = EMAModel(self.model.parameters())

    def step(self, step):
        super().step(step)
        self.schedule.step()
        self.ema.step(self.model.parameters())

    def scorer(self, world):
        def measure(x):
            return {"val": (self.model(x) - x).square()}

        held_out = [self.data.dataset[n] for n in range(5)]
        return lambda: api.Evaluation(scores=self.means_over(held_out, measure, world))

    @classmethod
    def exported(cls, settings, model, device):
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        tied[1].weight = tied[0].weight
        return {"generator": tied}


def test_a_trainers_attributes_follow_the_same_rules(resumes_exactly, train, tmp_path):
    def run(folder, steps):
        return train("--steps", steps, "--set=scores.every=3", trainer=Modern, run_dir=folder)

    assert "Warning" not in resumes_exactly(run)
    assert [
        line["ranking"]["score"] for line in lines_of(tmp_path / "resumed", "scores.jsonl")
    ] == ["val"] * 2
    anyrank("export", tmp_path / "resumed", "--out", tmp_path / "out", "--trainer", __name__)
    assert {"0.weight", "1.weight"} <= api.find_model(tmp_path / "out").read("generator").keys()
