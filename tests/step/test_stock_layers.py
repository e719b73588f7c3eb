"""torch's own layers that change their buffers in a forward pass."""

import pytest
import torch
from torch import nn

import anyrank as api
from common.distributed.environment import Placement
from common.state.model_checks import require_usable_layers
from launch.template import MyTrainer
from tests.support.runs import assert_identical, tensors_of
from tests.support.steps import Stepper
from tests.support.threads import on_ranks

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def stock_network():
    return nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 4)),
        nn.BatchNorm1d(4),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    )


def after_one_phase(start, micro_batch, world=None):
    network = stock_network()
    network.load_state_dict(start)
    settings = api.RunSettings(batch=8, micro_batch=micro_batch, deterministic=True)

    def loss(micro):
        return network(X[micro.index * micro.size :][: micro.size]).sin().mean()

    gradients = Stepper(settings, {"net": network}, world).gradients(loss, network)
    return dict(network.named_buffers()) | gradients


def test_stock_layers_move_as_they_do_in_plain_torch():
    plain = stock_network()
    ours = after_one_phase(plain.state_dict(), 8)
    plain(X).sin().mean().backward()
    gradients = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(ours, dict(plain.named_buffers()) | gradients)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_stock_layers_give_the_same_bits_on_any_number_of_ranks(ranks):
    start = stock_network().state_dict()
    alone = after_one_phase(start, 2)
    assert alone["1.num_batches_tracked"] == 1
    assert not torch.equal(alone["1.running_mean"], start["1.running_mean"])
    for of_rank in on_ranks(ranks, lambda world: after_one_phase(start, 2, world)):
        torch.testing.assert_close(of_rank, alone, rtol=0, atol=0)


def test_a_preview_leaves_stock_layers_alone(train, tmp_path):
    for every in (0, 1):
        flags = ["--steps", 4, "--set", f"preview_every={every}"]
        train(*flags, trainer=MyTrainer, run_dir=tmp_path / str(every))
    assert_identical(tmp_path / "0", tmp_path / "1")
    assert tensors_of(tmp_path / "1")["model.2.num_batches_tracked"] == 4


def test_a_layer_that_talks_to_other_ranks_is_refused():
    layers, settings = {"net.norm": nn.SyncBatchNorm(2)}, api.RunSettings()
    require_usable_layers(layers, settings, api.World())
    with pytest.raises(api.Refusal, match=r"net\.norm is a SyncBatchNorm.*\nUse plain BatchNorm"):
        require_usable_layers(layers, settings, api.World(Placement(world_size=2)))


def test_a_stock_layer_in_shared_work_moves_once_on_any_number_of_ranks():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

        def weight(self):
            return self.linear.weight

    plain = Shared()
    plain.linear.parametrizations.weight[0]._v.copy_(X[0])
    start = {key: value.clone() for key, value in plain.state_dict().items()}
    plain.weight()

    def after_a_phase(world):
        (network := Shared()).load_state_dict(start)
        stepper = Stepper(api.RunSettings(batch=8, micro_batch=2), {"net": network}, world)
        stepper.gradients(lambda micro: api.once_per_phase(network.weight).sum(), network)
        return network.state_dict()

    for state in (after_a_phase(None), *on_ranks(5, after_a_phase)):
        torch.testing.assert_close(state, plain.state_dict())
