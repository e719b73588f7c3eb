"""An exponential moving average of a network."""

import copy
import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.distributed.slices import is_sharded, local, to_write
from common.errors import Failure

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    """Half precision becomes float32, in which a slow average can still move."""
    frozen = copy.deepcopy(network).eval().requires_grad_(False)
    if any(map(is_half, frozen.parameters())):
        frozen.float().register_forward_pre_hook(_inputs_as_float, with_kwargs=True)
    return frozen


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float) -> None:
    """Move parameters and buffers towards the network's. Integer buffers are copied."""
    targets, sources = [], []
    for target, source in zip(_state(average), _state(network), strict=True):
        if is_sharded(target) != is_sharded(source):
            raise Failure(
                "Of a network and its average, only one is sharded.",
                "Make the average from the model that shard() has returned.",
            )
        if target.is_floating_point():
            targets.append(to_write(target))
            sources.append(local(source).to(target.dtype))
        else:
            target.copy_(source)
    torch._foreach_lerp_(targets, sources, 1 - decay)


@torch.no_grad()
def follow(average: nn.Module, network: nn.Module, decay: float) -> None:
    """Move parameters towards their namesakes in the network, and copy buffers from there."""
    sources = dict(network.named_parameters())
    names, targets = zip(*average.named_parameters(), strict=True)
    goals = [local(sources[n]).to(t.dtype) for n, t in zip(names, targets, strict=True)]
    torch._foreach_lerp_(list(map(to_write, targets)), goals, 1 - decay)
    for name, buffer in average.named_buffers():
        buffer.copy_(network.get_buffer(name))


def _state(network: nn.Module) -> list[Tensor]:
    return list(itertools.chain(network.parameters(), network.buffers()))


def _inputs_as_float(_module: nn.Module, *inputs: Any) -> Any:
    return tree_map_only(
        Tensor, lambda tensor: tensor.float() if is_half(tensor) else tensor, inputs
    )
