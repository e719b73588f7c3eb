"""Fingerprints of a whole state, which are cheap enough to take before every step.

They go by contents, since torch does not count writes through `.data` or NumPy.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_not, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.distributed.slices import local
from common.state.digests import column_sums, summary_of
from common.state.nested import expanded, has_state_dict, packed

# Tensors are joined up to this size, which fits a CPU's cache. On a card, launches cost more.
_JOINED_ON_A_CPU, _JOINED_ON_A_CARD = 1 << 20, 1 << 26
# Up to this size, keeping the joined copy is cheaper than summing it.
_KEPT_BYTES = 1 << 16
# A CPU sums 32 columns at once, and the prime tells rows that have changed places.
_COLUMNS = 32 * 31
_PLAIN = {type(None), bool, int, float, str}


class Fingerprint(NamedTuple):
    """Of one part. The summaries stay on their devices, so that no step waits for them."""

    values: object
    summaries: list[Tensor]

    def equals(self, other: "Fingerprint") -> bool:
        pairs = zip(self.summaries, other.summaries, strict=True)
        return (
            self.values == other.values
            and len(self.summaries) == len(other.summaries)
            and all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)
        )


Fingerprints = dict[str, Fingerprint]


def changed_parts(before: Fingerprints, after: Fingerprints) -> set[str]:
    return {name for name in before.keys() & after.keys() if not before[name].equals(after[name])}


class Fingerprinter:
    """Takes fingerprints, and keeps what does not change between them."""

    def __init__(self) -> None:
        self._readers: dict[str, _PartReader] = {}

    def of(self, parts: Mapping[str, object]) -> Fingerprints:
        for name in parts.keys() - self._readers.keys():
            self._readers[name] = _PartReader(parts[name])
        return {name: self._readers[name].read(part) for name, part in parts.items()}


class _PartReader:
    def __init__(self, part: object) -> None:
        modules = list(part.modules()) if isinstance(part, nn.Module) else []
        self._holders = [held for m in modules for held in (m._parameters, m._buffers) if held]
        self._with_extra_state = [
            m for m in modules if type(m).get_extra_state is not nn.Module.get_extra_state
        ]
        # What the part held at the last read, and of that, the dense tensors and the rest.
        self._found: list[Any] = []
        self._tensors: list[Tensor] = []
        self._others: list[Any] = []
        self._addresses: list[int] = []
        self._joined: list[list[Tensor]] = []
        self._tables: list[Tensor] = []
        self._apart: list[int] = []

    def read(self, part: Any) -> Fingerprint:
        found: list[Any] = []
        if isinstance(part, nn.Module):
            found = [*chain.from_iterable([held.values() for held in self._holders])]
            rest: object = [module.get_extra_state() for module in self._with_extra_state]
        elif isinstance(part, Optimizer):
            states = [s.values() if isinstance(s, dict) else [s] for s in part.state.values()]
            found = [*chain.from_iterable(states)]
            rest = [{**group, "params": len(group["params"])} for group in part.param_groups]
        else:
            rest = expanded(part.state_dict() if has_state_dict(part) else part)
        if len(found) != len(self._found) or any(map(is_not, found, self._found)):
            self._found, self._others = found, [v for v in found if not isinstance(v, Tensor)]
            self._tensors = [v for v in found if isinstance(v, Tensor) and not v.is_sparse]
        more: list[Tensor] = []
        values = values_in([self._others, rest], more)
        dense = self._tensors + [tensor for tensor in more if not tensor.is_sparse]
        return Fingerprint(values, self._summaries(dense))

    def _summaries(self, tensors: list[Tensor]) -> list[Tensor]:
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            self._addresses = addresses
            self._arrange(tensors)
        joined = map(_summary_of_group, self._joined)
        apart = map(summary_of, map(tensors.__getitem__, self._apart))
        return [*joined, *map(methodcaller("sum", 0), self._tables), *apart]

    def _arrange(self, tensors: list[Tensor]) -> None:
        """Sorts the tensors into tables, groups of flat views, and those that have no view."""
        by_device: dict[torch.device, list[Tensor]] = {}
        self._tables, self._apart = [], []
        for number, tensor in enumerate(tensors):
            if local(tensor) is tensor and _is_dense(tensor):
                raw = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
                # A large one is summed where it lies.
                if len(raw) >= _joined_bytes(raw) // 4 and raw.storage_offset() % 8 == 0:
                    rows, raw = raw.tensor_split([len(raw) - len(raw) % (8 * _COLUMNS)])
                    self._tables.append(rows.view(torch.int64).view(-1, _COLUMNS))
                by_device.setdefault(tensor.device, []).append(raw)
            else:
                self._apart.append(number)
        self._joined = [group for views in by_device.values() for group in _in_groups(views)]


def _summary_of_group(views: list[Tensor]) -> Tensor:
    if len(views) == 1:
        return column_sums(views[0])
    joined = torch.cat(views)
    return joined if joined.numel() <= _KEPT_BYTES else column_sums(joined)


def _joined_bytes(tensor: Tensor) -> int:
    return _JOINED_ON_A_CPU if tensor.device.type == "cpu" else _JOINED_ON_A_CARD


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _in_groups(views: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: list[list[Tensor]] = []
    room = 0
    for view in views:
        if len(view) >= _joined_bytes(view):
            groups.insert(0, [view])
            continue
        if len(view) > room or not groups:
            groups.append([])
            room = _joined_bytes(view)
        groups[-1].append(view)
        room -= len(view)
    return groups


def values_in(value: object, tensors: list[Tensor]) -> object:
    """Something that compares equal while `value` stays the same. Its tensors join `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return None
    if type(value) in (dict, list, tuple) and (plain := packed(value)):
        return plain
    if isinstance(value, Mapping):
        return [*value], values_in([*value.values()], tensors)
    if isinstance(value, list | tuple | deque):
        # As text, since NaN does not equal itself.
        return [repr(v) if type(v) in _PLAIN else values_in(v, tensors) for v in value]
    return value.tobytes() if hasattr(value, "tobytes") else repr(value)
