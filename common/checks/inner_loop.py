"""The inner loop changes no state: what a micro-batch writes is undone, and then applied once.

A buffer is applied if all micro-batches change it alike, or if a merge is declared for it.
An attribute may also be a mere cache. To tell, the phase is computed once more when it first
changes. If that changes nothing further, the attribute is left alone from then on.
"""

import copy
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.checks.fixed_state import FixedState, require_undoable
from common.checks.means import changed_by, difference
from common.checks.merging import merges_in
from common.checks.own_generators import generators_of
from common.checks.sending import value_from_rank
from common.data.generators import seeded_too
from common.distributed.isolation import forbidding_collectives
from common.engine.hooks import Hook
from common.engine.session import Session
from common.errors import Failure
from common.state.attributes import with_whole_owners
from common.state.copies import Copies, within_budget
from common.state.digests import LateDigest
from common.state.slots import ABSENT, ATTRIBUTE, TRANSIENT, Address, Slot
from common.step.context import Share
from common.step.inspector import Inspector
from common.step.micro_batch import MARK, PROVISIONAL, MicroBatch
from common.step.seeds import seed_for
from common.step.step import Step
from common.text import some_of

# Keys of rows: the ranks have notes to compare; a change to be averaged.
_NOTED, _MEAN = MARK + "noted", MARK + "mean "
# Keys of rows: a write through `.data` to a buffer; one to what must not change.
MISSED, _WRITTEN = MARK + "missed", MARK + "written"
# In a phase's first turns, and at spot checks, contents are compared too.
_CAREFUL_TURNS = 2


class Change(NamedTuple):
    digest: str
    is_rebound: bool
    # Made by code that sees the global batch, and so in one micro-batch only.
    is_of_whole_batch: bool


class Notes(NamedTuple):
    """What one rank has seen in one try at a phase."""

    computed: set[int]
    changes: dict[Address, dict[int, Change]]
    # Digests of the attributes on trial, as the rank left them. None for what cannot be copied.
    on_trial: dict[Address, str | None]
    # Digests of those that have been set since the last phase.
    set_outside: dict[Address, str]


