"""The norms of sharded tensors, on every rank of their group."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from common.distributed.slices import local
from common.sharding.subworlds import Subworld
from common.state.norms import norms_of

_NUMBERS_AT_ONCE = 1 << 22


def sharded_norms(tensors: Sequence[Tensor], group: Subworld, deterministic: bool) -> list[Tensor]:
    """With `deterministic` each is put together on one rank, to get the bits of a whole one."""
    if not tensors:
        return []
    if not deterministic:
        own = torch.stack(norms_of(list(map(local, tensors))))
        return list(torch.linalg.vector_norm(group.gather(own), dim=0))
    found: dict[int, Tensor] = {}
    for owned in _rounds(tensors, group.size):
        wholes = _brought_together([[tensors[n] for n in of_rank] for of_rank in owned], group)
        found |= zip(owned[group.rank], norms_of(wholes, deterministic), strict=True)
    own = torch.zeros(len(tensors), dtype=torch.float64, device=group.device)
    if found:
        own[list(found)] = torch.stack(list(found.values())).double()
    norms = group.gather(own).sum(0)
    return [
        n.to(torch.promote_types(t.dtype, torch.float32))
        for n, t in zip(norms, tensors, strict=True)
    ]


def _rounds(tensors: Sequence[Tensor], ranks: int) -> Iterator[list[list[int]]]:
    """For each rank, the tensors that it is to put together. All of a round are of one type."""
    lots: list[list[int]] = []
    size, dtype = 0, tensors[0].dtype
    for number, tensor in enumerate(tensors):
        is_full = size + tensor.numel() > _NUMBERS_AT_ONCE
        if tensor.dtype != dtype or (is_full and len(lots) == ranks):
            yield lots + [[]] * (ranks - len(lots))
            lots, dtype = [], tensor.dtype
        if is_full or not lots:
            lots, size = [*lots, []], 0
        lots[-1].append(number)
        size += tensor.numel()
    yield lots + [[]] * (ranks - len(lots))


def _brought_together(owned: list[list[Tensor]], group: Subworld) -> list[Tensor]:
    mine = owned[group.rank]
    sizes = [[_size_on(rank, tensor, group.size) for tensor in mine] for rank in range(group.size)]
    sent = torch.cat([local(tensor).flatten() for of_rank in owned for tensor in of_rank])
    outgoing = [sum(local(tensor).numel() for tensor in of_rank) for of_rank in owned]
    received = group.all_to_all(sent, outgoing, list(map(sum, sizes)))
    parts = received.split([size for of_rank in sizes for size in of_rank])
    return [torch.cat(parts[n :: len(mine)]).view(tensor.shape) for n, tensor in enumerate(mine)]


def _size_on(rank: int, tensor: Tensor, ranks: int) -> int:
    each = -(-len(tensor) // ranks)
    return len(range(len(tensor))[rank * each :][:each]) * tensor.shape[1:].numel()
