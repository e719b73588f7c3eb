"""An exponential moving average of a network."""

import copy
import itertools
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).eval().requires_grad_(False)


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float) -> None:
    """Move parameters and buffers towards the network's. Integer buffers are copied."""
    targets, sources = [], []
    for target, source in zip(_state(average), _state(network), strict=True):
        if target.is_floating_point():
            targets.append(target)
            sources.append(source)
        else:
            target.copy_(source)
    torch._foreach_lerp_(targets, sources, 1 - decay)


@torch.no_grad()
def follow(average: nn.Module, network: nn.Module, decay: float) -> None:
    """Move parameters towards their namesakes in the network, and copy buffers from there."""
    sources = dict(network.named_parameters())
    names, targets = zip(*average.named_parameters(), strict=True)
    torch._foreach_lerp_(targets, [sources[name] for name in names], 1 - decay)
    for name, buffer in average.named_buffers():
        buffer.copy_(network.get_buffer(name))


def _state(network: nn.Module) -> list[Tensor]:
    return list(itertools.chain(network.parameters(), network.buffers()))
