"""Letting autograd add a micro-batch straight into the rank's sum, so that it holds one gradient.

`.grad` is then no longer that micro-batch's own. So this is only for code that does not look at
it, which a rank's first micro-batch shows. If a later one looks, the phase is computed again.
"""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from common.state.norms import scale_
from common.step.gradients import LeafGradients, get_grad, set_grad
from common.step.sums import GradientSum

Weight = float | Tensor

_watching: set["Lender"] = set()
_lock = threading.Lock()


class Lender:
    """Of one try at a phase. `allowed` is set for each micro-batch."""

    def __init__(self, gradients: LeafGradients, total: GradientSum) -> None:
        self.gradients, self.sum = gradients, total
        self.allowed = self.is_seen = self.is_spoilt = False
        # Those that went to other ranks during the backward pass.
        self.released: list[str] = []
        self._weight: Weight | None = None
        self._is_lent = False

    @property
    def is_unseen(self) -> bool:
        """Whether the current micro-batch's `.grad` is ours alone."""
        return self._weight is not None and not self.is_seen

    def before_backward(self, weight: Weight) -> None:
        if self.is_seen or self._weight is not None or not self.allowed:
            return
        self._weight = weight
        self._watch(True)
        # A weight of 0 counts for nothing, and its gradient may be NaN.
        if isinstance(weight, Tensor) or weight:
            lent = self.gradients.put(self.sum.own)
            # The micro-batch's weight will multiply all of it.
            scale_(lent, 1 / weight)
            self._is_lent = bool(lent)

    def release(self, names: Iterable[str]) -> None:
        """Frees gradients that the sum has taken."""
        for name in self.gradients.in_place(names) if self.is_unseen else ():
            set_grad(self.gradients.leaves[name], None)
            self.released.append(name)

    def end(self, weight: Weight | None = None) -> None:
        """Of the micro-batch. Without its weight, it is given up."""
        if self._is_lent or self.released:
            is_same = weight is self._weight or (type(weight) is float and weight == self._weight)
            self.is_spoilt |= self.is_seen or not is_same
        if self.is_unseen:
            self._watch(False)
        self._weight, self._is_lent, self.released = None, False, []

    def _watch(self, is_on: bool) -> None:
        with _lock:
            (_watching.add if is_on else _watching.discard)(self)
            if _watching:
                nn.Parameter.grad = _WATCHED  # type: ignore[assignment]
            else:
                del nn.Parameter.grad

    def _notice(self) -> None:
        self.is_seen = True
        self._watch(False)
        for name in self.released:
            set_grad(leaf := self.gradients.leaves[name], torch.zeros_like(leaf))


def _noticed(parameter: Tensor) -> Tensor:
    for lender in list(_watching):
        if any(leaf is parameter for leaf in lender.gradients.leaves.maps[1].values()):
            lender._notice()
    return parameter


_WATCHED = property(lambda p: get_grad(_noticed(p)), lambda p, new: set_grad(_noticed(p), new))
