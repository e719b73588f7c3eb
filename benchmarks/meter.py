"""Counting what a GPU would be asked to do: launches, bytes, and memory."""

import weakref
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from benchmarks.pretend_gpu import tensors_in

_LARGE = 1 << 14
_LARGEST_KERNEL = 16
_NO_WORK = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "_local_scalar_dense",
    "lift_fresh",
    "_efficientzero",
)


class Memory(TorchDispatchMode):
    """The bytes of the tensors that were made under it and still live, and their peak."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = self.peak = 0
        self._known: set[int] = set()

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = self.run(operation, args, kwargs or {})
        old = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in old and id(storage) not in self._known:
                self._known.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result

    def run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        return operation(*args, **kwargs)

    def _release(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.held -= size


class Launches(Memory):
    """Once `counts` is set, large operations yield only their shapes, and no value means much."""

    counts: Counter[str] | None = None

    def run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name = operation.overloadpacket.__name__
        is_free = operation.is_view or torch.Tag.inplace_view in operation.tags
        is_free |= operation.namespace != "aten" or name.startswith(_NO_WORK)
        if self.counts is None or is_free:
            return operation(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if any(tensor.numel() > _LARGE and tensor.is_floating_point() for tensor in inputs):
            result = _shapes_only(operation, args, kwargs)
        else:
            result = operation(*args, **kwargs)
            # Or the update would be skipped, and so not counted.
            for tensor in tensors_in(result):
                if tensor.is_floating_point():
                    tensor.nan_to_num_(1, 1, -1).clamp_(-1e4, 1e4)
        self.counts["launches"] += 1
        is_grouped = name.startswith("convolution") and args[8 + ("backward" in name)] > 1
        if is_grouped or operation.overloadpacket not in flop_registry:
            self.counts["bytes"] += sum(tensor.nbytes for tensor in inputs + tensors_in(result))
        if name == "convolution":
            self.counts["picture-sized kernels"] += min(args[1].shape[2:]) > _LARGEST_KERNEL
        return result


def _shapes_only(operation: Any, args: Any, kwargs: Any) -> Any:
    if operation._schema.is_mutable:
        return kwargs.get("out", args[0]) if operation._schema.returns else None
    args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
    kwargs |= {"device": "meta"} if "device" in kwargs else {}
    result = operation(*args, **kwargs)
    # As on cuDNN. The meta device would make them contiguous.
    is_convolution = operation.overloadpacket.__name__.startswith("convolution")
    if is_convolution and any(map(_is_channels_last, tensors_in(args))):
        result = tree_map_only(Tensor, _as_channels_last, result)
    return tree_map_only(Tensor, _blank, result)


def _is_channels_last(tensor: Tensor) -> bool:
    return suggest_memory_format(tensor) == torch.channels_last


def _as_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _blank(like: Tensor) -> Tensor:
    """NumPy's zeros take no memory until they are written to."""
    zeros = torch.from_numpy(np.zeros(like.untyped_storage().nbytes() + 8 & ~7, np.uint8))
    return torch.empty(0, dtype=like.dtype).set_(
        zeros.untyped_storage(), 0, like.shape, like.stride()
    )
