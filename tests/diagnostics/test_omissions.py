"""Nothing goes untrained or unsaved in silence."""

import pytest
import torch
from diffusers.training_utils import EMAModel
from torch import nn
from torch.nn.utils import prune
from torch.optim.lr_scheduler import ConstantLR, SequentialLR, StepLR
from torch.optim.swa_utils import AveragedModel

import anyrank as api
from launch.lookup import trainer_class
from tests.support.runs import saved_steps, status_of
from tests.support.scripts import X, fit, loop, network, start, tracked
from trainers import TRAINERS


def omissions(run_dir):
    return "\n".join(status_of(run_dir)["omissions"])


def uses_helpers(run_dir, untracked=None, steps=4):
    with start(run_dir, steps) as run:
        model, teacher = network(), network()
        optimizer = torch.optim.Adam(model[0].parameters())
        second = torch.optim.Adam(model[2].parameters())
        chain = SequentialLR(optimizer, [ConstantLR(optimizer), StepLR(optimizer, 1)], [2])
        average, ema = AveragedModel(model), EMAModel(model.parameters())
        by_hand = {name: p.detach().clone() for name, p in model.named_parameters()}
        wrapper, losses = nn.Sequential(model, teacher), []
        others = {
            "second": second,
            "chain": chain,
            "average": average,
            "ema": ema,
            "by_hand": by_hand,
        }
        run.track(
            model=model, optimizer=optimizer, **{n: o for n, o in others.items() if n != untracked}
        )
        del others
        for step in run.steps(X):
            fit(step, wrapper, optimizer, second)
            for part in (optimizer, second, chain):
                part.step()
            average.update_parameters(model)
            ema.step(model.parameters())
            for name, parameter in model.named_parameters():
                by_hand[name].lerp_(parameter.detach(), 0.1)
            losses.append(torch.tensor(step.loss))


def test_what_is_tracked_is_not_named(run_dir):
    uses_helpers(run_dir)
    assert not omissions(run_dir)


@pytest.mark.parametrize("name", ["average", "by_hand", "chain", "ema", "second"])
def test_what_is_not_tracked_stops_a_new_run(name, run_dir, ends):
    assert f"Add run.track({name}={name})," in ends(1, lambda: uses_helpers(run_dir, name))
    assert not saved_steps(run_dir)