class InnerLoop(Hook):
    """`variables` are the program's own, in which there may be generators that it draws from."""

    def __init__(self, session: Session, variables: Mapping[str, object]) -> None:
        self.session, self.world, state = session, session.world, session.state
        assert state.attributes
        self.attributes, self.slots = state.attributes, state.attributes.slots
        self.merges = merges_in(state.names.modules)
        self.generators, self._loose_generators = generators_of(session, variables)
        self._around_the_step = ExitStack()
        # The attributes on trial, each with what undoes it, and the try that they came out of.
        self.on_trial: dict[Address, tuple[Slot, Copies]] = {}
        self.trial: tuple[object, float, list[Notes]] | None = None
        self.set_outside: dict[Address, Slot] = {}
        self.has_seen_changes = False
        # Once needed: comparing buffers after every micro-batch, and attributes before every phase.
        self.compares_contents = self.aligns_attributes = False
        self._copies: Copies | None = None
        self._chosen: tuple[object, list[Slot]] = None, []
        self._turns: Counter[str] = Counter()
        self._since_the_step_began: dict[Address, Slot] = {}
        self._is_in_step = False
        self.slots.refresh()

    def before_step(self) -> None:
        self.refresh()
        self._since_the_step_began, self._is_in_step = {}, True
        if self._loose_generators:
            seed = seed_for(self.session.settings.seed, self.session.progress.step)
            self._around_the_step.close()
            self._around_the_step.enter_context(seeded_too(self._loose_generators, seed))

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> Inspector:
        self._turns[phase] += 1
        every = self.session.settings.spot_check_every
        is_due = self._turns[phase] <= _CAREFUL_TURNS or (every and (step.index + 1) % every == 0)
        return _Try(self, max(share, default=None), bool(is_due or self.on_trial))

    @property
    def can_salvage(self) -> bool:  # type: ignore[override]
        """An attribute's tensor has no copy from the step's beginning."""
        changed = [*self._since_the_step_began.values(), *self.slots.changed()]
        soft = (s for s in changed if s.address.kind == ATTRIBUTE and not self.is_scratch(s))
        return not (self._is_in_step and any(slot.is_intact() and slot.tensors for slot in soft))

    def after_step(self, step: Step) -> bool:
        self._is_in_step = False
        self._around_the_step.close()
        return False

    def close(self, has_failed: bool) -> None:
        self._around_the_step.close()

    def undo_step(self) -> None:
        self.refresh()
        for slot in self._since_the_step_began.values() if self._is_in_step else ():
            slot.put_back()

    def is_scratch(self, slot: Slot) -> bool:
        return slot.address in self.attributes.scratch

    def refresh(self) -> None:
        for slot in self.slots.refresh():
            if slot.address.is_soft and not self.attributes.is_its_own(slot):
                self._since_the_step_began.setdefault(slot.address, slot)
                if self.world.size > 1 and slot.address not in self.on_trial:
                    self.set_outside.setdefault(slot.address, slot)

    def take_copies(self) -> Copies:
        slots = self.slots.with_tensors
        if self._chosen[0] != (key := (slots, len(self.attributes.scratch))):
            watched = [slot for slot in dict.fromkeys(slots) if not self.is_scratch(slot)]
            declared = [s for s in watched if s.address.owner in self.merges and s.is_plain]
            self._chosen = key, declared + within_budget(s for s in watched if s not in declared)
        self._copies = Copies(self._chosen[1], self._copies)
        return self._copies

    def those_set(self) -> list[Slot]:
        """Leaving out those that are as they were, such as a mode after eval() and train()."""
        return [s.now for s in self.set_outside.values() if s.tensors or not s.is_intact()]

    def align_attributes(self) -> None:
        """All ranks take rank 0's, as if its code, such as a preview, had run on each."""
        everyones = self.world.gather_objects({s.address: s.digest for s in self.those_set()})
        if any(digests != everyones[0] for digests in everyones):
            slots = (self.slots.at(address) for address in sorted(set().union(*everyones)))
            whole = with_whole_owners([slot for slot in slots if slot.value is not ABSENT])
            own = {
                s.address: (s.value, s.address not in self.set_outside or self._is_rebound(s))
                for s in whole
            }
            with torch.no_grad():
                for address, (value, is_rebound) in value_from_rank(self.world, 0, own).items():
                    if not self.world.is_main:
                        self.slots.put(address, value, is_rebound)

    def judge(self, position: object, norm: float, notes: list[Notes]) -> bool:
        """Compares two tries, of which the second began with what the first left behind.

        Returns whether the phase must be computed again.
        """
        key = position, self.world.takeovers
        earlier, self.trial = self.trial, (key, norm, notes)
        if not earlier or earlier[0] != key:
            return True
        _, earlier_norm, before = earlier
        self.trial, addresses = None, {a for note in before for a in note.on_trial}
        pairs = list(zip(before, notes, strict=True))
        is_harmless = (
            math.isclose(norm, earlier_norm, rel_tol=1e-3) or not math.isfinite(norm + earlier_norm)
        ) and all(a.changes.keys() == b.changes.keys() for a, b in pairs)
        plain = {a for a in addresses if all(n.on_trial.get(a, "") is not None for n in notes)}
        moving = {a for a in plain if any(x.on_trial.get(a) != y.on_trial.get(a) for x, y in pairs)}
        stateful = moving or (set() if is_harmless else plain)
        if not (is_harmless or stateful):
            raise Failure(
                f"A micro-batch changes {_names(addresses)}, which changes later ones' results.",
                "Keep it in a buffer, and change that with anyrank.report().",
            )
        for address in stateful | (addresses if is_harmless else set()):
            slot, copies = self.on_trial.pop(address, (None, None))
            (self.attributes.stateful if address in stateful else self.attributes.scratch).add(
                address
            )
            if slot and copies and address in stateful:
                copies.put_back(slot)
        self.slots.refresh()
        return bool(stateful) or any(note.on_trial.keys() - addresses for note in notes)

    def _is_rebound(self, slot: Slot) -> bool:
        return self.set_outside[slot.address].is_rebound


