"""Autocast's copies of a block's weights, which would add up to a whole model on every rank.

They are emptied with the block's weights, and filled again with them.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from common.torch_internals import in_backward


class Casts:
    def __init__(self) -> None:
        self._sources: weakref.WeakKeyDictionary[UntypedStorage, tuple[Tensor, torch.dtype]]
        self._sources = weakref.WeakKeyDictionary()
        self._has_paused_cache = False

    def free(self, weights: Sequence[Tensor]) -> None:
        if torch.is_autocast_cache_enabled():
            for weight in weights:
                is_cached = (
                    weight.ndim > 1 and weight.requires_grad and weight.dtype == torch.float32
                )
                if is_cached and torch.is_autocast_enabled(weight.device.type):
                    cast = _cast_of(weight)
                    if cast.dtype != weight.dtype:
                        self._sources[cast.untyped_storage()] = weight, cast.dtype
        for storage in list(self._sources):
            storage.resize_(0)
        if self._has_paused_cache:
            self._has_paused_cache = False
            torch.set_autocast_cache_enabled(True)

    def refill(self) -> None:
        # Gradients would reach a cast from a pass without any only at the end of the backward pass.
        if torch.is_autocast_cache_enabled() and not (torch.is_grad_enabled() or in_backward()):
            self._has_paused_cache = True
            torch.set_autocast_cache_enabled(False)
        for storage, (weight, dtype) in list(self._sources.items()):
            if not storage.nbytes():
                storage.resize_(weight.numel() * dtype.itemsize)
                weight.new_empty(0, dtype=dtype).set_(storage).copy_(weight.detach().flatten())


class _Seen(Exception):
    pass


class _Seeing(TorchDispatchMode):
    def __init__(self, operand: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operand = operand

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operation is torch.ops.aten.mm.default:
            self.operand = args[0]
            raise _Seen
        return operation(*args, **(kwargs or {}))


def _cast_of(weight: Tensor) -> Tensor:
    """Autocast shows its cache to nobody but an operation, which is therefore begun."""
    seeing, unsaved = (
        _Seeing(weight),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.empty),
    )
    with suppress(_Seen), unsaved, seeing:
        torch.mm(weight, weight)
    return seeing.operand
