"""Taking one micro-batch's gradients out of `.grad`."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import Refusal
from common.torch_internals import storage_of

Gradients = dict[str, Tensor]
# Past the property by which a Lender notices a script's look.
_GRAD: Any = Tensor.grad
get_grad, set_grad, _dtype_of = _GRAD.__get__, _GRAD.__set__, attrgetter("dtype")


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
                set_grad(leaf, None)

    def require_none_unscaled(self) -> None:
        if self.scaled and any(get_grad(leaf) is not None for leaf in self.by_name().values()):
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

    def put(self, sums: Gradients) -> list[Tensor]:
        """Moves into `.grad` those that autograd can add to, and gives them."""
        moved, leaves = [], self.by_name()
        for name, total in list(sums.items()):
            # Only a Parameter's `.grad` can be watched.
            is_fit = isinstance(leaf := leaves[name], nn.Parameter) and leaf.dtype == total.dtype
            if is_fit and get_grad(leaf) is None:
                set_grad(leaf, total)
                moved.append(sums.pop(name))
        return moved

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
        return {name: g for name, leaf in leaves if (g := get_grad(leaf)) is not None}

    def by_name(self) -> Mapping[str, Tensor]:
        shared, parameters = self.leaves.maps
        return {**shared, **parameters} if shared else parameters

    def _taken(self) -> Gradients:
        leaves = self.by_name()
        found = zip(leaves, map(get_grad, leaves.values()), strict=True)
        gradients = {name: gradient for name, gradient in found if gradient is not None}
        for name in gradients:
            set_grad(leaves[name], None)
        if {*map(_dtype_of, gradients.values())} - {self.least_dtype}:
            gradients = {name: self._widened(gradient) for name, gradient in gradients.items()}
        return unshared(gradients)

    def _widened(self, gradient: Tensor) -> Tensor:
        is_narrow = gradient.element_size() < self.least_dtype.itemsize
        return gradient.to(self.least_dtype) if is_narrow else gradient


def unshared(gradients: Gradients) -> Gradients:
    """Leaves whose views were added get views of one gradient."""
    owners = dict(zip(map(storage_of, gradients.values()), gradients, strict=True))
    for name in gradients.keys() - owners.values() if len(owners) < len(gradients) else ():
        gradients[name] = gradients[name].clone()
    return gradients


def added(left: Gradients, right: Gradients) -> Gradients:
    """In `left`'s memory."""
    if both := [name for name in left if name in right]:
        torch._foreach_add_([left[name] for name in both], [right[name] for name in both])
    return right | left
