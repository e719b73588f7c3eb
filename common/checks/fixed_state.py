"""What no micro-batch may change: parameters, and all that is tracked besides modules."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.errors import Failure
from common.state.copies import MOST_BYTES
from common.state.digests import summary_of
from common.state.fingerprint import values_in
from common.state.nested import expanded, has_state_dict
from common.state.slots import PARAMETER, Address, Slot, Slots
from common.state.state import State
from common.text import some_of


class FixedState:
    """As a phase finds it. Counting writes misses those through `.data`; contents do not."""

    def __init__(
        self, state: State, parts: Mapping[str, object], slots: Slots, by_contents: list[Slot]
    ) -> None:
        self.state, self.slots = state, slots
        self._writes = slots.writes_to_parameters()
        self._values = dict(self._values_in(parts))
        closely = {str(slot.address): slot.tensors for slot in by_contents}
        self._slots = {str(slot.address): slot for slot in by_contents}
        if closely:
            closely |= {name: tensors for name, (_, tensors) in self._values.items()}
        self._contents = {name: (tensors, _summaries(tensors)) for name, tensors in closely.items()}
        self._pairs: list[tuple[str, Tensor, Tensor]] = []

    def require_unwritten(self) -> None:
        if (writes := self.slots.writes_to_parameters()) != self._writes:
            triples = zip(self.slots.parameters, writes, self._writes, strict=True)
            raise _changed_parameters(slot for slot, now, then in triples if now != then)

    def require_same_values(self, parts: Mapping[str, object]) -> None:
        now, then = dict(self._values_in(parts)), self._values
        names = [
            name
            for name in then | now
            if name not in now or name not in then or now[name][0] != then[name][0]
        ]
        if names:
            raise _changed_values(names)
        for name, (tensors, before) in self._contents.items():
            after = _summaries(now[name][1] if name in now else tensors)
            self._pairs += [(name, *pair) for pair in zip(before, after, strict=False)]

    def differences(self) -> Iterator[Tensor]:
        """After `require_same_values`: some are true if contents have changed."""
        for device in {before.device for _, before, _ in self._pairs}:
            pairs = [pair for _, *pair in self._pairs if pair[0].device == device]
            before, after = (torch.cat(side) for side in zip(*pairs, strict=True))
            yield (
                (before != after).any()
                if before.shape == after.shape
                else torch.tensor(True, device="cpu")
            )

    def require_same_contents(self, but: Container[Address]) -> None:
        names = [name for name, before, after in self._pairs if not torch.equal(before, after)]
        slots = [self._slots[name] for name in names if name in self._slots]
        require_undoable([slot for slot in slots if slot.address not in but], lambda slot: False)
        if values := [name for name in names if name not in self._slots]:
            raise _changed_values(values)

    def _values_in(
        self, parts: Mapping[str, Any]
    ) -> Iterator[tuple[str, tuple[object, list[Tensor]]]]:
        for name, part in parts.items():
            if isinstance(part, nn.Module) or name not in self.state.parts:
                continue
            entries = {name: part}
            if isinstance(part, Optimizer):
                entries[name] = [{**group, "params": None} for group in part.param_groups]
            elif has_state_dict(part):
                entries[name] = part.state_dict()
            elif isinstance(part, dict):
                entries = {f"{name}[{key!r}]": value for key, value in part.items()}
            for label, value in entries.items():
                tensors: list[Tensor] = []
                whole = expanded(value, self.state.names.part_names)
                plain = values_in(whole, tensors)
                writes = [0 if t.is_inference() else t._version for t in tensors]
                # A state_dict() may make new tensors each time.
                is_live = whole is value and not has_state_dict(part)
                places = list(map(id, tensors)) if is_live else []
                yield label, ((plain, writes, places), tensors)


def require_undoable(slots: list[Slot], is_copied: Callable[[Slot], bool]) -> None:
    if parameters := [slot for slot in slots if slot.address.kind == PARAMETER]:
        raise _changed_parameters(parameters)
    if large := [str(slot.address) for slot in slots if slot.is_intact() and not is_copied(slot)]:
        raise Failure(
            f"A micro-batch changes {some_of(large)}. That cannot be undone, since only "
            f"{MOST_BYTES >> 20} MiB of buffers are copied unasked.",
            'Before the loop, call anyrank.merge_buffers(module, "first") on its module.',
        )


def _changed_values(names: list[str]) -> Failure:
    return Failure(
        f"A micro-batch changes {some_of(names)}. Each rank would change it for its own share of "
        "the batch alone.",
        "Move that line out of the inner loop or the loss function, to where it runs once a step. "
        "There, step.samples_seen counts samples. For a metric, use step.log().",
    )


def _changed_parameters(slots: Iterable[Slot]) -> Failure:
    return Failure(
        f"A micro-batch changes {some_of([str(slot.address) for slot in slots])}. Parameters may "
        "change only between phases, or ranks would compute with different weights.",
        "Move that line to after optimizer.step(), under torch.no_grad(); and before the loop too, "
        "if the first step needs it. Or let forward() compute with a changed copy. "
        "For an embedding's max_norm, use torch.renorm there.",
    )


def _summaries(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [summary_of(tensor) for tensor in tensors if tensor.layout == torch.strided]
