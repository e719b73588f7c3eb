"""What training changes in modules, but state_dict() leaves out: train() and eval() modes, plain
attributes, and buffers that are not persistent. A checkpoint keeps rank 0's.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from common.errors import Refusal
from common.state.copies import Copies, within_budget
from common.state.nested import absorbed, expanded
from common.state.progress import ATTRIBUTES
from common.state.slots import PARAMETER, Address, Slot, Slots
from common.state.values import Encoder, Record, decode


class Attributes:
    """Make this when training begins. Only what differs from then is saved."""

    def __init__(self, slots: Slots, device: torch.device) -> None:
        self.slots = slots
        self.device = device
        # Of those that forward passes write: caches and the like, and those that carry state.
        self.scratch: set[Address] = set()
        self.stateful: set[Address] = set()
        self._first = {s.address: (s, s.digest) for s in slots if s.address.is_soft}

    def is_its_own(self, slot: Slot) -> bool:
        """Whether a module keeps it for itself, so that it is neither saved nor put back."""
        address = slot.address
        if address in self.stateful or address.key == "training":
            return False
        # A private flag often says that something else has been done, such as adding a hook.
        is_flag = address.key.startswith("_") and isinstance(slot.now.value, bool)
        return is_flag or address in self.scratch

    def capture(self) -> tuple[dict[str, Tensor], Record]:
        changed = [s for s in self.slots.afresh() if self._differs(s) and not self.is_its_own(s)]
        encoder, values = Encoder(ATTRIBUTES, self.device), []
        for slot in sorted(with_whole_owners(changed), key=lambda slot: slot.address):
            first = self._first.get(slot.address)
            tree = encoder.encode(expanded(slot.value), str(slot.address))
            values.append([slot.address, not first or first[0].is_rebound, tree])
        record = {"values": values, "stateful": sorted(self.stateful)}
        return encoder.tensors, {key: value for key, value in record.items() if value}

    def restore(self, tensors: Mapping[str, Tensor], record: Record, modes: bool = True) -> None:
        self.stateful |= {Address(*address) for address in record.get("stateful", ())}
        for where, is_rebound, tree in record.get("values", ()):
            address = Address(*where)
            is_wanted = address.is_soft and (modes or address.key != "training")
            if is_wanted and address.owner in self.slots.owners:
                try:
                    live = self.slots.at(address).value
                    value = absorbed(decode(tree, tensors, self.device), live, str(address))
                except Refusal:
                    continue  # A generator that is made later on. The witness tells if it matters.
                self.slots.put(address, value, is_rebound)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Round side work, whose forward passes must leave no trace in buffers or attributes."""
        undo = self.way_back()
        try:
            yield
        finally:
            undo()

    def way_back(self) -> Callable[[], None]:
        """A function that makes buffers and attributes what they are now."""
        slots = self.slots.afresh()
        copies = Copies(within_budget(slots.with_tensors))

        def undo() -> None:
            for slot in dict.fromkeys([*slots.changed(), *copies.changed()]):
                if slot.address.kind != PARAMETER and not self.is_its_own(slot):
                    copies.put_back(slot)

        return undo

    def _differs(self, slot: Slot) -> bool:
        first = self._first.get(slot.address)
        if not (first and slot.is_plain):
            return slot.address.is_soft and (not first or first[0].is_rebound)
        is_constant = slot.value is first[0].value and isinstance(slot.value, int | float | str)
        return not is_constant and slot.digest != first[1]


def with_whole_owners(changed: list[Slot]) -> list[Slot]:
    """Those that can be copied. In a module, a cache's length is of no use without the cache."""
    broken = {slot.address.owner for slot in changed if not slot.is_plain} - {""}
    return [
        slot
        for slot in changed
        if slot.is_plain and (slot.address.owner not in broken or slot.address.key == "training")
    ]
