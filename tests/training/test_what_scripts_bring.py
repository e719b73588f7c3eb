import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, default_collate

import anyrank
from common.state.model_checks import require_on_device
from tests.support.runs import assert_identical, lines_of, status_of
from tests.support.scripts import X, fit, loop, network, start, tracked


def scaled(model, optimizer, scaler, batches):
    for x in batches:
        with torch.autocast("cpu", torch.float16):
            loss = (model(x).float() - 3).square().mean()
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()


def test_an_own_grad_scaler_backs_off_as_in_torch(run_dir):
    with start(run_dir, 24, micro_batch=8) as run:
        model, optimizer = tracked(run)
        plain, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", 2.0**30)
        run.track(scaler=scaler)
        for step in run.steps(anyrank.TorchData(X[:8], shuffle=False)):
            scaled(model, optimizer, scaler, step.micro_batches())
    theirs, adam = torch.amp.GradScaler("cpu", 2.0**30), torch.optim.Adam(plain.parameters(), 0.01)
    for _ in range(24):
        adam.zero_grad()
        scaled(plain, adam, theirs, [X[:8]])
    assert scaler.get_scale() == theirs.get_scale() < 2**20
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert 0 < lines_of(run_dir)[-1]["grad_norm"] < 100


def test_an_untracked_grad_scaler_is_named_before_it_is_used(run_dir, ends):
    def work():
        with start(run_dir) as run:
            (model, optimizer), scaler = tracked(run), torch.amp.GradScaler("cpu")
            for step in run.steps(X):
                scaled(model, optimizer, scaler, step.micro_batches())

    assert "Add run.track(scaler=scaler)" in ends(1, work)


def without_none(items):
    return default_collate([item for item in items if item is not None])


def positive(items):
    kept = [item for item in items if item is not None and item[0] > 0]
    return {"x": torch.stack(kept), "weights": torch.ones(5)} if kept else None


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate", [without_none, positive])
def test_what_is_left_of_a_batch_counts_alike(collate, workers, run_dir):
    def loss_of(batch):
        return model(batch["x"] if isinstance(batch, dict) else batch).square().mean(1)

    items = [None, None, X[0].abs(), None, X[1].abs(), -X[2].abs(), X[3].abs(), X[4].abs()]
    loader = DataLoader(items, 8, collate_fn=collate, num_workers=workers)
    with start(run_dir, 1, data={"workers": workers}) as run:
        model, _ = tracked(run)
        for step in run.steps(loader):
            for batch in step.micro_batches():
                step.backward(loss_of(batch).mean())
        means = run.evaluate(DataLoader(items, 2, collate_fn=collate), lambda b: {"y": loss_of(b)})
    whole = loss_of(collate(items)).mean()
    assert (step.loss, means["y"]) == pytest.approx((whole.item(), whole.item()))
    expected = torch.autograd.grad(whole, list(model.parameters()))
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


