"""Giving an update on slices the bits of one on whole tensors, on the CPU.

Fused optimisers, and sums in half precision, round the numbers that are left over after a
tensor's last full vector otherwise than the rest. So each slice is put where it lies in the whole.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from common.distributed.slices import is_sharded, local, rows_of, sharded_like, to_write

# A multiple of what any CPU's loops take at once.
_VECTOR = 128
_AFFECTED = re.compile(r"_fused_\w+|(_foreach_)?(add|sub)_?")


def needs_alignment(optimizer: Any) -> bool:
    return any(
        is_sharded(parameter) and (group.get("fused") or parameter.element_size() < 4)
        for group in optimizer.param_groups
        for parameter in group["params"]
    )


class Aligned(TorchDispatchMode):
    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        firsts = tree_leaves(args[:1])
        is_affected = _AFFECTED.fullmatch(operation.overloadpacket.__name__)
        if not (is_affected and any(map(is_sharded, firsts))):
            return operation(*args, **kwargs)
        windows = {t: _window_on(t) for t in tree_leaves(args) if is_sharded(t)}
        result = operation(*tree_map_only(Tensor, lambda t: windows.get(t, t), args), **kwargs)
        if operation._schema.is_mutable:
            for tensor, window in windows.items():
                to_write(tensor).copy_(_rows_in(window, tensor))
            return None if result is None else args[0]
        results = [
            sharded_like(like, _rows_in(window, like)) if is_sharded(like) else window
            for window, like in zip(tree_leaves(result), firsts, strict=True)
        ]
        return results[0] if isinstance(result, Tensor) else results


def _start_of(tensor: Tensor) -> int:
    return rows_of(tensor).start * tensor.shape[1:].numel()


def _window_on(tensor: Tensor) -> Tensor:
    """Flat, from the start of a vector to the end of one, or to that of the whole."""
    start, own = _start_of(tensor), local(tensor).flatten()
    stop = start + len(own)
    return torch.nn.functional.pad(
        own, (start % _VECTOR, min(-stop % _VECTOR, tensor.numel() - stop))
    )


def _rows_in(window: Tensor, like: Tensor) -> Tensor:
    return window[_start_of(like) % _VECTOR :][: local(like).numel()].view(local(like).shape)
