"""Tensors of which each rank of a group holds some rows: torch's DTensors, from FSDP2."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Without importing DTensor, which takes a second."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, which are all of them unless it is sharded. Not a copy."""
    return getattr(tensor, "_local_tensor", tensor)


def rows_of(tensor: Any) -> range:
    """Where a sharded tensor's local rows lie in the whole."""
    mesh, count = tensor.device_mesh, len(tensor)
    start = min(count, -(-count // mesh.size()) * mesh.get_local_rank())
    return range(start, start + len(local(tensor)))


def sharded_like(like: Any, rows: Tensor) -> Tensor:
    """A tensor of that one's shape, of which this rank has these rows."""
    from torch.distributed.tensor import DTensor

    rows = rows.to(like.device)
    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
