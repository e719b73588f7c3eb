"""Restoring a tracked dictionary so that the script's own names for its contents stay true."""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.distributed.slices import local

_CONTAINERS = (dict, list, deque, set)


class Originals:
    """What was in it when it was tracked. Whatever is still there has been changed in place."""

    def __init__(self, held: object) -> None:
        self._at: dict[str, Callable[[], object]] = {
            path: _reference_to(value) for path, value in _mutables(held, "")
        }

    def replaced_in(self, held: object) -> list[str]:
        now = dict(_mutables(held, ""))
        return [path for path, then in self._at.items() if path in now and now[path] is not then()]


def restored_in_place(old: Any, new: Any, replaced: Collection[str], path: str = "") -> Any:
    """`old` with the contents of `new`; or `new`, where training has put another in its place."""
    if path and (path in replaced or type(old) is not type(new)):
        return new
    if isinstance(old, Tensor | np.ndarray):
        return _overwritten(old, new)
    inner = dict(_items(old))
    items = [
        (
            key,
            restored_in_place(inner[key], value, replaced, f"{path}/{key!r}")
            if key in inner
            else value,
        )
        for key, value in _items(new)
    ]
    if not isinstance(old, _CONTAINERS):
        return tuple(value for _, value in items) if type(new) is tuple else new
    old.clear()
    if isinstance(old, dict):
        for key, value in items:
            old[key] = value
    elif isinstance(old, set):
        old.update(new)
    else:
        old.extend(value for _, value in items)
    return old


def _overwritten(old: Any, new: Any) -> Any:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    # A constant may be read-only, or expanded.
    if isinstance(old, Tensor) and not torch.equal(_bits_of(old), _bits_of(new)):
        old.copy_(new)
    elif isinstance(old, np.ndarray) and old.tobytes() != new.tobytes():
        old[...] = new
    return old


def _bits_of(tensor: Tensor) -> Tensor:
    return local(tensor).detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)


def _mutables(value: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, (Tensor, np.ndarray, *_CONTAINERS)):
        yield path, value
    for key, inner in _items(value):
        yield from _mutables(inner, f"{path}/{key!r}")


def _reference_to(value: object) -> Callable[[], object]:
    return (lambda: value) if isinstance(value, _CONTAINERS) else weakref.ref(value)
