"""Each private part of torch that we use does what we take it to do."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from common import torch_internals as internals
from common.errors import Refusal


def test_a_backward_pass_and_the_nodes_that_it_needs_are_known():
    x, y = (torch.ones(1, requires_grad=True) * 1 for _ in range(2))
    z, seen = (x * 2) * (y * 2), []
    left, right = (node for node, _ in z.grad_fn.next_functions)
    z.register_hook(
        lambda _: seen.extend(
            [internals.in_backward(), *map(internals.backward_will_run, (left, right))]
        )
    )
    torch.autograd.grad(z, x)
    assert (seen, internals.in_backward()) == ([True, True, False], False)


def test_activation_checkpointing_is_known():
    seen = [internals.has_saved_tensor_hooks()]
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(internals.has_saved_tensor_hooks()), x, use_reentrant=False)
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("asks", "context"),
    [
        (internals.is_profiling, torch.profiler.profile),
        (internals.makes_fake_tensors, FakeTensorMode),
    ],
)
def test_a_mode_is_known(asks, context):
    with context():
        assert asks()
    assert not asks()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        lambda layer: nn.Sequential(layer, nn.BatchNorm1d(4)),
        nn.utils.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_the_buffers_that_a_pass_writes_are_known(wrap):
    model = wrap(nn.Linear(4, 4))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model(torch.randn(8, 4))
    assert {name for name, now in model.named_buffers() if not now.equal(before[name])} == {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in internals.buffers_written_by(module)
    }


def test_a_mode_can_be_left_for_a_while():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return 2 * function(*args)

    with Doubling() as mode:
        with internals.without_mode(mode), internals.without_mode(mode):
            inside = torch.ones(())
        outside = torch.ones(())
    assert (inside, outside) == (1, 2)


def test_a_schedulers_steps_are_counted():
    sgd = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    chain = lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(sgd)])
    for _ in range(3):
        sgd.step()
        chain.step()
    assert internals.steps_taken_by(chain) == 3


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_weights_that_hooks_derive_are_known():
    pruned = prune.identity(nn.Linear(2, 2), "bias")
    assert internals.weights_derived_by(nn.utils.weight_norm(pruned)) == ["bias", "weight"]
    assert internals.weights_derived_by(nn.utils.spectral_norm(nn.Linear(2, 2))) == ["weight"]


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_are_seen(kind):
    parameter = nn.Parameter(torch.ones(1))
    with getattr(parameter, kind)(print):
        assert internals.has_gradient_hooks(parameter)
    assert not internals.has_gradient_hooks(parameter)


def test_a_compiled_graph_is_noticed():
    torch._dynamo.utils.counters.clear()
    assert not internals.has_compiled()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert internals.has_compiled()


def test_the_compilers_settings_exist(monkeypatch, tmp_path):
    with torch._dynamo.config.patch(recompile_limit=1):
        internals.allow_graphs(32)
        assert torch._dynamo.config.recompile_limit == 32
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    assert internals.has_default_compile_cache()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert not internals.has_default_compile_cache()


def test_views_have_one_storage():
    whole = torch.ones(4)
    assert internals.storage_of(whole[2:]) == internals.storage_of(whole)
    assert internals.storage_of(whole.clone()) != internals.storage_of(whole)


def test_a_missing_part_is_refused_by_name():
    internals.require_parts("FSDP2", nn.Module(), "_modules")
    with pytest.raises(Refusal, match=r"FSDP2 of torch .* has no Module\._gone"):
        internals.require_parts("FSDP2", nn.Module(), "_modules", "_gone")