def test_an_existing_run_is_only_warned(run_dir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("common.diagnostics.untracked.Untracked.look", lambda self: None)
        uses_helpers(run_dir, "ema")
    uses_helpers(run_dir, "ema", 6)
    assert omissions(run_dir).startswith("ema (EMAModel) changes in training but is not tracked")


@pytest.mark.parametrize("patterns", [(), ("spare.*",)])
def test_a_parameter_without_gradient_is_named_unless_that_is_meant(patterns, run_dir):
    def build(model):
        spare, frozen = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
        optimizer = torch.optim.Adam(nn.ModuleList([model, spare, frozen]).parameters())
        return {"spare": spare, "frozen": frozen, "optimizer": optimizer}

    loop(run_dir, build=build, unused_parameters=patterns)
    assert omissions(run_dir).partition(". The")[0] == (
        "" if patterns else "No gradient has ever reached spare.bias, spare.weight"
    )


def test_an_optimiser_that_never_steps_is_named(run_dir):
    with start(run_dir) as run:
        model, _ = tracked(run)
        for step in run.steps(X):
            fit(step, model)
    assert "Its step() may never be called" in omissions(run_dir)


def test_averages_of_half_precision_move_or_are_named(run_dir):
    model = nn.Linear(1, 1).bfloat16()
    average = api.frozen_copy(model)
    before = average.weight.clone()
    model.weight.data += 1
    for _ in range(100):
        api.update_average(average, model, 0.999)
    assert (average.weight - before).item() == pytest.approx(1 - 0.999**100, rel=0.02)
    assert average(torch.ones(1).bfloat16()).isfinite()
    loop(run_dir, build=lambda _: {"ema": AveragedModel(model)})
    assert "ema keeps an average in half precision" in omissions(run_dir)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_the_bundled_trainers_omit_nothing(name, train, run_dir):
    train(
        "--preset=smoke", "--steps=2", "--batch=4", "--micro-batch=4", trainer=trainer_class(name)
    )
    assert not omissions(run_dir)


def test_a_scheduler_is_named_before_its_first_step(run_dir, ends):
    def work():
        with start(run_dir) as run:
            kept = [StepLR(tracked(run)[1], 1)]
            list(run.steps(X))
        return kept

    assert "Add run.track(kept_0=kept[0])" in ends(1, work)


def test_one_that_has_no_name_gets_a_warning(run_dir):
    kept = []

    def build(model):
        optimizer = torch.optim.Adam(model.parameters())
        kept.append([[StepLR(optimizer, 1)]])
        return {"optimizer": optimizer}

    loop(run_dir, build=build)
    assert "Some StepLR changes in training but is not tracked" in omissions(run_dir)


def test_a_tracked_tensor_that_is_bound_anew_is_named(run_dir):
    with start(run_dir) as run:
        model, center, total = network(), torch.zeros(4), torch.zeros(4)
        run.track(model=model, center=center, total=total)
        for step in run.steps(X):
            fit(step, model)
            center = 0.9 * center + step.loss if step.index else center
            total += step.loss
    assert [line.split()[0] for line in status_of(run_dir)["omissions"]] == ["center"]


@pytest.mark.parametrize(
    ("rate", "update", "message"),
    [
        (0, lambda step, o: o.step(), "No weight of optimizer has changed"),
        (0.1, lambda step, o: (o.zero_grad(), o.step()), "No weight of optimizer has changed"),
        (0.1, lambda step, o: step.every(2) and o.step(), "Many steps have no optimizer.step()"),
        (0.1, lambda step, o: step.index == 1 or o.step(), ""),
    ],
)
def test_updates_that_come_to_nothing_are_named(rate, update, message, run_dir):
    with start(run_dir) as run:
        model = network()
        run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), rate)))
        for step in run.steps(X):
            fit(step, model)
            update(step, optimizer)
    assert omissions(run_dir)[: len(message) or None] == message


@pytest.mark.parametrize("swaps", [False, True])
def test_weights_that_change_after_they_were_scored_get_one_warning(swaps, run_dir, capsys):
    with start(run_dir) as run:
        run.track(model=(model := network()))
        for step in run.steps(X):
            fit(step, model)
            run.evaluate(X, lambda x: {"error": (model(x) - x).square()}, best="error")
            model[0].bias.data += swaps
    assert "".join(capsys.readouterr()).count("changed after run.evaluate") == swaps


def test_an_optimiser_that_is_replaced_is_named_at_the_next_save(run_dir):
    with start(run_dir, 6, save_every=3) as run:
        model, optimizer = tracked(run)
        for step in run.steps(X):
            if step.index == 2:
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
            fit(step, model)
            optimizer.step()
            if step.index == 3:
                assert "optimizer is now another object" in "".join(run._loop.session.omissions)


def test_the_scaler_of_an_earlier_run_is_not_named(tmp_path):
    with start(tmp_path / "first") as run:
        model, optimizer = tracked(run)
        run.track(scaler=(scaler := torch.amp.GradScaler("cpu")))
        for step in run.steps(X):
            for x in step.micro_batches():
                scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    loop(tmp_path / "second")
    assert not omissions(tmp_path / "second")


def test_weights_that_appear_in_training_are_named(run_dir, capsys):
    def prune_once(step, parts):
        if step.index == 1:
            prune.l1_unstructured(parts["model"][0], "weight", 0.2)

    loop(run_dir, each=prune_once)
    assert "appeared in training: model.0.weight_mask" in "".join(capsys.readouterr())
