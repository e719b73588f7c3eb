"""A run's state as named parts: capturing it, and putting it back."""

import logging
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.distributed.slices import as_stored, fitted, is_sharded, local
from common.errors import Refusal
from common.state.attributes import Attributes
from common.state.digests import digest_of
from common.state.hyperparameters import Changes
from common.state.names import StateNames
from common.state.parts import HelperPart, Part, Stateful, part_for
from common.state.progress import ATTRIBUTES
from common.state.schedules import follow_new_schedules
from common.state.slots import Slots
from common.state.values import Record
from common.text import some_of

# One dictionary for each part of the state, and so for each file of a checkpoint.
Tensors = dict[str, dict[str, Tensor]]

# Frozen weights of fewer bytes are not worth a file outside the checkpoint.
_LEAST_FROZEN = 64 << 10

log = logging.getLogger("anyrank")


@dataclass
class Captured:
    """`frozen` holds what a run stores only once, and `tensors` lacks it."""

    tensors: Tensors = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    frozen: Tensors = field(default_factory=dict)

    def without_attributes(self) -> "Captured":
        """Those may rightly differ between ranks until the next phase, or not be finite."""
        tensors = {part: of for part, of in self.tensors.items() if part != ATTRIBUTES}
        records = {part: of for part, of in self.records.items() if part != ATTRIBUTES}
        return Captured(tensors, records, self.frozen)


