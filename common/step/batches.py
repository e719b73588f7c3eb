"""The tensors of a micro-batch, however they are nested."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


@dataclasses.dataclass
class Short:
    """A micro-batch of another size: a sampler made it so, or a collate function dropped items."""

    data: Any
    size: int


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def copy_of(batch: Any) -> Any:
    """A copy that no edit of `batch` can reach."""
    try:
        return copy.deepcopy(batch)
    except (RuntimeError, TypeError):
        # It holds a tensor with a graph, or a handle such as an open file.
        return map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch)


def map_tensors(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Also within the containers that torch's own walk takes for leaves."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if isinstance(leaf, MutableMapping):
            leaf = copy.copy(leaf)
            leaf.update(map_tensors(change, dict(leaf)))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_tensors(change, getattr(leaf, field.name)))
        return leaf

    return tree_map(of_leaf, batch)
