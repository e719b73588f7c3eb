"""Taking one micro-batch's gradients out of `.grad`; and their norm, added up in one order."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from common.errors import Refusal

Gradients = dict[str, Tensor]
_ALIGNMENT = 64


class LeafGradients:
    """Those of the parameters and of the `shared` tensors, in `least_dtype` or a wider type.

    Gradients that carry a loss scale are taken after each backward pass, and the script never
    sees them.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        shared: dict[str, Tensor],
        least_dtype: torch.dtype,
        scaled: bool,
    ) -> None:
        self.leaves = ChainMap(shared, parameters)
        self.least_dtype = least_dtype
        self.scaled = scaled
        self._held: Gradients = {}

    def clear(self) -> None:
        self._held = {}
        for leaves in self.leaves.maps:
            for leaf in leaves.values():
                leaf.grad = None

    def require_none_unscaled(self) -> None:
        if self.scaled and self._taken():
            self.require_scaled(False)

    def require_scaled(self, is_scaled: bool) -> None:
        if self.scaled and not is_scaled:
            raise Refusal(
                "With precision=fp16, a plain loss.backward() would miss the loss scale.",
                "Call step.backward(loss) instead, or use bf16.",
            )

    def after_backward(self) -> None:
        if self.scaled:
            self.hold(self._taken())

    def hold(self, gradients: Gradients) -> None:
        self._held = added(self._held, gradients)

    def take(self) -> Gradients:
        """Each in memory of its own, so that it can be changed in place."""
        self.require_none_unscaled()
        gradients, self._held = added(self._held, self._taken()), {}
        return gradients

    def peek(self, names: Iterable[str]) -> Gradients:
        """What `take` would give for these names now. It must not be changed."""
        found = {name: self._held[name] for name in names if name in self._held}
        for name, gradient in self.in_place(names).items():
            found[name] = found[name] + gradient if name in found else self._widened(gradient)
        return found

    def in_place(self, names: Iterable[str]) -> Gradients:
        leaves = ((name, self.leaves[name]) for name in names if name in self.leaves)
        return {name: leaf.grad for name, leaf in leaves if leaf.grad is not None}

    def _taken(self) -> Gradients:
        return unshared(self._removed())

    def _removed(self) -> Iterator[tuple[str, Tensor]]:
        for leaves in self.leaves.maps:
            for name, leaf in leaves.items():
                if (gradient := leaf.grad) is not None:
                    leaf.grad = None
                    yield name, self._widened(gradient)

    def _widened(self, gradient: Tensor) -> Tensor:
        is_narrow = gradient.element_size() < self.least_dtype.itemsize
        return gradient.to(self.least_dtype) if is_narrow else gradient


def unshared(gradients: Iterable[tuple[str, Tensor]]) -> Gradients:
    """Leaves whose views were added get views of one gradient."""
    found, storages = {}, set()
    for name, gradient in gradients:
        storage = gradient.untyped_storage()
        found[name] = gradient.clone() if storage in storages else gradient
        storages.add(storage)
    return found


def added(left: Gradients, right: Gradients) -> Gradients:
    """In `left`'s memory."""
    if both := [name for name in left if name in right]:
        torch._foreach_add_([left[name] for name in both], [right[name] for name in both])
    return right | left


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
