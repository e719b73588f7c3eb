"""Gives every rank the numbered values of all, without making the host wait for its card."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.distributed.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class _Place:
    """Where a card's tensor lies among the bytes that its rank sends."""

    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def taken_from(self, row: Tensor) -> Tensor:
        return row[self.start : self.stop].clone().view(self.dtype).view(self.shape)


def pooled(world: World, own: Mapping[int, T]) -> dict[int, T]:
    """In the order of their numbers. Tensors stay on their kind of device, and lose their graph."""
    if world.size == 1:
        return dict(sorted(tree_map_only(Tensor, Tensor.detach, dict(own)).items()))
    pieces, size = [torch.empty(0, dtype=torch.uint8, device=world.device)], 0

    def describe(tensor: Tensor) -> Any:
        nonlocal size
        if tensor.device.type == "cpu":
            return tensor.detach().clone()  # A view would be pickled with all of its storage.
        pieces.append(tensor.detach().contiguous().view(-1).view(torch.uint8))
        size += tensor.nbytes
        return _Place(size - tensor.nbytes, size, tuple(tensor.shape), tensor.dtype)

    described = tree_map_only(Tensor, describe, dict(own))
    parcels = world.gather_objects((described, size))
    longest = max(length for _, length in parcels)
    sent = nn.functional.pad(torch.cat(pieces), (0, longest - size))
    rows = world.gather(sent) if longest else [sent] * len(parcels)
    found: dict[int, T] = {}
    for (values, _), row in zip(parcels, rows, strict=True):
        found |= tree_map_only(_Place, lambda place, row=row: place.taken_from(row), values)  # type: ignore[misc]
    return dict(sorted(found.items()))
