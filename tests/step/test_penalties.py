import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from anyrank import differentiable_twice
from benchmarks.counts import count
from benchmarks.speed.cases import Case


def penalty_gradients(network, x):
    (slope,) = torch.autograd.grad(network(x).float().sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *network.parameters()])


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_second_derivatives_are_torchs_own(kind):
    torch.manual_seed(0)
    cases = itertools.product([1, (2, 3)], [0, (1, 2)], [1, 2], [1, 2], [False, True])
    for stride, padding, dilation, groups, bias in cases:
        extra = {"output_padding": (1, 0)} if kind is nn.ConvTranspose2d and stride != 1 else {}
        options = {"dilation": dilation, "groups": groups, "bias": bias, **extra}
        network = kind(4, 6, (3, 2), stride, padding, **options).double()
        x = torch.randn(2, 4, 8, 9, dtype=torch.float64, requires_grad=True)
        expected = penalty_gradients(network, x)
        with differentiable_twice():
            torch.testing.assert_close(penalty_gradients(network, x), expected)


def test_keywords_autocast_and_unusual_forms_work_as_outside():
    x, weight = torch.randn(2, 3, 6, 6, requires_grad=True), torch.randn(4, 3, 3, 3)

    def results():
        with torch.autocast("cpu", torch.bfloat16):
            half = F.conv2d(input=x, weight=weight, padding=[1])
        found = [half, F.conv2d(x, weight, padding="same"), F.conv2d(x[0], weight)]
        return found, torch.autograd.grad(sum(y.sum() for y in found), x)

    expected = results()
    with differentiable_twice():
        torch.testing.assert_close(results(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stylegan2", "diffusion_insgen", "stylenerf"])
def test_no_penalty_has_a_picture_sized_kernel(name):
    every_step = ("r1.interval=1", "path_length.interval=1", "strength.interval=1")
    whole = "growth={start: 0, end: 0}" if name == "stylenerf" else "augment=bgcfnc"
    counts = count(Case(name, "smoke", (*every_step, "batch=2", "micro_batch=2", whole)))
    assert counts["R1"]["launches"]
    assert not any(phase["picture-sized kernels"] for phase in counts.values())
