"""The parameters, buffers and attributes of modules, and telling quickly which have changed.

This goes by identity and by torch's count of writes. `Copies` adds the contents.
"""

import hashlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.distributed.slices import is_sharded
from common.state.digests import digest_of
from common.state.generators import bytes_of, is_generator
from common.state.nested import has_state_dict
from common.torch_internals import buffers_written_by, weights_derived_by

# A transient buffer is one that is not persistent.
PARAMETER, BUFFER, TRANSIENT, ATTRIBUTE = "parameter", "buffer", "transient", "attribute"
ABSENT = object()

_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
_ATOMS = (type(None), bool, int, float, str, bytes, np.number, np.bool_, torch.dtype, torch.device)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
# A larger value, such as a vocabulary, is not looked into.
_MOST_ITEMS = 1000
_writes_to = attrgetter("_version")


class Address(NamedTuple):
    """The same on every rank. The trainer's own `owner` is empty."""

    owner: str
    kind: str
    key: str

    def __str__(self) -> str:
        return f"{self.owner or 'self'}.{self.key}"

    @property
    def is_soft(self) -> bool:
        """Whether state_dict() leaves it out."""
        return self.kind in (TRANSIENT, ATTRIBUTE)


class Slot:
    """One value, as it was when this was made. It `is_plain` if it can be copied and stored."""

    def __init__(self, address: Address, holder: dict[str, Any]) -> None:
        self.address = address
        self.holder = holder
        self.value = holder.get(address.key, ABSENT)
        self.containers: list[tuple[Any, Any]] = []
        self.tensors: list[Tensor] = []
        self.has_generator = False
        self._room = _MOST_ITEMS
        self.is_plain = self._look_into(self.value)
        if not self.is_plain and address.kind == ATTRIBUTE:
            self.containers, self.tensors = [], []

    @property
    def now(self) -> "Slot":
        return Slot(self.address, self.holder)

    @property
    def is_rebound(self) -> bool:
        return self.holder.get(self.address.key, ABSENT) is not self.value

    @property
    def digest(self) -> str:
        """Of the value's present contents."""
        return self.digest_by(digest_of)()

    def digest_by(self, of_tensor: Callable[[Tensor], object]) -> Callable[[], str]:
        """Reads the contents now, and hashes them when asked."""
        value = self.value
        described = _described(value, of_tensor) if self.is_plain else type(value).__name__
        return lambda: hashlib.blake2b(repr(described).encode(), digest_size=8).hexdigest()

    def is_intact(self) -> bool:
        return not self.is_rebound and not any(
            len(live) != len(then) or any(map(is_not, _items(live), _items(then)))
            for live, then in self.containers
        )

    def put_back(self) -> None:
        """All but the contents of its tensors."""
        if self.value is ABSENT:
            self.holder.pop(self.address.key, None)
        else:
            self.holder[self.address.key] = self.value
        for live, then in self.containers:
            refill(live, then)

    def _look_into(self, value: Any) -> bool:
        if isinstance(value, _ATOMS):
            return True
        if isinstance(value, Tensor):
            is_plain = type(value) is Tensor and not value.requires_grad
            if value.layout != torch.strided or value.is_meta or value.is_inference():
                return False
            self.tensors.append(value)
            return is_plain and not value.is_quantized
        if type(value) is np.ndarray:
            with suppress(TypeError, ValueError):
                self.tensors += [torch.from_numpy(value)] if value.flags.writeable else []
                return value.dtype.kind in "biuf"
            return False
        if is_generator(value):
            self.has_generator = True
            return True
        if type(value) not in (*_CONTAINERS, tuple, torch.Size):
            return False
        self._room -= len(value) + 1
        if self._room < 0:
            return False
        if not isinstance(value, tuple):
            self.containers.append((value, value.copy()))
        keys = value if isinstance(value, dict) else ()
        return all(map(self._look_into, chain(keys, _items(value))))


