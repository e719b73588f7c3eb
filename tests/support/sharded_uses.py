"""What scripts do with weights besides training them, on a sharded model and its whole twin."""

import copy
import io

import pytest
import torch
from torch import nn

import anyrank
from common.errors import Failure


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 7), nn.Linear(7, 5)
        self.temperature, self.twist = nn.Parameter(torch.tensor([1.5])), None

    def forward(self, x):
        if self.twist == "normalises":
            with torch.no_grad():
                self.temperature.clamp_(max=1)
        if self.twist == "returns":
            return x, self.temperature
        return torch.distributions.Categorical(logits=self.last(self.first(x)) * self.temperature)


def assert_alike(model, whole):
    ours, theirs = anyrank.full_state_dict(model), whole.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def root_mean_square(tensor):
    return tensor.square().mean().sqrt()


def refused(message):
    return pytest.raises(Failure, match=message)


def main():
    run = anyrank.Run(batch=6, micro_batch=2, data={"workers": 0})
    whole, x = Net().to(run.device), torch.randn(6, 4).to(run.device)
    model = run.shard(copy.deepcopy(whole), blocks=[nn.Linear])
    whole.first.reset_parameters()
    model.load_state_dict(whole.state_dict())
    with torch.inference_mode():
        assert torch.equal(model(x).logits, whole(x).logits)
    for network in (model, whole):
        torch.manual_seed(0)
        nn.init.trunc_normal_(network.first.weight)
        nn.init.uniform_(network.last.bias)
        network.last.weight.data.add_(torch.randn_like(network.last.weight))
    assert_alike(model, whole)
    for measure in (torch.norm, torch.sum, torch.mean, torch.max, torch.min, root_mean_square):
        ours, theirs = (measure(network.first.weight).item() for network in (model, whole))
        assert ours == pytest.approx(theirs, rel=1e-5), measure
    assert model.temperature.item() == 1.5

    with refused("only one is sharded"):
        anyrank.update_average(whole, model, 0.5)
    with refused("Assigning to .data"):
        model.first.weight.data = model.first.weight.data * 2
    with refused("a write through it would be lost"), torch.no_grad():
        model.first.weight[1] = 0
    with refused("torch.save or pickle"):
        torch.save(model.state_dict(), io.BytesIO())
    if run.is_main:
        for read in (float, torch.sqrt, lambda value: value.full_tensor()):
            with refused("on only some ranks"):
                read(model.first.weight.detach().sum())
    run.world.barrier()
    # Every rank swaps, but the others have swapped back before they serve rank 0.
    for write in (torch.Tensor.mul_, lambda tensor, factor: torch._foreach_mul_([tensor], factor)):
        write(model.first.weight.data, 2)
        if run.is_main:
            with refused("changed on only some"):
                anyrank.full_state_dict(model)
        write(model.first.weight.data, 0.5)
        run.world.barrier()
    average = anyrank.frozen_copy(model)
    run.world.barrier()
    if run.is_main:
        with refused("changed on only some"):
            anyrank.full_state_dict(average)
    anyrank.update_average(average, model, 0.5)
    run.world.barrier()
    for model.twist, message in [("normalises", "changes its own"), ("returns", "returns one of")]:
        with refused(message):
            copy.deepcopy(model)(x)
    model.twist = None

    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), {}
    run.track(model=model, optimizer=optimizer, average=average)
    for step in run.steps(x):
        for rows in step.micro_batches():
            step.backward(model(rows).entropy().mean())
            with refused("in the loop over micro-batches"):
                step.log("norm", model.first.weight.norm())
        optimizer.step()
        for name, parameter in model.named_parameters():
            average.setdefault(name, parameter.detach().clone()).lerp_(parameter.detach(), 0.5)
    if run.is_main:
        anyrank.full_state_dict(model)
        model.first.weight.data.copy_(average["first.weight"] + 1)
        with refused("changed on only some"):
            anyrank.full_state_dict(model)
        print("All as unsharded.")


if __name__ == "__main__":
    main()
