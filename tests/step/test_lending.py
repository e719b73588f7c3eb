"""A rank holds one gradient, and a script that looks at `.grad` still sees a micro-batch's own."""

import pytest
import torch
from torch import nn

from benchmarks.meter import Memory
from tests import simulated_cuda
from tests.support import scripts
from tests.support.runs import assert_identical, lines_of, losses_of


def trained(folder, tail=lambda step, model: None, weight=lambda step, x: None, **settings):
    with scripts.start(folder, steps=5, **settings) as run:
        model = scripts.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(scripts.X):
            for x in step.micro_batches():
                optimizer.zero_grad()
                step.backward((model(x) - x).square().mean(), weight(step, x))
                tail(step, model)
            optimizer.step()
    assert "grad" not in vars(nn.Parameter)
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def late(action):
    return lambda step, model: (step.index, step.micro.index) == (3, 2) and action(step, model)


TAILS = {
    "nothing": lambda step, model: None,
    "clips": lambda step, model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "clips late": late(lambda step, model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)),
    "writes through data": late(lambda step, model: model[0].weight.grad.data.zero_()),
    "drops it": late(lambda step, model: model.zero_grad()),
    "logs it": late(lambda step, model: step.log("own", model[0].weight.grad.norm())),
    "weighs it afterwards": late(lambda step, model: setattr(step.micro, "weight", 7)),
    "counts it for nothing": late(lambda step, model: setattr(step.micro, "weight", 0)),
    "adds a plain pass": lambda step, model: model[0].weight.square().sum().backward(),
}


@pytest.mark.parametrize("tail", TAILS)
def test_the_result_is_that_of_gradients_that_are_kept_apart(tail, tmp_path):
    def train(name, deterministic):
        count = lambda step, x: (step.index + step.micro.index) % 4  # noqa: E731
        return trained(tmp_path / name, TAILS[tail], count, deterministic=deterministic)

    torch.testing.assert_close(train("lent", False), train("apart", True), rtol=1e-5, atol=1e-6)
    for lent, apart in zip(*(losses_of(tmp_path / n) for n in ("lent", "apart")), strict=True):
        assert lent == pytest.approx(apart, rel=1e-4)


def by_argument(step, loss, count):
    step.backward(loss, weight=count)


def by_attribute(step, loss, count):
    step.micro.weight = count
    step.backward(loss)


def with_a_plain_pass(step, loss, count):
    loss.backward() if count == 1 else step.backward(loss, weight=count)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("backward", "counts"),
    [
        (by_argument, [2, 0, 0, 0]),
        (by_argument, [0, 1, 0, 1]),
        (by_argument, [3, 0, 1, 4]),
        (by_attribute, [3, 0, 1, 4]),
        (with_a_plain_pass, [3, 0, 1, 4]),
    ],
)
def test_a_micro_batch_that_is_passed_over_has_no_tokens(backward, counts, deterministic, run_dir):
    mean = sum(n * count for n, count in enumerate(counts, 1)) / sum(counts)
    with scripts.start(
        run_dir, steps=4, batch=4, micro_batch=1, deterministic=deterministic
    ) as run:
        run.track(model=(model := nn.Linear(1, 1).to(run.device)))
        for step in run.steps():
            for _ in step.micro_batches():
                if count := counts[step.micro.index]:
                    backward(step, (step.micro.index + 1) * model.weight.sum(), count)
            assert model.weight.grad.item() == pytest.approx(mean)


def test_a_rank_holds_one_gradient(run_dir):
    with scripts.start(run_dir, steps=4, batch=16) as run:
        model = nn.Sequential(nn.Linear(4, 256), *(nn.Linear(256, 256) for _ in range(10)))
        model, optimizer = scripts.tracked(run, model.to(run.device))
        for step in run.steps(scripts.X):
            with Memory() as memory:
                for x in step.micro_batches():
                    step.backward(model(x).square().mean(), weight=3)
            optimizer.step()
    assert 1 < memory.peak / sum(p.nbytes for p in model.parameters()) < 1.25


@pytest.mark.cards
@pytest.mark.parametrize("least", [0, 1, 2])
def test_a_weight_on_the_card_gives_the_bits_of_a_number(least, tmp_path):
    def count(step, x):
        return (x > 0).sum() % 3 * (step.index > 1) + least + 2 * (step.index <= 1)

    trained(tmp_path / "tensor", weight=count, deterministic=True)
    trained(tmp_path / "number", weight=lambda *given: int(count(*given)), deterministic=True)
    assert_identical(tmp_path / "tensor", tmp_path / "number")
    assert losses_of(tmp_path / "tensor") == losses_of(tmp_path / "number")


@pytest.mark.cards
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_weight_on_the_card_costs_no_wait(deterministic, run_dir):
    waits = []

    def count(step, x):
        waits.extend([simulated_cuda.waits()] * (step.micro.index == 0))
        return (x > 0).sum() + 2

    trained(run_dir, weight=count, deterministic=deterministic)
    assert waits[-1] - waits[-2] == 1 and not lines_of(run_dir)[-1]["skipped_updates"]