class Slots:
    """Those of all `owners`, by their paths. What is `tracked` has a part of its own."""

    def __init__(self, owners: Mapping[str, object], tracked: Container[int]) -> None:
        self.owners = owners
        self.tracked = tracked
        # If False, only what is likely to change is looked at in torch's own layers.
        self.looks_closely = True
        self._readings = [_Reading(path, owner, tracked) for path, owner in owners.items()]
        self._join()

    def __iter__(self) -> Iterator[Slot]:
        return chain.from_iterable(reading.slots.values() for reading in self._readings)

    def afresh(self) -> "Slots":
        return Slots(self.owners, self.tracked)

    def at(self, address: Address) -> Slot:
        return Slot(address, _holders_of(self.owners[address.owner])[address.kind])

    def changed(self) -> list[Slot]:
        """Since the last `refresh`. Writes to parameters are left out."""
        return self._changed_in(self._touched())

    def refresh(self) -> list[Slot]:
        """Returns what had changed, as it was before."""
        touched = self._touched()
        changed = self._changed_in(touched)
        for number in touched:
            old = self._readings[number]
            self._readings[number] = _Reading(old.path, old.owner, self.tracked, has_changed=True)
        if touched:
            self._join()
        elif changed:
            self.forget_writes()
        return changed

    def forget_writes(self) -> None:
        self._writes = list(map(_writes_to, self._tensors))

    def writes_to_parameters(self) -> list[int]:
        return list(map(_writes_to, self._parameters))

    def put(self, address: Address, value: Any, is_rebound: bool) -> None:
        """Unless it `is_rebound`, whatever else refers to the old value gets the new one too."""
        slot = self.at(address)
        old = slot.value
        if isinstance(old, torch.device) and isinstance(value, torch.device):
            return  # It says where this rank computes, as a metric's does.
        if is_rebound or type(old) is not type(value):
            slot.holder[address.key] = value
            if address.kind == TRANSIENT:
                vars(self.owners[address.owner])["_non_persistent_buffers_set"].add(address.key)
        elif isinstance(old, Tensor) and (old.shape, old.dtype) == (value.shape, value.dtype):
            old.detach().copy_(value)
        elif isinstance(old, Tensor):
            old.data = value
        elif isinstance(old, np.ndarray) and old.shape == value.shape:
            old[...] = value
        elif isinstance(old, _CONTAINERS):
            refill(old, value.copy())
        else:
            slot.holder[address.key] = value

    def _join(self) -> None:
        """One flat list of everything is compared far faster than each module's own."""
        readings = self._readings
        self._look = _Look.of_all([reading.look for reading in readings])
        self._glance = _Look.of_all([reading.glance for reading in readings])
        # Each tensor's slot, in the order of the tensors.
        self.with_tensors = [*chain.from_iterable(reading.with_tensors for reading in readings)]
        self._tensors = [*chain.from_iterable(reading.tensors for reading in readings)]
        self.parameters = [*chain.from_iterable(reading.parameters for reading in readings)]
        self._parameters = [slot.value for slot in self.parameters]
        self.forget_writes()

    def _touched(self) -> list[int]:
        if (self._look if self.looks_closely else self._glance).is_same():
            return []
        looks = (r.look if self.looks_closely else r.glance for r in self._readings)
        return [number for number, look in enumerate(looks) if not look.is_same()]

    def _changed_in(self, touched: list[int]) -> list[Slot]:
        found = [slot for n in touched for slot in self._readings[n].changed(self.tracked)]
        if (writes := list(map(_writes_to, self._tensors))) != self._writes:
            triples = zip(self.with_tensors, writes, self._writes, strict=True)
            found += [slot for slot, now, then in triples if now != then]
        return list(dict.fromkeys(found))