class State:
    def __init__(
        self,
        trainer: object,
        parts: Mapping[str, Stateful],
        device: torch.device | None = None,
        save_frozen: bool = True,
        digest: Callable[[Tensor], str] = digest_of,
    ) -> None:
        self.digest = digest
        self.device = device or torch.device("cpu")
        self.save_frozen = save_frozen
        self.parts: dict[str, Stateful] = {}
        self.names = StateNames(trainer, {})
        # Hyperparameters that this attempt constructed otherwise than the last.
        self.changes: Changes = {}
        # None until training begins.
        self.attributes: Attributes | None = None
        self.is_training = False
        self._trainer = {"": trainer} if trainer else {}
        self._parts: dict[str, Part] = {}
        # For each module, the digests of the parameters that have not changed so far.
        self.unchanged: dict[str, dict[str, str]] = {}
        self._first_shapes: dict[str, dict[str, torch.Size]] = {}
        self.add(parts)

    def add(self, parts: Mapping[str, Stateful]) -> None:
        """What cannot be saved is refused here."""
        is_late = bool(self.names.optimizers)
        self.names.extend(parts)
        for name, held in parts.items():
            if isinstance(held, Optimizer):
                self.names.names_in(held, name)
            part = self._parts[name] = part_for(name, held, self.names, self.device)
            part.capture()
            if isinstance(part, HelperPart):
                part.is_built_late = is_late
            self.parts[name], self._first_shapes[name] = held, _shapes_of_buffers(held)
        if not self.save_frozen:
            self._note_unchanged()  # Only what the program loads by itself may be left out.

    def settle(self) -> bool:
        """Training begins. Returns whether it does for the first time."""
        is_new = not self.attributes
        self.is_training = True
        self._note_unchanged()
        for part in self._parts.values():
            part.settle()
        slots = Slots(self._trainer | self.names.modules, self.names.part_names)
        self.attributes = self.attributes or Attributes(slots, self.device)
        return is_new

    def deciding_rates(self) -> list[str]:
        """The names of the optimisers, and of what is or holds a scheduler."""
        helpers = ((name, p) for name, p in self._parts.items() if isinstance(p, HelperPart))
        return [name for name, p in helpers if isinstance(p.held, Optimizer) or p.schedulers]

    def follow_new_schedules(self, has_new_length: bool) -> None:
        follow_new_schedules(list(self._parts.values()), has_new_length, self.changes)

    def follow(self, parts: Mapping[str, Stateful]) -> None:
        """After `self.x = self.x * 2`, the new tensor is the state."""
        for name, new in parts.items():
            old = self.parts.get(name)
            if type(old) is Tensor is type(new) and (old.shape, old.dtype) == (
                new.shape,
                new.dtype,
            ):
                self.parts[name] = self._parts[name].held = new

    def tensors(self) -> Tensors:
        """The live tensors, not copies."""
        return {name: part.capture()[0] for name, part in self._parts.items()}

    def weights(self) -> Tensors:
        """The live tensors of the modules, and the bare ones."""
        parts = self._parts.items()
        return {name: p.capture()[0] for name, p in parts if not isinstance(p, HelperPart)}

    def capture(self) -> Captured:
        captured, trained = Captured(), self._trained()
        first_names: dict[object, list[str]] = {}
        for name, part in self._parts.items():
            tensors, record = part.capture()
            frozen = self._still_frozen(name, tensors, trained)
            tied = {} if isinstance(part, HelperPart) else _ties(name, tensors, first_names)
            once = {key: tensor for key, tensor in tensors.items() if key not in tied}
            captured.tensors[name] = {key: t for key, t in once.items() if key not in frozen}
            if self.save_frozen and (base := {key: t for key, t in once.items() if key in frozen}):
                captured.frozen[name] = base
            first, shapes = self._first_shapes[name], _shapes_of_buffers(self.parts[name])
            resized = [key for key in first if key in tensors and shapes.get(key) != first[key]]
            more = {"tied": tied, "frozen": frozen, "resized": resized}
            captured.records[name] = record | {key: value for key, value in more.items() if value}
        tensors, record = self.attributes.capture() if self.attributes else ({}, {})
        if record:
            captured.tensors[ATTRIBUTES], captured.records[ATTRIBUTES] = tensors, record
        return captured

    @torch.no_grad()
    def restore(
        self,
        stored: Tensors,
        records: Mapping[str, Record] | None = None,
        read_whole: Callable[[str], dict[str, Tensor]] = lambda part: {},
        only: list[str] | None = None,
    ) -> None:
        """`stored` may lack frozen weights. `read_whole` gives a part with them, if it can."""
        if only is None:
            self.require_all_of(stored)
        parts = [self._parts[name] for name in (self._parts if only is None else only)]
        # Optimisers after their modules, and schedulers after their optimisers.
        parts.sort(key=lambda p: isinstance(p, HelperPart) + (type(p) is HelperPart))
        for part in parts:
            name, record = part.name, (records or {}).get(part.name, {})
            if type(part) is HelperPart and "state" not in record:
                log.warning("The checkpoint does not hold %s, which starts afresh.", name)
                continue
            if name not in stored:
                raise _misfit([f"{name} is on one side only"])
            tensors = stored[name]
            if not isinstance(part, HelperPart):
                tensors = self._completed(part, tensors, record, read_whole)
            if self.save_frozen and records:
                self.unchanged[name] = record.get("frozen", {})
            live = part.counterparts(tensors)
            for key in tensors.keys() - live.keys():
                if (like := as_stored(tensors[key], self.names.parameters)) is not None:
                    live = {**live, key: like}
            part.restore(
                {k: fitted(t, live.get(k)) for k, t in tensors.items()}, record, self.changes
            )

    def require_all_of(self, stored: Iterable[str]) -> None:
        if missing := set(stored) - self.parts.keys():
            raise _misfit([f"{name} is on one side only" for name in missing])

    def _completed(
        self,
        part: Part,
        stored: dict[str, Tensor],
        record: Record,
        read_whole: Callable[[str], dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        """With its frozen weights, which need no reading where the program has loaded them."""
        for key in self._first_shapes[part.name].keys() & record.get("resized", ()) & stored.keys():
            buffer = part.held.get_buffer(key)
            buffer.data = buffer.new_empty(stored[key].shape)
        live, frozen = part.capture()[0], record.get("frozen", {})
        tensors = frozen_in(live, record, digest_of=self.digest) | stored
        if frozen.keys() - tensors.keys():
            tensors |= read_whole(part.name)
        require_frozen(part.name, record, tensors)
        keys = (key for key in live.keys() | tensors.keys() if not key.startswith("extra/"))
        shapes = ((key, _shape(tensors.get(key)), _shape(live.get(key))) for key in keys)
        if misfits := [
            f"{part.name}.{k} is {a} there and {b} here" for k, a, b in shapes if a != b
        ]:
            raise _misfit(misfits)
        return tensors

    def _trained(self) -> set[Tensor]:
        optimizers = self.names.optimizers
        held = (p for o in optimizers for group in o.param_groups for p in group["params"])
        return {parameter for parameter in held if parameter.requires_grad}

    def _untrained_in(self, name: str, trained: set[Tensor]) -> dict[str, Tensor]:
        module = self.parts[name]
        named = (
            module.named_parameters(remove_duplicate=False) if isinstance(module, nn.Module) else ()
        )
        return {key: parameter for key, parameter in named if parameter not in trained}

    def _note_unchanged(self) -> None:
        trained = self._trained()
        for name in sorted(self.parts.keys() - self.unchanged.keys()):
            self.unchanged[name] = {
                k: self.digest(p) for k, p in self._untrained_in(name, trained).items()
            }

    def _still_frozen(
        self, name: str, tensors: dict[str, Tensor], trained: set[Tensor]
    ) -> dict[str, str]:
        if not (before := self.unchanged.get(name)):
            return {}
        keys = tensors.keys() & self._untrained_in(name, trained).keys()
        still = {k: d for k, d in before.items() if k in keys and self.digest(tensors[k]) == d}
        if self.save_frozen and sum(tensors[key].nbytes for key in still) < _LEAST_FROZEN:
            still = {}
        self.unchanged[name] = still
        return still


def frozen_in(
    live: Mapping[str, Tensor],
    record: Record,
    without: Container[str] = (),
    digest_of: Callable[[Tensor], str] = digest_of,
) -> dict[str, Tensor]:
    """Those of a module's tensors that are the frozen weights which the record describes."""
    wanted = (
        (key, digest) for key, digest in record.get("frozen", {}).items() if key not in without
    )
    return {
        key: live[key] for key, digest in wanted if key in live and digest_of(live[key]) == digest
    }


def require_frozen(part: str, record: Record, tensors: Container[str]) -> None:
    if other := [f"{part}.{key}" for key in record.get("frozen", ()) if key not in tensors]:
        raise Refusal(
            f"These frozen weights are not those that the run had: {some_of(other)}.",
            "With save_frozen=false, the program must load the same base model every time.",
        )


def _ties(
    part: str, tensors: dict[str, Tensor], first_names: dict[object, list[str]]
) -> dict[str, list[str]]:
    """The keys whose tensor has been met before, each with the part and key that it had there."""
    ties = {}
    for key, t in tensors.items():
        if t.numel() and not key.startswith("extra/"):
            # A rank's slice may be empty, and then has no address.
            address = local(t).untyped_storage().data_ptr() if is_sharded(t) else t.data_ptr()
            place = (t.device, address, t.dtype, t.shape, t.stride())
            if (first := first_names.setdefault(place, [part, key])) != [part, key]:
                ties[key] = first
    return ties


def _shapes_of_buffers(held: object) -> dict[str, torch.Size]:
    """Training may change them, as a quantisation observer or a growing memory does."""
    buffers = held.named_buffers() if isinstance(held, nn.Module) else ()
    return {key: buffer.shape for key, buffer in buffers if not nn.parameter.is_lazy(buffer)}


def _misfit(misfits: list[str]) -> Refusal:
    return Refusal(
        f"The checkpoint does not fit the trainer: {'; '.join(sorted(misfits)[:5])}.",
        "Resume with the code that wrote it, or start a new run with --init-from.",
    )


def _shape(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else str(list(tensor.shape))
