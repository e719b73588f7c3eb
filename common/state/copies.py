"""Copies of buffers, by which a write is noticed and undone, also one through `.data`."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from common.state.slots import Slot

# Buffers may be whole quantised models, so only the smallest are copied, up to this size in all.
MOST_BYTES = 64 << 20


def within_budget(slots: Iterable[Slot]) -> list[Slot]:
    chosen, room = [], MOST_BYTES
    sized = ((sum(t.nbytes for t in s.tensors), s) for s in dict.fromkeys(slots) if s.is_plain)
    for size, slot in sorted(sized, key=lambda pair: pair[0]):
        if (room := room - size) >= 0:
            chosen.append(slot)
    return chosen


class Copies:
    """Of these slots' tensors, as they are now. `earlier` ones may spare making views again."""

    def __init__(self, slots: list[Slot], earlier: "Copies | None" = None) -> None:
        self.slots = slots
        self._tensors = [tensor for slot in slots for tensor in slot.tensors]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        self._aliases: list[Tensor]
        self._views: dict[torch.device, dict[int, Tensor]]
        if earlier and (earlier.slots, earlier._addresses) == (slots, self._addresses):
            self._aliases, self._views = earlier._aliases, earlier._views
        else:
            self._aliases, self._views = [tensor.data for tensor in self._tensors], {}
            for number, alias in enumerate(self._aliases):
                self._views.setdefault(alias.device, {})[number] = _bytes_of(alias)
        self._joined = self._join()

    def covers(self, slot: Slot) -> bool:
        return all(id(tensor) in self._numbers for tensor in slot.tensors)

    def differences(self) -> list[Tensor]:
        """Some of these are true if anything has been written. They need no wait for a GPU."""
        pairs = zip(self._join(), self._joined, strict=True)
        found = [(now != then).any() for now, then in pairs]
        has_moved = [tensor.data_ptr() for tensor in self._tensors] != self._addresses
        return [torch.tensor(True, device="cpu")] if has_moved else found

    def changed(self) -> list[Slot]:
        if not any(self.differences()):
            return []
        return [slot for slot in self.slots if any(map(self._differs, slot.tensors))]

    def put_back(self, slot: Slot) -> None:
        slot.put_back()
        for tensor in slot.tensors:
            if (number := self._numbers.get(id(tensor))) is not None:
                if not tensor.is_set_to(alias := self._aliases[number]):
                    tensor.data = alias
                view, copy = self._pieces[number]
                view.copy_(copy)

    def _join(self) -> list[Tensor]:
        return [torch.cat(list(views.values())) for views in self._views.values()]

    def _differs(self, tensor: Tensor) -> bool:
        number = self._numbers[id(tensor)]
        return tensor.data_ptr() != self._addresses[number] or not torch.equal(
            *self._pieces[number]
        )

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(tensor): number for number, tensor in enumerate(self._tensors)}

    @cached_property
    def _pieces(self) -> dict[int, tuple[Tensor, Tensor]]:
        """The live bytes and the copied ones."""
        pieces: dict[int, tuple[Tensor, Tensor]] = {}
        for views, joined in zip(self._views.values(), self._joined, strict=True):
            copies = joined.split([len(view) for view in views.values()])
            pieces |= {n: (views[n], copy) for n, copy in zip(views, copies, strict=True)}
        return pieces


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last, whatever its strides."""
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1]).view(torch.uint8)
