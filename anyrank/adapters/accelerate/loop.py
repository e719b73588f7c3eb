"""A script's loop over its training loader, which gets this rank's micro-batches.

A *pass* is one run of the loop's body. The phase advances at the pass's backward(). If that brings
another micro-batch, `sync_gradients` is False, and the rest of the pass does nothing that lasts.
"""

import ast
import atexit
import logging
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NoReturn

import torch
from torch import Tensor

import anyrank
from anyrank.adapters.accelerate import reading
from anyrank.adapters.accelerate.frames import EpochRanges, Place, loops_now
from anyrank.adapters.accelerate.helpers import Helpers
from anyrank.adapters.accelerate.state import Marked, alone
from anyrank.adapters.accelerate.sums import Sums
from anyrank.adapters.batches import Layout, OnHost, unpacked
from anyrank.adapters.following import Following
from anyrank.adapters.joining import OWN_LOOP, for_training, seed_of_the_script
from anyrank.adapters.keeping import is_from, stateful_among
from anyrank.adapters.patching import release_of

_END = object()
_WATCHED_WEIGHTS = 4
_GUARD = "Put that under `if accelerator.sync_gradients:`."

log = logging.getLogger("anyrank")


class Stage(Enum):
    OUTSIDE = auto()
    # Up to the backward pass, and after it where another may follow.
    COMPUTING = auto()
    # The rest of a pass that is not the step's last, and of the last.
    WAITING = auto()
    UPDATING = auto()
    # A pass that trains nothing, before and after its backward().
    DRY = auto()
    DRY_UPDATING = auto()


