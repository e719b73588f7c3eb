"""The arithmetic of the "mean" merge: a value's change, and the value after a change."""

from typing import Any

import torch
from torch import Tensor


def difference(new: Any, old: Any) -> Tensor | None:
    """None unless a mean of such differences makes sense."""
    if isinstance(new, float) and isinstance(old, float | int):
        new, old = _as_tensor(new), _as_tensor(old)
    if not (isinstance(new, Tensor) and isinstance(old, Tensor) and new.shape == old.shape):
        return None
    wide = torch.promote_types(old.dtype, torch.float32 if old.is_floating_point() else torch.int64)
    return torch.where(new == old, 0, new.to(wide) - _finite(old.detach()).to(wide))


def changed_by(change: Tensor, old: Any) -> Any:
    if not isinstance(old, Tensor):
        return changed_by(change, _as_tensor(old)).item()
    change = change.to(old)
    return torch.where(change == 0, old, _finite(old) + change)


def _as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def _finite(old: Tensor) -> Tensor:
    """A running minimum begins at infinity, from which no difference can be taken."""
    return old.nan_to_num(0, 0, 0) if old.is_floating_point() else old
