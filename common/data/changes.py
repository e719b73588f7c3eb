"""Noticing that a script has changed its dataset or its sampler, as set_epoch() does."""

from collections.abc import Mapping
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from common.state.digests import digest_of
from common.state.generators import is_generator
from common.walking import MOST_ITEMS, MOST_OBJECTS, held_by, reachable

_DEPTH, _MOST_BYTES, _SAMPLES = 7, 4 << 20, 8


class Look:
    """What some objects hold now. Unless `is_whole`, a change may be out of its sight."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        found = [held for _, held in reachable(roots, _DEPTH, through_code=True)]
        self.is_whole = len(found) < MOST_OBJECTS and all(map(_is_transparent, found))
        arrays = (held for held in found if _is_small_array(held))
        self._digests = [digest_of(a) if torch.is_tensor(a) else hash(a.tobytes()) for a in arrays]  # type: ignore[attr-defined]
        self._values = [*roots.values(), *chain(*(held_by(h, True).values() for h in found))]

    def is_like(self, other: "Look") -> bool:
        return (self._digests, len(self._values)) == (other._digests, len(other._values)) and all(
            map(_is_same, self._values, other._values)
        )


class Glance:
    """The attributes of a dataset and of those that it wraps, which are cheap to compare.

    `samples` adds a few items of each list and array, by which a shuffle in place shows.
    """

    def __init__(self, dataset: object, samples: bool = False) -> None:
        self._samples = samples
        inner = (held for _, held in reachable({"": dataset}, 3) if issubclass(type(held), Dataset))
        self._holders = [vars(held) for held in (dataset, *inner) if type(held).__dictoffset__]
        self._values = self._now()

    def has_changed(self) -> bool:
        """Since the last call."""
        before, self._values = self._values, (now := self._now())
        return len(now) != len(before) or not (
            all(map(is_, now, before)) or all(map(_is_same, now, before))
        )

    def _now(self) -> list[Any]:
        values = [*chain.from_iterable(map(dict.values, self._holders))]
        return [*values, *chain.from_iterable(map(_some_of, values))] if self._samples else values


def _some_of(held: Any) -> list[Any]:
    if type(held) is list:
        return held[:: len(held) // _SAMPLES + 1]
    if type(held) is np.ndarray:
        return [hash(held.flat[:: held.size // _SAMPLES + 1].tobytes())]
    return [held._version] if type(held) is Tensor and not held.is_inference() else []


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) in (int, float, str) and one == other)


def _is_small_array(held: Any) -> bool:
    is_dense = type(held) is Tensor and held.layout == torch.strided and not held.is_meta
    is_numpy = type(held) is np.ndarray and held.dtype != object
    return (is_dense or is_numpy) and held.nbytes <= _MOST_BYTES


def _is_transparent(held: Any) -> bool:
    kind = type(held)
    if issubclass(kind, Tensor | np.ndarray):
        return _is_small_array(held)
    if issubclass(kind, dict | list | tuple):
        return len(held) <= MOST_ITEMS
    is_code = callable(held) or hasattr(kind, "__get__")
    has_attributes = bool(kind.__dictoffset__) and kind.__module__ != "ctypes"
    return is_code or has_attributes or kind is range or is_generator(held)