class Training:
    """One optimiser's, from its `prepare` to the end of the run."""

    def __init__(self, accelerator: Any, optimizer: Any) -> None:
        self.accelerator, self.optimizer, self.run = accelerator, optimizer, for_training()
        self.stage = Stage.OUTSIDE
        self.place: Place | None = None
        self.around_prepare = loops_now()
        self.is_iterating = self.may_skip = False
        self._notes = self.run.notes
        self._ranges = EpochRanges(self._notes["epochs"] if self._notes else {})
        # The number of steps that the epoch has had, and whether the current one ends it.
        self._position, self._ends = 0, False
        self._step: anyrank.Step | None = None
        self._losses: list[Tensor] = []
        self._has_updated = False
        self._in_pass = ExitStack()
        self._following = Following(
            self.run, lambda: self._here.live(), lambda values: self._here.restore(values)
        )

    @property
    def _here(self) -> Place:
        assert self.place
        return self.place

    @property
    def is_muted(self) -> bool:
        return self.stage in (Stage.COMPUTING, Stage.WAITING, Stage.DRY, Stage.DRY_UPDATING)

    def passes(self, layout: Layout, place: Place, places_data: bool) -> Iterator[Any]:
        assert place.loop
        run, is_first, self.place = self.run, self.place is None, place
        self._marked, self._sums = Marked(), Sums(place.frames[0], reading.body_of(place.loop))
        self.is_iterating = True
        try:
            if is_first:
                self._begin(layout, place, places_data)
            with self._marked.active(self.accelerator.gradient_state):
                if run.is_finished:
                    yield from self._offer_in_vain()
                elif not (is_first and self._notes and (yield from self._resume(self._notes))):
                    yield from self._steps()
        except GeneratorExit:
            if not sys.is_finalizing() and self.is_iterating:
                is_a_break = run.is_left_by_a_break()
                with run.guarding(in_finalizer=True):
                    self._leave() if is_a_break else self._close_the_phase()
            raise
        finally:
            self.is_iterating = False

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        if self.stage is Stage.DRY:
            return self._begin_dry_update()
        if self.stage is Stage.DRY_UPDATING:
            return None
        if self.stage is not Stage.COMPUTING:
            raise anyrank.Failure(
                "accelerator.backward() was called when the gradient had been summed already.",
                f"Do all backward passes of a batch before its update; or {OWN_LOOP}.",
            )
        assert self._step
        self._step.backward(loss, weight=1.0, retain_graph=retain_graph)
        self._losses.append(loss)
        if self._sums.body.has_one_backward:
            return self.advance()
        self._writes = self._writes_to_gradients()
        return None

    def advance(self) -> None:
        """Ends the micro-batch, if it has had its backward pass."""
        if self.stage is not Stage.COMPUTING or not self._losses:
            return
        step, sums, losses, self._losses = self._step, self._sums, self._losses, []
        assert step
        if not sums.body.has_one_backward and self._writes != self._writes_to_gradients():
            raise anyrank.Failure(
                "The script changes the gradient of one micro-batch, before it has been summed.",
                f"Clip with accelerator.clip_grad_norm_(). For anything else: {_GUARD}",
            )
        self.run.collect(sums.added())
        self._next = next(self._share, _END)
        before, turns = self._position * self._layout.accumulation, self._turns
        if self._next is not _END:
            self._enter(Stage.WAITING)
            sums.hold(before)
            return
        self._enter(Stage.UPDATING)
        self._layout.shrink_short_step(self.optimizer, turns)
        if len(losses) == 1:
            losses[0].data.fill_(step.loss)  # Whatever the script logs of it is then the batch's.
        sums.settle(list(self.run.collected.values()), before, turns)
        self._at_update = self._here.values()

    def update(self) -> bool:
        """For optimizer.step(). Returns whether it is to act."""
        self.advance()
        if self.stage is Stage.OUTSIDE or (self.stage is Stage.UPDATING and self._has_updated):
            raise anyrank.Failure(
                "optimizer.step() was called without a batch of the training loader.",
                f"Call it once after each accelerator.backward(); or {OWN_LOOP}.",
            )
        self._has_updated |= self.stage in (Stage.UPDATING, Stage.DRY_UPDATING)
        return self.stage is Stage.UPDATING and not (self._step and self._step.skipped)

    def note_weights(self) -> None:
        self._weights = self._some_weights()

    def finish(self) -> None:
        """Also where a variable holds the iterator, so that no break has closed it."""
        if self.place and not self.run.is_finished:
            if self.stage is Stage.UPDATING and not torch.equal(
                self._weights, self._some_weights()
            ):
                raise anyrank.Failure(
                    "The weights have changed since the last update, which was not saved yet.",
                    "Loop over the loader with a plain `for`, or `del` its iterator afterwards.",
                )
            if self.is_iterating:
                self.is_iterating = False
                self._leave()
            self.run.finish()

    def _begin(self, layout: Layout, place: Place, places_data: bool) -> None:
        accelerator, run, self._layout, self._places = (
            self.accelerator,
            self.run,
            layout,
            places_data,
        )
        self._ranges.close()
        self._require_usable(place)
        is_scaled = accelerator.mixed_precision != "no" and accelerator.native_amp
        precision = accelerator.mixed_precision if is_scaled else "fp32"
        layout.settle(None, seed_of_the_script(), precision)
        self._spare = layout.some_batch() if self._notes else None
        parts = stateful_among(self._variables(place))
        run.track(**parts)
        layout.begin(
            release_of("accelerate"),
            lambda held: is_from(held, "accelerate"),
            "Give it to accelerator.register_for_checkpointing().",
            None if places_data else OnHost,
        )
        Helpers(parts, self._mutes)
        self.note_weights()
        atexit.register(self._at_exit)
        self._warn(place, parts)

    def _variables(self, place: Place) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for frame in place.frames:
            own = {k: v for k, v in frame.variables().items() if not k.startswith("__")}
            found = found | own | getattr(own.get("self"), "__dict__", {}) | found
        prepared = {"model": self.accelerator._models, "optimizer": [self.optimizer]}
        prepared |= {
            "scheduler": self.accelerator._schedulers,
            "own": self.accelerator._custom_objects,
        }
        return dict(sorted(found.items())) | {f"prepared_{k}": v for k, v in prepared.items()}

    def _require_usable(self, place: Place) -> None:
        body, run = self._sums.body, self.run
        is_counted = isinstance(place.loop, ast.For) and (
            not place.is_a_for or reading.calls_in([place.loop.iter], "range", "islice")
        )
        if is_counted or body.breaks_by_index_early:
            run.refuse(
                "The loop takes a fixed number of batches, but each process gets more or fewer of "
                "them, as there are fewer or more processes.",
                "Count the steps under `if accelerator.sync_gradients:`, and break by that count.",
            )
        if self._notes and (saved := self._notes["epochs"]) != (now := self._epochs(place)):
            name = next(key for key in saved | now if saved.get(key) != now.get(key))
            run.refuse(
                f"Step {run.first_step} was saved where {name[1]} was {saved.get(name)}, but the "
                f"script begins with {now.get(name)}.",
                "Loop over the epochs with range(), or have the script begin at that one.",
            )

    def _warn(self, place: Place, parts: dict[str, Any]) -> None:
        sums = self._sums
        if names := list(dict.fromkeys(sums.doubtful(self._layout.accumulation, parts.values()))):
            log.warning(
                "These see only some of a step's micro-batches, and so are not what they would be "
                "without anyrank: %s. Training is not affected unless it reads them. A sum that "
                "grows with += before accelerator.backward() is made right.",
                ", ".join(names),
            )
        if sums.body.reads_index_early:
            self.run.warn(
                "The loop reads the count of enumerate() before its backward pass, where that "
                "depends on the number of processes. Use a count of steps instead."
            )
        for _, loop in place.outer:
            if isinstance(loop, ast.For) and not reading.calls_in([loop.iter], "range"):
                self.run.warn(
                    f"The loop over {ast.unparse(loop.iter)} cannot be resumed after its first "
                    "round. Loop over the epochs with range()."
                )

    def _steps(self) -> Iterator[Any]:
        while True:
            self._following.catch_up()
            if not (step := self.run.next_step()):
                self.run.finish()
                log.info("The script would train on, so the code after its loop has not run.")
                sys.exit(0)
            yield from self._passes_of(step)
            ends = self._ends
            self._end_step(pause=ends and self._here.has_epochs, is_left=False)
            if ends:
                return

    def _passes_of(self, step: anyrank.Step) -> Iterator[Any]:
        layout, self._step, self._has_updated = self._layout, step, False
        self._ends, self._turns = (
            layout.ends_the_epoch(self._position),
            layout.turns_in(self._position),
        )
        self._sums.begin_step()
        self._share = self.run.micro_batches(at_least_one=True)
        data = next(self._share, _END)
        if data is _END:  # The settings leave this step out.
            yield from self._dry_pass()
        while data is not _END:
            self._sums.begin_pass()
            self._enter(Stage.COMPUTING)
            yield from self._offer(unpacked(data), Stage.COMPUTING)
            self.advance()
            if (data := self._next) is not _END:
                step.rewind()  # The rest of the last pass ran within this micro-batch.
        self._require_update()

    def _offer(self, batch: Any, stage: Stage) -> Iterator[Any]:
        """After its own load_state(), a script may pass over batches. anyrank has done that."""
        for _ in range(1 + self.may_skip * (self._layout.turns or 10**7)):
            yield batch
            if self._losses or self.stage is not stage:
                self.may_skip = False
                return
        raise anyrank.Failure(
            "The script took a batch, and asked for the next without accelerator.backward().",
            "Drop bad items in the collate_fn, and fetch no batches ahead. A loss that is not "
            "finite is skipped for you.",
        )

    def _resume(self, notes: dict[str, Any]) -> Generator[Any, None, bool]:
        """Returns whether the loader is at its end."""
        self._position, self._ends = notes["position"], notes["ends"]
        if repeats := notes["paused"] or self.run.has_lost_main:
            # Only a pass leads to the script's code after that step, which may export the model.
            yield from self._dry_pass()
            if changed := self.run.changed_since_restored():
                log.warning(
                    "The script has changed %s while it repeated the end of step %d. That is "
                    "undone, but a file that it wrote meanwhile may hold the change.",
                    *(", ".join(changed), self.run.first_step),
                )
        self._return_to(notes)
        return bool(repeats and self._ends)

    def _return_to(self, notes: dict[str, Any]) -> None:
        self._enter(Stage.OUTSIDE)
        self.run.restore_again()
        after = notes["after"]
        if self.run.has_lost_main:
            # What only rank 0 changes in the step's end is as the repeated pass has left it.
            after = {k: v for k, v in after.items() if not _is_same(v, notes["at_update"].get(k))}
        self._here.restore(after)
        self.run.seed_what_follows()
        self._position, self._notes = 0 if self._ends else self._position + 1, None

    def _dry_pass(self) -> Iterator[Any]:
        batch = self._layout.some_batch() if self._spare is None else self._spare
        self._enter(Stage.DRY)
        yield from self._offer(self._on_the_device(batch), Stage.DRY)

    def _begin_dry_update(self) -> None:
        self._enter(Stage.DRY_UPDATING)
        if self._notes:
            self.run.restore_again()
            self._here.restore(self._notes["at_update"])
        else:
            self._sums.settle([], self._position * self._layout.accumulation, self._turns)
            self._at_update = self._here.values()

    def _offer_in_vain(self) -> Iterator[Any]:
        """A script that leaves at the top of its body does so again in each further epoch."""
        yield self._on_the_device(self._layout.some_batch())
        self._fail_after_the_end()

    def _leave(self) -> None:
        if self.run.is_finished:
            return
        if self._notes:
            self._return_to(self._notes)
        elif self._has_updated:
            self._end_step(pause=True, is_left=True)
        elif self.stage in (Stage.COMPUTING, Stage.DRY) and not self._losses:
            self._close_the_phase()
            self.run.finish()
        else:
            self._close_the_phase()
            raise anyrank.Failure("The script left its loop in the middle of a step.", _GUARD)

    def _end_step(self, pause: bool, is_left: bool) -> None:
        self._enter(Stage.OUTSIDE)
        notes: dict[str, Any] = {"position": self._position, "ends": self._ends, "paused": pause}
        notes |= {"at_update": self._at_update, "after": self._here.values()}
        notes |= {"epochs": self._epochs(self._here)}
        self._step, self._position = None, 0 if self._ends else self._position + 1
        self._has_updated = False
        may_be_last = is_left or (pause and self._here.may_be_last())
        self.run.end_step(notes, pause=pause, may_be_last=may_be_last)

    def _close_the_phase(self) -> None:
        self._enter(Stage.OUTSIDE)
        if self._step:
            self._share.close()

    def _enter(self, stage: Stage) -> None:
        self.stage = stage
        self._in_pass.close()
        if stage in (Stage.COMPUTING, Stage.WAITING):
            self._in_pass.enter_context(alone())
        is_last = stage in (Stage.UPDATING, Stage.DRY_UPDATING)
        self._marked.end_of_dataloader = is_last and self._ends
        self.accelerator.gradient_state.sync_gradients = is_last or stage is Stage.OUTSIDE

    def _mutes(self, call: str) -> bool:
        self.advance()
        if self.stage is Stage.COMPUTING or (self.stage is Stage.WAITING and self._turns > 1):
            raise anyrank.Failure(
                f"The script calls {call} for each batch that it accumulates, and so as often as "
                "a process has batches.",
                f"{_GUARD} A scheduler may go through accelerator.prepare() instead.",
            )
        return self.is_muted

    def _require_update(self) -> None:
        if not self._has_updated:
            raise anyrank.Failure(
                "The gradient was whole, but the script did not call optimizer.step(). It may be "
                "accumulating by hand.",
                "Give Accelerator() gradient_accumulation_steps, leave the loss undivided, and "
                "call optimizer.step() for every batch.",
            )

    def _fail_after_the_end(self) -> NoReturn:
        raise anyrank.Failure(
            "The script trains on, although the run has finished.",
            "Call accelerator.end_training() last, and break before a batch only to end training.",
        )

    def _at_exit(self) -> None:
        if self.is_iterating and not hasattr(sys, "last_value"):
            with self.run.guarding(in_finalizer=True):
                self.finish()

    def _on_the_device(self, batch: Any) -> Any:
        send = sys.modules["accelerate.utils"].send_to_device
        return send(batch, self.run.device) if self._places else batch

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _writes_to_gradients(self) -> list[int]:
        return [-1 if p.grad is None else p.grad._version for p in self._parameters()]

    def _some_weights(self) -> Tensor:
        trained = [p for p in self._parameters() if p.requires_grad][-_WATCHED_WEIGHTS:]
        return torch.stack([p.detach().float().norm() for p in trained])

    @staticmethod
    def _epochs(place: Place) -> dict[tuple[str, str], Any]:
        return {key: v if isinstance(v, int) else repr(v)[:40] for key, v in place.epochs.items()}


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is list is type(other):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) is type(other) and bool(one == other)