@pytest.mark.parametrize("collate", [pad_sequence, lambda texts: torch.cat(texts)[None]])
def test_time_first_and_packing_are_not_taken_for_dropping(collate, run_dir):
    texts, weights = [X[: 1 + n // 4] for n in range(8)], []
    with start(run_dir, 1, micro_batch=4) as run:
        model, _ = tracked(run)
        for step in run.steps(DataLoader(texts, 8, collate_fn=collate)):
            for x in step.micro_batches():
                step.backward(model(x).mean())
                weights.append(step.micro.weight)
    assert weights == [1, 1]


def test_a_loop_may_make_its_own_data(tmp_path, ends):
    def work(folder, steps):
        with start(tmp_path / folder, steps) as run:
            model, optimizer = tracked(run)
            for step in run.steps():
                for nothing in step.micro_batches():
                    drawn.append(X[torch.randint(len(X), [2])])
                    assert nothing is None
                    step.backward(model(drawn[-1]).square().mean())
                optimizer.step()

    drawn = []
    for folder, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        work(folder, steps)
    assert_identical(tmp_path / "resumed", tmp_path / "straight")
    assert len({float(x.sum()) for x in drawn}) > 12
    assert "no epochs to count" in ends(2, lambda: work("epochs", "2 epochs"))


def chained(optimizer, steps):
    warm = schedules.LinearLR(optimizer, 0.1, total_iters=2)
    return [schedules.ChainedScheduler([warm, schedules.CosineAnnealingLR(optimizer, steps)])]


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
@pytest.mark.parametrize(
    "make",
    [
        chained,
        lambda o, n: [schedules.LambdaLR(o, lambda step: 1 - step / n)],
        lambda o, n: [schedules.OneCycleLR(o, 0.1, n + 1)],
        lambda o, n: [schedules.CosineAnnealingWarmRestarts(o, n - 1)],
        lambda o, n: [schedules.ExponentialLR(o, 0.9), schedules.CosineAnnealingLR(o, n)],
    ],
)
def test_a_longer_schedule_goes_on_as_if_it_had_been_that_long(make, rate, tmp_path):
    def rates(folder, steps):
        def build(model):
            optimizer = torch.optim.SGD(model.parameters(), copy.deepcopy(rate), momentum=0.9)
            return {"optimizer": optimizer} | dict(zip("ab", make(optimizer, steps), strict=False))

        def each(step, parts):
            found.append(float(parts["optimizer"].param_groups[0]["lr"]))
            for name in sorted(parts.keys() & {"a", "b"}):
                parts[name].step()

        found = []
        loop(tmp_path / folder, steps, build, each)
        return found

    rates("extended", 4)
    assert rates("extended", 8) == pytest.approx(rates("straight", 8)[4:], rel=1e-5)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_schedule_that_is_built_after_track_resumes_and_grows(is_listed, tmp_path):
    def work(folder, steps, length):
        with start(tmp_path / folder, steps) as run:
            model, optimizer = tracked(run)
            (schedule,) = chained(optimizer, length)
            run.track(schedule=[schedule] if is_listed else schedule)
            for step in run.steps(X):
                fit(step, model)
                optimizer.step()
                schedule.step()
        return optimizer.param_groups[0]["lr"]

    straight = work("straight", 7, 9)
    assert [work("resumed", steps, 9) for steps in (3, 7)][-1] == straight
    assert_identical(tmp_path / "resumed", tmp_path / "straight")
    work("grown", 4, 4)
    assert work("grown", 7, 9) == pytest.approx(straight)


def test_a_cut_of_the_rate_by_hand_outlasts_a_longer_schedule(tmp_path):
    def last_rate(folder, steps, length):
        def build(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            return {"optimizer": optimizer, "a": schedules.CosineAnnealingLR(optimizer, length)}

        def each(step, parts):
            parts["a"].step()
            parts["optimizer"].param_groups[0]["lr"] *= 0.5 if step.index == 1 else 1

        return loop(tmp_path / folder, steps, build, each)["optimizer"].param_groups[0]["lr"]

    last_rate("extended", 4, 10)
    assert last_rate("extended", 6, 20) == pytest.approx(last_rate("straight", 6, 20))


def test_the_top_of_an_epoch_draws_by_the_epoch_and_acts_once(tmp_path):
    def work(folder, steps):
        with start(tmp_path / folder, steps) as run:
            model, optimizer = tracked(run)
            for epoch in run.epochs(X):
                shift = torch.randn(())
                optimizer.param_groups[0]["lr"] *= 0.5
                for step in epoch.steps():
                    factor = torch.rand(())
                    fit(step, lambda x, a=shift, b=factor: model(x + a) * b)
                    optimizer.step()

    work("straight", 11)
    for steps in (2, 4, 7, 11):
        work("resumed", steps)
    assert_identical(tmp_path / "resumed", tmp_path / "straight")


def test_a_model_on_another_device_is_named():
    with pytest.raises(
        anyrank.Refusal, match=r"net.0.weight is on cpu, but this rank trains on cuda:1"
    ):
        require_on_device(dict(network().named_parameters("net")), torch.device("cuda:1"))


def test_a_run_checks_where_the_model_is(run_dir, ends):
    def work():
        with start(run_dir) as run:
            tracked(run)
            run.world.device = torch.device("meta")
            run.steps(X)

    assert ".to(run.device)" in ends(2, work)


class Wrapper(torch.optim.Optimizer):
    """As Accelerate's: it shows the inner one's state, and has none of torch's hooks."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)

    def state_dict(self):
        return self.inner.state_dict()

    def step(self):
        self.inner.step()


def test_a_wrapped_optimiser_gets_no_false_warning(run_dir):
    loop(run_dir, build=lambda model: {"optimizer": Wrapper(torch.optim.Adam(model.parameters()))})
    assert (status_of(run_dir)["omissions"], status_of(run_dir)["advice"]) == ([], [])


@pytest.mark.parametrize("is_passed_through", [False, True])
def test_a_discriminator_that_begins_later_is_no_omission(is_passed_through, run_dir):
    with start(run_dir) as run:
        (model, optimizer), critic = tracked(run), network()
        run.track(critic=critic, later=torch.optim.Adam(critic.parameters()))
        for step in run.steps(X):
            fit(step, nn.Sequential(model, critic) if is_passed_through else model)
            optimizer.step()
    assert status_of(run_dir)["omissions"] == []
    assert status_of(run_dir)["advice"][0].startswith("No weight of later has changed")
