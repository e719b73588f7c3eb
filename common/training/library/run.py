"""`anyrank.LibraryRun`: the promise, in a loop that somebody else has written."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import torch

from common.data.dataset import Dataset
from common.data.streams.dataset import Stream
from common.distributed import activity
from common.distributed.signals import stop_request
from common.engine.hooks import Hook
from common.engine.loop import Loop
from common.engine.program import Program
from common.engine.session import Session
from common.engine.start import load_attributes, load_checkpoint
from common.errors import Failure, Refusal
from common.settings.run import OPEN_LENGTH
from common.step.batches import Short
from common.step.seeds import reseed, seeded
from common.step.step import Step
from common.training.library.hook import LibraryHook, LibraryLint
from common.training.library.notes import Notes
from common.training.library.pooling import pooled
from common.training.library.settings import LibraryPlan, LibrarySettings
from common.training.loop_exit import LoopExit, loop_exit_kind
from common.training.run import Run
from common.training.tracking import Tracking

T = TypeVar("T")
R = TypeVar("R")

_ARGUMENTS = "the script's arguments"

log = logging.getLogger("anyrank")


class LibraryRun(Run):
    """Joins the ranks now, and learns the batch and the length later. It seeds nothing before.

    Call `settle`, `track` and `begin`; then `next_step`, `micro_batches` and `end_step` in turn;
    then `finish`. A step ends before the library evaluates or writes files, and an adapter has
    the library do that again on a resume.
    """

    _plan_kind = LibraryPlan
    _hook: LibraryHook

    def _prepare_the_script(self) -> None:
        checkpoint, self._first_main = self._start.checkpoint, self.world.members[0]
        text = checkpoint and checkpoint.manifest.progress.notes
        stored = Notes.of(text, self.device) if text else Notes()
        # The step from which this attempt goes on, and what `end_step` was given in it.
        self.first_step = checkpoint.manifest.step if checkpoint else 0
        self.notes, self.has_lost_main, self._may_be_over = stored
        self._is_saved = bool(checkpoint)
        chosen = cast(LibrarySettings, self.settings).nominal_processes
        self._nominal = chosen or self.world.on_main(self._plan.earlier_nominal_processes)
        self._proposed = self.world.size

    @property
    def nominal_processes(self) -> int:
        return self._nominal or self._proposed

    @property
    def is_finished(self) -> bool:
        return self._outcome is not None

    @property
    def collected(self) -> dict[int, Any]:
        """What the last phase's micro-batches gave to `collect`, by index, on every rank."""
        return self._hook.collected

    def propose_processes(self, count: int) -> None:
        """The default of `nominal_processes`, where the script names a number itself."""
        self._proposed = count

    def settle(
        self, *, batch: int, micro_batch: int, steps: int | None, seed: int, precision: str
    ) -> None:
        """Without `steps`, the length is open. fp16 is scaled here, but nothing is autocast."""
        keywords = {"batch": batch, "micro_batch": micro_batch, "precision": precision}
        keywords |= {"steps": steps or OPEN_LENGTH, "seed": seed}
        keywords |= {"nominal_processes": self.nominal_processes}
        with self._ending_on_errors():
            settled = partial(self._plan.settled, keywords, self._start.checkpoint)
            self._start = replace(self._start, resolved=self.world.together(settled))
            self._tracking = Tracking(self._start)
        self.settings = self._start.resolved.settings

    def begin(
        self, data: object, *, adapted: str, is_kept: Callable[[object], bool], how_to_keep: str
    ) -> None:
        """`adapted` is for the opening lines. `is_kept` tells the objects that need no tracking,
        such as wrappers, and `how_to_keep` is the remedy for any other that changes.
        """
        self._adapted, self._lint = (
            adapted,
            partial(LibraryLint, is_kept=is_kept, remedy=how_to_keep),
        )
        if not self._start.checkpoint:
            self._take_the_state_of_main()
        self.steps(data)
        if self.has_lost_main:
            log.info(
                "Rank 0 was lost in step %d. What it logs and writes after that step is done again "
                "now. What it was doing just before that step may be missing.",
                self.first_step,
            )

    def restore_again(self) -> None:
        """On a resume: undoes what the library's way to its place has done to what is tracked."""
        if checkpoint := self._start.checkpoint:
            if changed := self.changed_since_restored():
                load_checkpoint(self._state, checkpoint, changed)
            load_attributes(self._state, checkpoint)

    def changed_since_restored(self) -> list[str]:
        return self._tracking.changed_since_restored()

    def next_step(self) -> Step | None:
        """None once the length is reached. If the run is to stop, the program ends here."""
        loop, world = self._running, self.world
        with self._ending_on_errors():
            # All wait for rank 0's files. If it is lost, the resume writes them.
            if (self._is_saved or self._hook.is_in_a_pause) and not loop._is_finished():
                ends, is_unfit = world.vote(self._wishes_after_a_pause)
                if ends and not is_unfit:
                    self._hook.undo_step()
                    self._conclude(loop)
            self._is_saved = False
            self._may_be_over = False
            _allow_long_work(False)
            if not (step := loop.next_step()) and not loop._is_finished():
                self._conclude(loop)
        _allow_long_work(not step)
        return step

    def micro_batches(self, at_least_one: bool = False) -> Generator[Any, None, None]:
        """The step's phase. With `at_least_one`, an idle rank gets one whose result is dropped."""
        self._hook.needs_a_pass, self._hook.collected = at_least_one, {}
        with self._ending_on_errors(), closing(cast(Any, self._step.micro_batches())) as share:
            yield from share
        _allow_long_work(True)

    def collect(self, value: object) -> None:
        """From the current micro-batch: plain containers of tensors, numbers and text."""
        self._hook.pending = value

    def read(self, index: int) -> Any:
        """Any micro-batch of the step. None if it is empty or left out."""
        self._step.renew_data()
        data = self._running.session.loader.read_now(0, [index]).get(index)
        return data.data if isinstance(data, Short) else data

    def ends_an_epoch(self) -> bool:
        """Whether this step is the last of its sampler's epoch, or of a pass over its stream."""
        session, step = self._running.session, self._step
        step.renew_data()
        if isinstance(data := session.program.data, Stream):
            return data.ends_a_pass(step.samples_seen)
        return step.every("1 epochs")

    def end_step(
        self, notes: object, *, pause: bool = False, save: bool = False, may_be_last: bool = False
    ) -> None:
        """`notes` are saved with the step, so nothing may change them afterwards.

        `pause` says that the library's work at an epoch's end follows. With `save`, or where such
        work has been long or has changed the state, the step is on disk when this returns.
        """
        loop, hook, world = self._running, self._hook, self.world
        self.notes, self._may_be_over, save = notes, may_be_last, save or may_be_last
        with self._ending_on_errors():
            if pause and not save:
                (save,) = world.vote(lambda: [hook.are_pauses_risky])
            hook.wants_save = save and not loop.features.is_rehearsal
            self._finish_step(loop)
            if (
                (pause or save)
                and loop._is_stopping
                and (world.takeovers or not loop._is_finished())
            ):
                self._conclude(loop)
            if save and not loop.features.is_rehearsal:
                self._is_saved = loop.checkpointer.wait_for_this_step()
            if pause or save:
                hook.begin_pause(self._is_saved)
        self.seed_what_follows()

    def seed_what_follows(self) -> None:
        """The library then draws the same numbers after a step, on every rank and in a resume."""
        reseed(self.device, self.settings.seed, self._running.session.progress.step, "after")

    def finish(self) -> None:
        """Call this on every rank, between two steps or in one whose phase has not been summed."""
        if self._outcome:
            return
        loop, hook = self._running, self._hook
        with self._ending_on_errors():
            self._require_a_use_for_the_arguments(loop.session)
            is_saved = loop.checkpointer.last_step == loop.session.progress.step
            if not is_saved and hook.has_changed_in_the_pause():
                raise Failure(
                    f"The script has changed its model or optimiser since step "
                    f"{loop.session.progress.step}, which was not saved yet.",
                    "Leave the loop over the batches with a break before it changes them.",
                )
            if loop.step and (self._has_raised or loop.step.batches_summed):
                raise Failure(
                    f"The script left its loop in step {loop.step.index + 1}, and not by a break.",
                    "An exception may have left that step half done, so it was not saved.",
                )
            if loop.step:
                loop.step.abandon()
            if loop.step or (not loop._is_stopping and loop.next_step()):
                self._finish_step(loop, has_left=True)
            self._conclude(loop)
        reseed(self.device, self.settings.seed, "after training")

    def is_left_by_a_break(self) -> bool:
        """Call this from a generator that is being closed. False if an exception has done that."""
        is_break = loop_exit_kind(own_frames=2) in (LoopExit.BREAK, LoopExit.RAN_OUT)
        self._has_raised |= not is_break
        return is_break

    def barrier(self) -> None:
        """If ranks are lost in it, the others go on."""
        self.any(False)

    def any(self, flag: bool) -> bool:
        """Whether some rank that is left has set it."""
        return self.world.vote(lambda: [flag])[0]

    def gather(self, own: Mapping[int, T]) -> dict[int, T]:
        """The numbered values of all ranks that are left, in order."""
        return self.world.retry_on_peer_loss(lambda: pooled(self.world, own))

    def shared(self, items: Iterable[T], work: Callable[[T], R]) -> Iterator[tuple[T, R]]:
        """Each item with its result, on every rank. All read the items, and one works on each."""
        world, numbered = self.world, enumerate(items)
        at = partial(seeded, self.device, self.settings.seed)

        def results() -> dict[int, R]:
            own = {}
            for number, item in group[world.rank :: world.size]:
                with at("evaluation", number):
                    own[number] = work(item)
            return pooled(world, own)

        def next_item(number: int) -> tuple[int, T] | None:
            with at("item", number):
                return next(numbered, None)

        read = itertools.takewhile(bool, map(next_item, itertools.count()))
        while group := cast(list[tuple[int, T]], list(itertools.islice(read, world.size))):
            found = world.retry_on_peer_loss(results)
            yield from ((item, found[number]) for number, item in group)

    def warn(self, sentence: str) -> None:
        """Once. It is listed in status.json, and `anyrank verify` fails for it."""
        self._running.session.note_omissions(sentence)

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        """Call this on every rank. It ends the program, whatever the script catches."""
        refusal = Refusal(cause, remedy)
        refusal.known_to_all = True
        self._end(refusal)

    @contextmanager
    def guarding(self, in_finalizer: bool = False) -> Iterator[None]:
        """An error ends the run before the library's handlers change the state that is saved."""
        try:
            yield
        except Exception as error:
            if self._outcome or Run._current is not self:
                raise
            self._end(error, at_once=in_finalizer)
        except SystemExit as ending:
            if in_finalizer:
                self._exit(int(ending.code or 0), at_once=True)
            raise

    @property
    def _plan(self) -> LibraryPlan:
        return cast(LibraryPlan, self._attempt.plan)

    @property
    def _running(self) -> Loop:
        assert self._loop, "the run has not begun"
        return self._loop

    @property
    def _step(self) -> Step:
        step = self._running.step
        assert step, "no step has begun"
        return step

    def _wishes_after_a_pause(self) -> list[bool]:
        """Whether to end here, and whether the step can no longer be saved."""
        if self._is_saved:
            return [bool(self.world.takeovers or stop_request.reason), False]
        has_lost_ranks = bool(self.world.takeovers)
        return [has_lost_ranks, has_lost_ranks and self._hook.has_changed_in_the_pause()]

    def _program(self, dataset: Dataset) -> Program:
        def notes() -> str:
            has_lost_main = self.world.members[0] != self._first_main
            return Notes(self.notes, has_lost_main, self._may_be_over).as_text(self.device)

        return replace(
            super()._program(dataset), autocasts=False, adapted=self._adapted, notes=notes
        )

    def _hooks_for(self, session: Session) -> tuple[list[Hook], Callable[[], list[Hook]]]:
        self._hook = LibraryHook(session)
        return [self._hook], lambda: [self._lint(session)]

    @torch.no_grad()
    def _take_the_state_of_main(self) -> None:
        """As DistributedDataParallel does, since many scripts seed by rank."""
        for tensors in self._state.tensors().values() if self.world.size > 1 else ():
            for tensor in tensors.values():
                whole = tensor.contiguous()
                self.world.broadcast_(whole.view(-1).view(torch.uint8))
                tensor.copy_(whole)

    def _require_a_use_for_the_arguments(self, session: Session) -> None:
        """The engine cannot tell that a run of open length has nothing left to do."""
        has_no_step = session.progress.step == self.first_step > 0
        if has_no_step and self.settings.steps == OPEN_LENGTH and _ARGUMENTS in session.edits:
            raise Failure(
                f"{self._plan.folder.name} had finished at step {self.first_step}, so no step has "
                "used the script's arguments, which are not those that it trained with.",
                "Give this run its own --run-dir, or make the script's run longer.",
            )

    def _end_the_open_loop(self) -> None:
        if self._may_be_over and not self._has_raised:
            return self.finish()
        step = self._running.session.progress.step
        with self._ending_on_errors():
            raise Failure(
                f"The script ended after step {step}, in the middle of its training.",
                "An exception or sys.exit() may have done that. The last whole step is kept.",
            )


def _allow_long_work(is_allowed: bool) -> None:
    """Outside a phase, a library may evaluate or sample for longer than `hang_timeout`."""
    activity.current.long = activity.current.watched = is_allowed