class _Try(Inspector):
    def __init__(self, loop: InnerLoop, last: int | None, is_careful: bool) -> None:
        self.loop, self.world, self.slots = loop, loop.world, loop.slots
        self.last = last
        self.is_careful = self.may_repeat = is_careful
        self.notes = Notes(set(), {}, {}, {})
        # The first own micro-batch's value of each that has changed, and then those to commit.
        self._values: dict[Address, tuple[int, Any]] = {}
        self._results: dict[Address, tuple[Any, bool]] = {}
        self._set_outside: dict[Address, Callable[[], str]] = {}
        self._everyones: list[Notes] = []
        self._conflicts: list[Address] = []
        self._around = ExitStack()
        self._has_missed = self._is_past_the_last = False

    def open(self, position: tuple[int | str, ...]) -> None:
        loop, session = self.loop, self.loop.session
        self.position, self.slots.looks_closely = position, self.is_careful
        loop.refresh()
        if loop.aligns_attributes:
            loop.align_attributes()
            loop.refresh()
        elif loop.set_outside:
            self._set_outside = {s.address: s.digest_by(LateDigest) for s in loop.those_set()}
        self.copies = loop.take_copies()
        closely = []
        if self.is_careful:
            others = (s for s in self.slots.with_tensors if not self.copies.covers(s))
            closely = [*self.slots.parameters, *(s for s in others if not loop.is_scratch(s))]
        self.fixed = FixedState(session.state, session.program.state(), self.slots, closely)

    @contextmanager
    def computing(self, micro: MicroBatch) -> Iterator[None]:
        loop, world = self.loop, self.world
        try:
            with self._around:
                self._seed(micro.index)
                if world.size > 1 and not loop.session.settings.sync_batch_norm:
                    ours = [group for pair in world.subgroups.values() for group in pair]
                    self._around.enter_context(forbidding_collectives(ours))
                yield
        except BaseException:
            # The step before may yet be saved, unless the device has failed.
            with suppress(RuntimeError):
                self._undo()
            raise
        # While no micro-batch has changed anything, one look after the last is enough.
        if self.is_careful or loop.has_seen_changes or micro._is_draft or self._is_past_the_last:
            self._take_changes(micro)
        elif micro.index == self.last and (written := self._written(by_contents=False)):
            require_undoable(written, self.copies.covers)
            for slot in written:
                self.copies.put_back(slot)
            micro._effects.add_rows(MISSED, torch.tensor(True, device="cpu"))
        if micro._is_draft:
            return
        if micro.size:
            self.notes.computed.add(micro.index)
        if micro.index == self.last:
            self._is_past_the_last = True
            self._look_closely(micro)
        if loop.on_trial:
            micro._effects.add_rows(PROVISIONAL, torch.tensor(True, device="cpu"))
        if loop.on_trial or self.notes.changes or self._set_outside:
            micro._effects.add_rows(_NOTED, torch.tensor(True, device="cpu"))

    @contextmanager
    def on_whole_batch(self, micro: MicroBatch) -> Iterator[None]:
        self._take_changes(micro)
        with seeded_too(self.loop.generators, seed_for(*self.position, "whole")):
            yield
        self._take_changes(micro, is_of_whole_batch=True)

    def rewind(self, micro: MicroBatch) -> None:
        self._undo()
        self._seed(micro.index)

    def review(self, marks: Mapping[str, Tensor], means: Mapping[str, float], norm: float) -> None:
        self._norm, self._has_missed = norm, bool(means.get(MISSED))
        self._changes = {key: rows for key, rows in marks.items() if key.startswith(_MEAN)}
        if means.get(_WRITTEN):
            self.fixed.require_same_contents(but=self.loop.on_trial)
        if _NOTED not in marks:
            return
        self.notes.set_outside.update({a: digest() for a, digest in self._set_outside.items()})
        for address in self.loop.on_trial:
            now = self.slots.at(address)
            self.notes.on_trial[address] = now.digest if now.is_plain else None
        self._everyones = everyones = self.world.gather_objects(self.notes)
        computed = set().union(*(notes.computed for notes in everyones))
        for address in sorted({address for notes in everyones for address in notes.changes}):
            own = [notes.changes.get(address, {}) for notes in everyones]
            changes = dict(sorted(item for of_rank in own for item in of_rank.items()))
            (index, first), digests = next(iter(changes.items())), {*changes.values()}
            is_alike = len(digests) == 1 and (first.is_of_whole_batch or changes.keys() == computed)
            if not (is_alike or self.loop.merges.get(address.owner) == "first"):
                self._conflicts.append(address)
                continue
            value = self._values.get(address, (None, None))[1]
            if not (is_alike and all(own)):
                source = next(rank for rank, of_rank in enumerate(own) if index in of_rank)
                value = value_from_rank(self.world, source, value)
            self._results[address] = value, first.is_rebound

    def wants_repeat(self) -> bool:
        loop, everyones = self.loop, self._everyones
        if self._has_missed:
            loop.compares_contents = loop.has_seen_changes = True
            loop.trial = None
            self._undo()
            return True
        if any(notes.set_outside != everyones[0].set_outside for notes in everyones):
            loop.aligns_attributes, loop.trial = True, None
            return True
        loop.set_outside = {}
        if any(n.on_trial for n in everyones) and loop.judge(self.position, self._norm, everyones):
            return True
        if self._conflicts:
            raise _changed_differently(self._conflicts, loop.session.program.name.endswith(".py"))
        return False

    @torch.no_grad()
    def commit(self) -> None:
        count = self.loop.session.settings.micro_batches
        for key, rows in self._changes.items():
            address = Address(*json.loads(key.removeprefix(_MEAN)))
            old = self.slots.at(address).value
            change = rows.sum(0) / count if rows.is_floating_point() else rows.amax(0)
            self._results.setdefault(address, (changed_by(change, old), False))
        for address, (value, is_rebound) in self._results.items():
            self.slots.put(address, value, is_rebound)
        if self._results:
            self.loop.refresh()
            self.loop.set_outside = {}

    def _seed(self, index: int) -> None:
        if generators := self.loop.generators:
            self._around.enter_context(seeded_too(generators, seed_for(*self.position, index)))

    def _written(self, by_contents: bool) -> list[Slot]:
        """Those that must be undone. An attribute that is new to this goes on trial instead."""
        loop, found = self.loop, []
        counted = self.slots.changed()
        uncounted = [s for s in self.copies.changed() if s not in counted] if by_contents else []
        for slot in (*counted, *uncounted):
            address = slot.address
            if address in loop.on_trial or loop.is_scratch(slot):
                continue
            is_declared = address.kind == TRANSIENT and address.owner in loop.merges
            if not address.is_soft or is_declared or address in loop.attributes.stateful:
                found.append(slot)
                loop.has_seen_changes = True
                loop.compares_contents |= slot in uncounted
            elif getattr(slot.now.value, "grad_fn", None):
                loop.attributes.scratch.add(address)  # Such as an auxiliary loss.
            else:
                loop.on_trial[address] = slot, self.copies
        if counted:
            self.slots.forget_writes()
        return found

    def _undo(self) -> None:
        for slot in self._written(by_contents=True):
            self.copies.put_back(slot)

    def _take_changes(self, micro: MicroBatch, is_of_whole_batch: bool = False) -> None:
        written = self._written(self._compares_contents)
        if not written:
            return
        require_undoable(written, self.copies.covers)
        # All are read before any is undone, since two may share a tensor.
        news = [(s, s.now.digest, s.is_rebound, _copy_of(s.now.value)) for s in written]
        for slot in written:
            self.copies.put_back(slot)
        for slot, digest, is_rebound, value in () if micro._is_draft else news:
            address = slot.address
            is_averaged = self.loop.merges.get(address.owner) == "mean" and not is_of_whole_batch
            if is_averaged and (change := difference(value, slot.value)) is not None:
                micro._effects.add_rows(_MEAN + json.dumps(address), change[None])
            elif digest != slot.digest:
                change_of = self.notes.changes.setdefault(address, {})
                change_of[micro.index] = Change(digest, is_rebound, is_of_whole_batch)
                if micro.index <= self._values.get(address, (micro.index,))[0]:
                    self._values[address] = micro.index, value

    def _look_closely(self, micro: MicroBatch) -> None:
        """After the rank's last micro-batch. The answers come with the phase's one wait."""
        loop, add = self.loop, micro._effects.add_rows
        self.fixed.require_unwritten()
        self.fixed.require_same_values(loop.session.program.state())
        for differs in self.fixed.differences():
            add(_WRITTEN, differs)
        for differs in () if self._compares_contents else self.copies.differences():
            add(MISSED, differs)

    @property
    def _compares_contents(self) -> bool:
        return self.loop.compares_contents or bool(self.loop.on_trial)


def _copy_of(value: Any) -> Any:
    return copy.deepcopy(tree_map_only(Tensor, Tensor.detach, value))


def _names(addresses: Iterable[Address]) -> str:
    return some_of(sorted(map(str, addresses)))


def _changed_differently(addresses: list[Address], is_script: bool) -> Failure:
    part, _, inner = addresses[0].owner.partition(".")
    module = ("" if is_script else "self.") + (part or "module")
    module += f'.get_submodule("{inner}")' if inner else ""
    return Failure(
        f"The micro-batches change {_names(addresses)} in different ways, so the result would "
        "depend on the number of processes.",
        "Say how their changes become one. Before the loop, call one of these:\n"
        f'  anyrank.merge_buffers({module}, "mean")   # for a moving average, as in batch norm\n'
        f'  anyrank.merge_buffers({module}, "first")  # as DistributedDataParallel does\n'
        "A queue needs the whole batch: change it in the loss of step.backward_whole(embed, loss), "
        "or with anyrank.report(). For a metric, use step.log().",
    )
