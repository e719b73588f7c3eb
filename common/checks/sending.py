"""Giving all ranks a value that one of them has."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.distributed.world import World


def value_from_rank(world: World, source: int, value: Any) -> Any:
    """Tensors travel by themselves, on their devices."""
    tensors: list[Tensor] = []

    def describe(tensor: Tensor) -> _Shape:
        tensors.append(tensor)
        return _Shape(tensor.shape, tensor.dtype, tensor.device.type == "cpu")

    def receive(like: _Shape) -> Tensor:
        device = "cpu" if like.is_on_host else world.device
        if world.rank == source:
            tensor = tensors.pop(0).contiguous()
        else:
            tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
        world.broadcast_(tensor.view(-1).view(torch.uint8), source)
        return tensor

    shapes = world.from_rank(source, tree_map_only(Tensor, describe, value))
    return tree_map_only(_Shape, receive, shapes)


@dataclass(frozen=True)
class _Shape:
    shape: torch.Size
    dtype: torch.dtype
    is_on_host: bool
