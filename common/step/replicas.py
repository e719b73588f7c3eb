"""The check, before each save, that all ranks hold the same healthy state."""

import hashlib

import torch
from torch import Tensor

from common.distributed.activity import waiting_for_peers
from common.distributed.world import World
from common.errors import Failure
from common.step.state import State
from common.text import some_of

_COLUMNS = 251


def require_equal_replicas(state: State, world: World) -> None:
    if world.size == 1:
        return
    tensors = {
        f"{part}.{key}": t
        for part, of_part in state.tensors().items()
        for key, t in of_part.items()
    }
    own = {name: _digest(tensor) for name, tensor in tensors.items()}
    main = world.on_main(lambda: own)

    def compare() -> None:
        names = [name for name in {**main, **own} if own.get(name) != main.get(name)]
        if names:
            raise Failure(
                f"Rank {world.rank} differs from rank 0 in {some_of(names)}.",
                "This state was not saved. A forward pass must report() what it wants changed, "
                "nothing may be seeded by rank, and all ranks need the same kind of hardware.",
            )

    world.together(compare)


def require_finite_parameters(state: State) -> None:
    """Finite gradients can still give an update that overflows, which must never be saved."""
    for parameter, name in state.addresses.parameters.items():
        if parameter.numel() and not all(end.isfinite() for end in parameter.detach().aminmax()):
            raise Failure(f"{name} is no longer finite.", "Lower the learning rate, then resume.")


def _digest(tensor: Tensor) -> bytes:
    """Sums the bits by columns on the tensor's own device, which is far faster than hashing."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole_rows = len(raw) - len(raw) % (8 * _COLUMNS)
    columns = raw[:whole_rows].view(torch.int64).view(-1, _COLUMNS).sum(0)
    with waiting_for_peers():
        summary = torch.cat([columns.view(torch.uint8), raw[whole_rows:]]).cpu()
    return hashlib.blake2b(summary.numpy().tobytes(), digest_size=8).digest()
