"""The norm of a phase's gradient, which adds up its parameters' norms in one fixed order."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 64


def norms_of(tensors: Sequence[Tensor], deterministic: bool = False) -> list[Tensor]:
    """In float32 at least. On a GPU, the order of a sum depends on where its tensor begins."""
    if not tensors:
        return []
    if deterministic and tensors[0].device.type == "cuda":
        return [_norm(t.clone() if t.data_ptr() % _ALIGNMENT else t) for t in tensors]
    if all(tensor.dtype == torch.float32 for tensor in tensors):
        return list(torch._foreach_norm(list(tensors)))
    return list(map(_norm, tensors))


def total_of(norms: Sequence[Tensor], device: torch.device) -> Tensor:
    if not norms:
        return torch.zeros((), device=device)
    if any(norm.device != device for norm in norms):
        norms = [norm.to(device) for norm in norms]
    return torch.linalg.vector_norm(torch.stack(list(norms)))


def clip_(gradients: Sequence[Tensor], norm: Tensor, max_norm: float) -> None:
    """By the same factor as torch's clip_grad_norm_."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
