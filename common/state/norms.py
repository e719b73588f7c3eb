"""Norms of many tensors, added up in one order, and scaling them."""

import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

_ALIGNMENT = 64


def scale_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """A number and a tensor that holds it give the same bits."""
    if tensors and isinstance(factor, Tensor):
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        torch._foreach_mul_(list(tensors), factor.reshape(()).to(wide))
    elif tensors and factor != 1:
        torch._foreach_mul_(list(tensors), factor)


def largest_in(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """By magnitude, or NaN."""
    filled = [_range_if_quicker(tensor) for tensor in tensors if tensor.numel()]
    extremes = torch._foreach_norm(filled, math.inf) if filled else ()
    return torch.stack([torch.zeros((), device=device), *(e.to(device) for e in extremes)]).amax()


def norms_of(tensors: Sequence[Tensor], deterministic: bool = False) -> list[Tensor]:
    """In float32 at least. On a GPU, the order of a sum depends on where its tensor begins."""
    if not tensors:
        return []
    if deterministic and tensors[0].device.type == "cuda":
        return [_norm(t.clone() if t.data_ptr() % _ALIGNMENT else t) for t in tensors]
    if {*map(attrgetter("dtype"), tensors)} == {torch.float32}:
        return list(torch._foreach_norm(list(tensors)))
    return list(map(_norm, tensors))


def total_of(norms: Sequence[Tensor], device: torch.device) -> Tensor:
    if not norms:
        return torch.zeros((), device=device)
    if {*map(attrgetter("device"), norms)} != {device}:
        norms = [norm.to(device) for norm in norms]
    return torch.linalg.vector_norm(torch.stack(list(norms)))


def clip_(gradients: Sequence[Tensor], norm: Tensor, max_norm: float) -> None:
    """By the same factor as torch's clip_grad_norm_."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if gradients:
        torch._foreach_mul_(list(gradients), factor)


def _range_if_quicker(tensor: Tensor) -> Tensor:
    """A CPU's infinity norm takes nine times as long as finding both ends."""
    is_quicker = tensor.is_cpu and tensor.numel() > 4096 and not tensor.is_complex()
    return torch.stack(tensor.aminmax()) if is_quicker else tensor


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