class _Look(NamedTuple):
    """Enough to tell, without a Python loop, that no slot has been added, rebound or refilled."""

    holders: list[dict[str, Any]]
    keys: list[str]
    values: list[Any]
    sized: list[Any]
    sizes: list[int]
    # Of the containers that the values hold.
    views: list[Iterable[Any]]
    items: list[Any]

    @classmethod
    def at(cls, slots: list[Slot], holders: Iterable[dict[str, Any]]) -> "_Look":
        containers = [live for slot in slots for live, _ in slot.containers]
        sized, views = [*holders, *containers], list(map(_items, containers))
        return cls(
            holders=[slot.holder for slot in slots],
            keys=[slot.address.key for slot in slots],
            values=[slot.value for slot in slots],
            sized=sized,
            sizes=list(map(len, sized)),
            views=views,
            items=[*chain.from_iterable(views)],
        )

    @classmethod
    def of_all(cls, looks: list["_Look"]) -> "_Look":
        fields = range(len(cls._fields))
        return cls._make([*chain.from_iterable(look[n] for look in looks)] for n in fields)

    def is_same(self) -> bool:
        return (
            list(map(len, self.sized)) == self.sizes
            and not any(map(is_not, map(dict.get, self.holders, self.keys), self.values))
            and not any(map(is_not, chain.from_iterable(self.views), self.items))
        )


class _Reading:
    """The slots of one module, or of the trainer."""

    def __init__(
        self, path: str, owner: object, tracked: Container[int], has_changed: bool = False
    ) -> None:
        self.path, self.owner = path, owner
        holders = _holders_of(owner)
        self.slots = {a: Slot(a, holders[a.kind]) for a in _addresses_in(path, owner, tracked)}
        slots = list(self.slots.values())
        growing = [holders[kind] for kind in (ATTRIBUTE, BUFFER) if kind in holders]
        self.look = self.glance = _Look.at(slots, growing)
        if type(owner).__module__.startswith("torch.nn.") and not has_changed:
            self.glance = _Look.at(list(filter(_may_be_set, slots)), ())
        self.parameters = [s for s in slots if s.address.kind == PARAMETER and s.tensors]
        others = [slot for slot in slots if slot.address.kind != PARAMETER]
        self.with_tensors = [slot for slot in others for _ in slot.tensors]
        self.tensors = [tensor for slot in others for tensor in slot.tensors]

    def changed(self, tracked: Container[int]) -> Iterator[Slot]:
        for slot in self.slots.values():
            # FSDP2 swaps whole and sharded parameters.
            if not (slot.is_intact() or is_sharded(slot.value) or is_sharded(slot.now.value)):
                yield slot
        holders = _holders_of(self.owner)
        for address in _addresses_in(self.path, self.owner, tracked):
            if address not in self.slots:
                new = Slot(address, {})
                new.holder = holders[address.kind]
                yield new


def _may_be_set(slot: Slot) -> bool:
    """In a layer of torch's: its mode, a rate such as dropout's, or a buffer; but not its sizes."""
    _, kind, key = slot.address
    return kind != PARAMETER and (key == "training" or isinstance(slot.value, float | Tensor))


def _holders_of(owner: object) -> dict[str, dict[str, Any]]:
    own = {ATTRIBUTE: vars(owner)}
    if not isinstance(owner, nn.Module):
        return own
    return own | {PARAMETER: owner._parameters, BUFFER: owner._buffers, TRANSIENT: owner._buffers}


def _addresses_in(path: str, owner: object, tracked: Container[int]) -> list[Address]:
    if not isinstance(owner, nn.Module):
        return [
            Address(path, ATTRIBUTE, key)
            for key, value in vars(owner).items()
            if not (isinstance(value, Tensor) or has_state_dict(value) or id(value) in tracked)
        ]
    torchs = {*buffers_written_by(owner), *weights_derived_by(owner), *_TORCHS_OWN}
    transient = owner._non_persistent_buffers_set
    kinds = {
        **dict.fromkeys(vars(owner), ATTRIBUTE),
        **dict.fromkeys(owner._parameters, PARAMETER),
        **{key: TRANSIENT if key in transient else BUFFER for key in owner._buffers},
    }
    return [Address(path, kind, key) for key, kind in kinds.items() if key not in torchs]


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _described(value: Any, of_tensor: Callable[[Tensor], object]) -> object:
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, Tensor):
        return value.dtype, value.shape, of_tensor(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else value
        return [_described(item, of_tensor) for item in items]
    return _described(bytes_of(value), of_tensor) if is_generator(value) else value
