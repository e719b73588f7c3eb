"""Tensors out of pickles, without torch's own loader."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from common.foreign.pickles import Inert, Unpickler

STORAGES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


def _tensor(flat: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return require_backed(flat.as_strided(size, stride, offset))


def require_backed(tensor: Tensor) -> Tensor:
    """With strides of 0, a few bytes can claim any size, which the first copy would allocate."""
    if tensor.layout == torch.strided and tensor.nbytes > tensor.untyped_storage().nbytes() + 2**28:
        raise ValueError(f"it has a tensor of shape {list(tensor.shape)}, but not its numbers")
    return tensor


def _parameter(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
}


def load_unzipped(file: IO[bytes], size: int) -> Any:
    """What torch.save wrote before 1.6, which newer releases read only by running its code.

    Three headers and the contents are followed by the storages' keys, then by their bytes.
    """
    storages: dict[str, Tensor] = {}

    def substitute(name: str) -> Callable[..., Any] | None:
        return partial(STORAGES.get, name) if name in STORAGES else REBUILDERS.get(name)

    def storage(identity: Any) -> Any:
        nonlocal size
        if identity[0] != "storage":
            return Inert
        _, kind, key, _, count, view = identity
        if key not in storages:
            size -= count * (dtype := kind()).itemsize
            if size < 0 or count < 0:
                raise EOFError("it is shorter than its tensors")
            storages[key] = torch.zeros(count, dtype=dtype, device="cpu")
        return storages[key].narrow(0, *view[1:]) if view else storages[key]

    if Unpickler(file, substitute).load() != _MAGIC_NUMBER:
        raise pickle.UnpicklingError("torch did not write it")
    *_, contents, keys = (Unpickler(file, substitute, storage).load() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("it lacks some of its tensors")
    for flat in map(storages.__getitem__, keys):
        count, raw = int.from_bytes(file.read(8), "little"), file.read(flat.nbytes)
        if count != len(flat) or len(raw) < flat.nbytes:
            raise EOFError("it is shorter than its tensors")
        flat.view(torch.uint8).numpy().data[:] = raw
    return contents
