import threading
from collections import Counter

import pytest
import torch
from torch import nn

from anyrank import RunSettings, once_per_phase
from common.distributed import activity
from common.distributed.sender import Sender
from common.step import sums
from tests.support.runs import assert_identical
from tests.support.steps import Stepper
from tests.support.threads import ThreadWorld, on_ranks

STEPS = 7


class Net(nn.Module):
    """Its parameters are not made in the order in which they are used."""

    def __init__(self):
        super().__init__()
        source = torch.Generator().manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.seldom, self.first = nn.Linear(6, 6), nn.Linear(6, 6)
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.4, generator=source)

    def normalized(self):
        return self.layers[1].weight / self.layers[1].weight.norm()

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            weight = once_per_phase(self.normalized) if layer is self.layers[1] else layer.weight
            x = nn.functional.linear(x, weight, layer.bias).tanh()
        return x.float().square().mean()


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(sums, "_SMALLEST_PIECE", 40)


def plain(step, net, x):
    step.backward(net(x))


def weighted(step, net, x):
    step.backward(net(x), weight=(step.micro.index + step.index) % 3)


def twice(step, net, x):
    step.backward(net(x))
    step.backward(net(2 * x))


def at_step_four(change):
    def body(step, net, x):
        step.backward(net(x))
        if step.index == 4 and step.micro.index == 3:
            change(step, net, x)

    return body


SURPRISES = {
    "another backward pass": lambda step, net, x: step.backward(net(2 * x)),
    "another parameter": lambda step, net, x: step.backward(net.seldom(x).mean()),
    "an edit": lambda step, net, x: net.layers[3].weight.grad.neg_(),
    "an edit through data": lambda step, net, x: net.layers[3].weight.grad.data.mul_(0.5),
    "a dropped gradient": lambda step, net, x: setattr(net.layers[3].bias, "grad", None),
    "a late weight": lambda step, net, x: setattr(step.micro, "weight", 2),
}


def trained(body, ranks, micro_batches=4, **settings):
    """The weights' bits, how often each step computed a micro-batch, and which steps overlapped."""
    settings = RunSettings(batch=micro_batches, micro_batch=1, **settings)
    computed, overlapped = Counter(), set()

    def train(world):
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        stepper = Stepper(settings, {"net": net, "optimizer": optimizer}, world)
        stepper.progress.loss_scale.value = 8.0
        for index in range(STEPS):
            stepper.progress.step = index
            data = {n: torch.arange(6.0).add(n + index).sin() for n in world.share(micro_batches)}
            step = stepper.step([data])
            for x in step.micro_batches(optimizer):
                computed[index] += step.micro.index == 0
                overlapped.update([index] * step._open.overlap.is_acting)
                body(step, net, x)
            assert not step.skipped
            optimizer.step()
        return nn.utils.parameters_to_vector(net.parameters()).detach().view(torch.int32).tolist()

    first, *others = on_ranks(ranks, train)
    assert all(other == first for other in others)
    return first, list(computed.values()), sorted(overlapped)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("ranks, micro_batches", [(2, 2), (2, 7), (3, 8), (5, 3)])
@pytest.mark.parametrize("body", [plain, weighted, twice])
def test_overlapping_changes_no_bit(body, ranks, micro_batches, deterministic):
    arguments = (body, ranks, micro_batches)
    weights, computed, overlapped = trained(*arguments, deterministic=deterministic)
    expected, _, never = trained(*arguments, deterministic=deterministic, overlap=False)
    assert weights == expected
    assert computed == [1] * STEPS
    assert overlapped[-4:] == [3, 4, 5, 6] and not never
    if deterministic:
        assert weights == trained(body, 1, micro_batches, deterministic=True)[0]


