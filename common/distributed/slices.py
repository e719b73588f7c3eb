"""Tensors of which each rank of a group holds some rows: torch's DTensors, from FSDP2."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    """Without importing DTensor, which takes a second."""
    placements: Any = getattr(tensor, "placements", ()) if isinstance(tensor, Tensor) else ()
    return len(placements) == 1 and placements[0].is_shard(0)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, which are all of them unless it is sharded. Not a copy."""
    return getattr(tensor, "_local_tensor", tensor)


def to_write(tensor: Tensor) -> Tensor:
    """Like `local`, but counted as a write, by which a preview of mixed weights is noticed."""
    if is_sharded(tensor):
        torch.autograd.graph.increment_version(tensor)
    return local(tensor)


def rows_of(tensor: Any) -> range:
    """Where a sharded tensor's local rows lie in the whole."""
    mesh, count = tensor.device_mesh, len(tensor)
    start = min(count, -(-count // mesh.size()) * mesh.get_local_rank())
    return range(start, start + len(local(tensor)))


def sharded_like(like: Any, rows: Tensor) -> Tensor:
    """A tensor of that one's shape, of which this rank has these rows."""
    from torch.distributed.tensor import DTensor

    place = like.device_mesh, like.placements
    return DTensor.from_local(rows.to(like.device), *place, shape=like.shape, stride=like.stride())


def fitted(stored: Any, like: Tensor | None) -> Tensor:
    """As much of a stored tensor as this rank holds of that one. It may be read only now."""
    if (
        like is not None
        and is_sharded(like)
        and not is_sharded(stored)
        and like.shape == stored.shape
    ):
        rows = rows_of(like)
        return sharded_like(like, stored[rows.start : rows.stop])
    return stored if isinstance(stored, Tensor) else stored[:]


def as_stored(stored: Any, sharded: Iterable[Tensor]) -> Tensor | None:
    """For what has no counterpart yet, such as an average that begins during the run."""
    if not getattr(stored, "was_sharded", False):
        return None
    return next((t for t in sharded if is_sharded(t) and t.shape == stored.shape), None)


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """A module's state_dict, with whole tensors in CPU memory in place of sharded ones.

    One rank may call this alone.
    """
    state, copies = module.state_dict(), dict[Tensor, Tensor]()
    for prefix, block in list(module.named_modules(remove_duplicate=False)):
        if hasattr(type(block), "unshard"):
            fsdp: Any = block
            fsdp.unshard()
            for name, parameter in block.named_parameters(prefix, remove_duplicate=False):
                if is_sharded(state.get(name)) and not is_sharded(parameter):
                    if parameter not in copies:  # Tied weights stay tied.
                        copies[parameter] = parameter.detach().to("cpu", copy=True)
                    state[name] = copies[parameter]
            fsdp.reshard()
    return state