def test_nor_with_a_loss_scale():
    weights, _, overlapped = trained(twice, 2, precision="fp16", deterministic=True)
    assert overlapped
    assert weights == trained(twice, 1, precision="fp16", deterministic=True)[0]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_phase_that_breaks_the_forecast_is_computed_again(surprise, deterministic):
    body = at_step_four(SURPRISES[surprise])
    weights, computed, overlapped = trained(body, 2, deterministic=deterministic)
    assert weights == trained(body, 2, deterministic=deterministic, overlap=False)[0]
    assert computed == [1, 1, 1, 1, 2, 1, 1]
    assert overlapped == [2, 3, 4]


def test_a_script_that_always_edits_its_gradients_is_never_computed_again():
    def clipping(step, net, x):
        step.backward(net(x))
        nn.utils.clip_grad_value_(net.parameters(), 1e-3)

    assert trained(clipping, 2)[1:] == ([1] * STEPS, [])


def test_all_but_the_last_bucket_are_summed_before_the_backward_pass_ends(monkeypatch):
    summed, sum_ = [threading.Semaphore(0) for _ in range(2)], ThreadWorld.sum_

    def counted(world, tensor):
        sum_(world, tensor)
        if threading.current_thread().name == "summing":
            summed[world.rank].release()

    def waiting(step, net, x):
        def pause(_):
            for _ in range(3 * (step.index >= 2)):
                assert summed[step.micro.index].acquire(timeout=10)

        def on_output(_layer, _inputs, output):
            output.register_hook(pause)

        with net.first.register_forward_hook(on_output):
            step.backward(net(x))
        if step.index >= 2:
            assert summed[step.micro.index].acquire(timeout=10)
            assert summed[step.micro.index].acquire(timeout=10)

    monkeypatch.setattr(ThreadWorld, "sum_", counted)
    assert trained(waiting, 2, 2)[2] == [2, 3, 4, 5, 6]


def test_a_transfers_error_reaches_the_step_and_its_wait_excuses_no_hang():
    excused = []

    def failing():
        with activity.waiting_for_peers():
            excused.append(activity.current.waiting)
        raise ConnectionError

    activity.current.waiting = False
    sender = Sender([1, 0], torch.device("cpu"))
    sender.offer(0, lambda: excused.append("too far"))
    sender.offer(1, failing)
    sender._done.exception(10)
    with pytest.raises(ConnectionError):
        sender.finish()
    assert excused == [False]


EXPERTS = """
import sys, torch, anyrank
from torch import nn
run = anyrank.Run(batch=8, micro_batch=2, steps=8, deterministic=True, run_dir=sys.argv[1])
head, first, last = nn.Linear(8, 8), nn.Linear(8, 512), nn.Linear(512, 8)
model = nn.ModuleList([first, *(nn.Linear(512, 512) for _ in range(3)), last])
head.to(run.device), model.to(run.device)
both = [torch.optim.SGD(each.parameters(), 1e-3) for each in (head, model)]
run.track(head=head, model=model, of_head=both[0], of_model=both[1])
for step in run.steps([{"x": x, "y": -x} for x in torch.randn(48, 8)]):
    for batch in step.micro_batches(both[0]):
        batch["x"].mul_(2).sub_(1)
        batch["target"] = batch.pop("y")
        step.backward(head(batch["x"]).square().mean())
    both[0].step()
    for batch in step.micro_batches(both[1]):
        h = first(batch["x"].add_(1))
        for expert in (1, 2) if step.index < 5 else (2, 3):
            h = model[expert](h).tanh()
        step.backward((last(h) - batch.pop("target")).square().mean())
    both[1].step()
"""


@pytest.mark.ranks
def test_a_phase_is_computed_again_on_the_data_as_earlier_phases_left_it(processes, tmp_path):
    (tmp_path / "experts.py").write_text(EXPERTS)
    for job in [processes.torchrun(ranks, "experts", f"on-{ranks}") for ranks in (1, 2)]:
        job.finish(0)
    assert_identical(tmp_path / "on-2", tmp_path / "on-1")
