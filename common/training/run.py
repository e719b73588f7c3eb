"""`anyrank.Run`: the promise, in a user's own loop."""

import os
import shlex
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from torch import nn

from common.compile.modules import forward_methods
from common.compile.setup import govern_compiling
from common.credentials import without_credentials
from common.data.data_loaders import allow_distributed_samplers, training_data
from common.data.dataset import Dataset, NoData
from common.diagnostics.lint import ScriptLint
from common.distributed import activity
from common.engine.attempt import Attempt, own_placement
from common.engine.features import Features
from common.engine.hooks import Hook
from common.engine.loop import Loop
from common.engine.previews import aside
from common.engine.program import Program
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.engine.start import load_attributes, load_checkpoint
from common.errors import (
    ExitStatus,
    ExplainedError,
    Failure,
    Interrupted,
    PeerLost,
    Refusal,
    is_transient,
)
from common.nn.kernels import configure_kernels
from common.runs.outcome import Outcome, final_outcome_of_this_launch
from common.runs.remote.folder import RemoteFolder
from common.runs.scores import Goal
from common.settings.flags import FLAGS_VARIABLE
from common.sharding.sharding import Blocks
from common.state.parts import Stateful
from common.state.state import State
from common.step.seeds import reseed
from common.step.step import Step
from common.training import command, dry_run, wiring
from common.training.arguments import digest_of_arguments, digests_of_code
from common.training.epochs import Epoch, EpochHost, epochs_of
from common.training.evaluation import Evaluations, explained_to_all
from common.training.held_loop import HeldLoop, left_by_an_exception
from common.training.loop_exit import Consumer, LoopExit, is_begun_by_a_for, loop_exit_kind
from common.training.notebook import Carried, RunEnded, ending_for, is_interactive
from common.training.process import ProcessHooks, finish_again_at_exit, flush_files_in
from common.training.script import ScriptPlan
from common.training.tracking import Tracking
from common.training.validation import Measure, means_over
from common.walking import callers_variables

M = TypeVar("M", bound=nn.Module)

_UNSURE = "the script left its loop without calling run.finish()"


class Run:
    """Joins the other ranks, binds this one's device and seeds the default generators.

    `settings` are keys of RunSettings. A refusal, a failure or a stop ends the program, with its
    message and exit status.
    """

    _current: "Run | None" = None
    _plan_kind = ScriptPlan

    def __init__(self, *, run_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        if Run._current:
            Run._current.close()
        if earlier := final_outcome_of_this_launch():
            sys.exit(earlier.exit_status)
        flags = shlex.split(os.environ.get(FLAGS_VARIABLE, ""))
        request = command.read_flags(flags, "anyrank run SCRIPT", "Train with a script's loop.", {})
        if isinstance(request, int):
            sys.exit(request)
        own_folder = None if run_dir is None else Path(run_dir).expanduser()
        self._make_plan = partial(self._plan_kind, settings, request, run_dir=own_folder)
        if request.dry_run or request.list_settings:
            sys.exit(dry_run.describe(self._make_plan))
        self._is_interactive = is_interactive() and own_placement().world_size == 1
        self._carried: Carried | None = None
        self._open()
        allow_distributed_samplers()
        self._prepare_the_script()

    def _prepare_the_script(self) -> None:
        reseed(self.device, self.settings.seed, "initial state")

    def _open(self) -> None:
        """Begins an attempt. Only in a notebook does a Run have several."""
        self._loop: Loop | None = None
        self._outcome: Outcome | None = None
        self._held: HeldLoop | None = None
        self._evaluations: Evaluations | None = None
        self._has_raised = False
        self._handling = sys.exc_info()[1]
        self._attempt = Attempt(wiring.mirrors_for)
        Run._current, self._hooks = self, ProcessHooks(self._on_uncaught, self.close)
        with self._ending_on_errors():
            self._start = start = self._attempt.start(self._make_plan)
            self._tracking = Tracking(start)
            with activity.long_work("choosing kernels"):
                govern_compiling(start.resolved.settings)
                configure_kernels(start.resolved.settings, start.world)
        self.world, self.settings = start.world, start.resolved.settings
        self.device = self.world.device
        self.is_main = self.world.is_main
        self.folder = start.plan.folder.path
        finish_again_at_exit(self.folder, ())
        # Loading models and data may take long.
        activity.doing("setting up in the script")
        activity.current.long = activity.current.watched = True
        if self._is_interactive:
            # A person is there to tell a hang, and to interrupt the cells before the loop.
            self._attempt.watchdog.close()
            self._hooks.leave_to_the_prompt()
            self._make_plan = partial(self._make_plan, run_dir=Path(start.plan.folder.name))
        else:
            # torch has wrapped ours in a hook that holds back stderr, which an exit would lose.
            self._hooks.take_exceptions()

    def _open_again(self, with_what_is_tracked: bool) -> None:
        """For a notebook's cell that is run again."""
        tracking = self._tracking
        if Run._current:
            with suppress(RunEnded):
                Run._current.close()
        self._open()
        with self._ending_on_errors():
            if not with_what_is_tracked:
                self._carried = None
            elif self._carried:
                self._carried.into(self._tracking)
            else:
                self._tracking.adopt(tracking.state, restores=True)

    @property
    def _state(self) -> State:
        return self._tracking.state

    def shard(self, model: M | Callable[[], M], blocks: Blocks = ()) -> M:
        """Leave each rank a slice of the model, on its device. Make the optimiser afterwards.

        `blocks` are modules of it, or their classes, of which one is whole at a time. Given a
        function that builds the model, no rank needs the memory for all of it.
        """
        known = self._state.names.parameters
        with self._ending_on_errors():
            if self._loop or (
                isinstance(model, nn.Module) and any(p in known for p in model.parameters())
            ):
                raise Refusal("run.shard() was called after run.track().", "Shard first.")
            return self.world.together(lambda: self._tracking.sharding.shard(model, blocks))

    def track(self, **objects: Stateful) -> None:
        """Have these saved in every checkpoint. On a resume they are restored here."""
        is_repeated = self._loop or Run._current is not self or objects.keys() & self._state.parts
        if self._is_interactive and is_repeated:
            self._open_again(with_what_is_tracked=False)
        with self._ending_on_errors():
            self.world.together(lambda: self._track(objects))

    def steps(self, data: object = None) -> "Steps":
        """The steps that are left. On a signal, the program saves and exits between two of them.

        Without `data`, each micro-batch is None, and the loop makes its own.
        """
        if self._is_interactive and (self._loop or Run._current is not self):
            self._open_again(with_what_is_tracked=True)
        with self._ending_on_errors():
            if self._loop:
                raise _second_loop()
            dataset = self.world.together(lambda: self._checked(data))
            self._tracking.restore_again("after run.track()")
            origin = source.origin.absolute() if (source := self._tracking.source) else None
            session = self._start.session(self._program(dataset), self._state, origin)
            if self._is_interactive:
                self._carried = self._carried or Carried(self._tracking)
                self._carried.step = None
            self._loop = self._attempt.begin(session, partial(self._features, session))
        return Steps(self, self._loop)

    def epochs(self, data: object, start: int = 0) -> Iterator[Epoch]:
        """In place of `steps`: the epochs that are left, numbered from `start`."""
        steps, note_exception = iter(self.steps(data)), partial(setattr, self, "_has_raised", True)
        assert self._loop
        restore = partial(self._restore_after_the_top_of_an_epoch, self._loop.session)
        host = EpochHost(self._loop.session, lambda: bool(self._outcome), note_exception, restore)
        return epochs_of(steps, start, host)

    def evaluate(
        self,
        data: object,
        measure: Measure,
        *,
        name: str = "val",
        best: str | None = None,
        higher_is_better: bool = False,
    ) -> dict[str, float]:
        """The means of what `measure` gives, over every item once. Call this on every rank.

        In a step they are logged as NAME/KEY. The key `best` then chooses the best checkpoint.
        """
        modules = [part for part in self._state.parts.values() if isinstance(part, nn.Module)]
        loop, evaluations = self._loop, self._evaluations
        step = loop.step if loop else None
        timed = loop.reporter.timing.spent_on("other") if loop and step else nullcontext()
        with self._ending_on_errors(), aside(self._state, self.settings.seed, "preview", 0), timed:
            if loop and step:
                step.require_whole()
                if loop.is_glimpsing:
                    loop.halt()  # There is no time for it.
            self._require_all_ranks()
            # Unless the step before is saved, this one must end for anything to be kept.
            must_go_on = bool(loop and step) and self._would_lose_steps()
            try:
                around = explained_to_all if must_go_on else nullcontext
                means = means_over(data, measure, self.world, self.settings, modules, False, around)
                if best is not None and best not in means:
                    raise Refusal(
                        f"best is '{best}', but measure gives {', '.join(means)}.", "Name one."
                    )
                if loop and step and evaluations:
                    goal = Goal(score=f"{name}/{best}", higher_is_better=higher_is_better)
                    scores = {f"{name}/{key}": mean for key, mean in means.items()}
                    loop.scoring.note(step, scores, goal if best else None)
                    evaluations.has_evaluated = True
            except ExplainedError as error:
                if not (loop and evaluations and must_go_on) or is_transient(error):
                    raise
                missing = evaluations.note_failure(error, loop.guard.everything())
                return cast(dict[str, float], missing)
        return means

    @contextmanager
    def previewing(self, seed: int = 0) -> Iterator[None]:
        """For side work such as sampling, on one rank or all, which must not affect training.

        It draws the same numbers for one `seed`, and leaves batch norm alone. In a step, an error
        in it is only a warning.
        """
        loop = self._loop if self._loop and self._loop.step else None
        guarded = loop.previews.outliving_errors() if loop else nullcontext()
        with guarded, aside(self._state, self.settings.seed, "preview", seed):
            yield

    def finish(self) -> None:
        """Save the step that has just been taken, and finish the run. Call this on every rank.

        In the loop it is like a break that needs no guessing. After the loop it does nothing.
        """
        if self._outcome:
            return
        if not (loop := self._loop):
            raise Refusal("run.finish() was called before run.steps().", "Call it after a step.")
        with self._ending_on_errors():
            # It may stand in a `finally`, which an exception passes too.
            is_handling = sys.exc_info()[1] not in (None, self._handling)
            if self._has_raised or is_handling or (self._held and self._held.consumer.has_raised()):
                self._has_raised = True
                if is_handling:
                    return  # The exception itself says best what went wrong.
                raise left_by_an_exception(loop.session.progress.step + 1)
            if self._held and loop.step and self._held.consumer.has_left_the_loop():
                self._held.require_whole(loop.step.index + 1, loop.step.phases_begun > 0)
            self._leave(loop)

    def restore(self, which: str | int = "best") -> None:
        """After the loop: load one of the run's checkpoints into what is tracked."""
        if not self._outcome and self._held and self._held.consumer.has_left_the_loop():
            self._end_the_open_loop()
        if not self._outcome:
            raise Refusal(
                "run.restore() belongs after the loop.",
                "To end the loop, call run.finish() first. To resume, use --checkpoint.",
            )
        checkpoint = self._start.plan.folder.checkpoints.choose(str(which))
        load_checkpoint(self._state, checkpoint, None)
        load_attributes(self._state, checkpoint, modes=False)
        if self._carried:
            self._carried.step = None

    def close(self) -> None:
        """Leave the folder and the other ranks. The end of the program does this too."""
        if Run._current is not self:
            return
        if self._loop and not self._outcome:
            self._end_the_open_loop()
        self._hand_back_the_process()
        if not self._outcome:
            self._attempt.withdraw()
            return
        is_finished = self._outcome.state == "finished"
        if (sharded := self._tracking.sharding.models) and is_finished:
            sharded.close()
        is_remote = isinstance(self._start.plan.folder, RemoteFolder)
        if is_remote:
            flush_files_in(self.folder)
        if (status := self._attempt.leave_world(self._outcome)) and is_finished:
            self._exit(status)
        if is_finished and is_remote:
            finish_again_at_exit(self.folder, self._attempt.writer.mirrors)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and Run._current is self and not self._outcome:
            self._end(error)
        self._has_raised |= error is not None
        self.close()

    def _checked(self, data: object) -> Dataset:
        dataset = NoData() if data is None else training_data(data, self.settings, self.world)
        if not self._state.parts:
            raise Refusal("Nothing is tracked.", "Call run.track(model=..., optimizer=...) first.")
        return dataset

    def _program(self, dataset: Dataset) -> Program:
        return Program(
            self._start.plan.definition.name,
            self.settings,
            dataset,
            lambda: self._state.parts,
            arguments=digest_of_arguments(),
            code=digests_of_code(),
            # In a notebook the objects live on, so no step may be begun in vain.
            halt=None if self._is_interactive else self._halt,
            restores_later=True,
        )

    def _hooks_for(self, session: Session) -> tuple[list[Hook], Callable[[], list[Hook]]]:
        """Those of every attempt, and what makes those that a rehearsal does without."""

        def of_training() -> list[Hook]:
            self._evaluations = Evaluations(session)
            return [ScriptLint(session), self._evaluations]

        return [], of_training

    def _features(self, session: Session, writer: RunWriter) -> Features:
        parts, (always, of_training) = self._state.parts.values(), self._hooks_for(session)
        runner = wiring.runner_for(session, writer, lambda: forward_methods(parts))
        features = wiring.features_for(
            *(session, writer, self._tracking.sharding, runner),
            of_training,
            callers_variables(),
        )
        return replace(features, hooks=[*features.hooks, *always])

    def _would_lose_steps(self) -> bool:
        """Whether a failure now would cost more than this step. Ranks that shard cannot go on."""
        loop = self._loop
        assert loop
        is_saved = loop.checkpointer.last_step == loop.session.progress.step
        return not is_saved and loop.features.strategy.can_salvage

    def _track(self, objects: dict[str, Stateful]) -> None:
        if self._loop:
            raise Refusal("run.track() was called after run.steps().", "Track everything before.")
        self._tracking.track(objects)

    def _restore_after_the_top_of_an_epoch(self, session: Session) -> None:
        if session.progress.step == session.first_step:
            with self._ending_on_errors():
                self._tracking.restore_again("at the top of an epoch that had begun already")

    def _require_all_ranks(self) -> None:
        def require() -> None:
            if not self.world.are_all_here():
                raise failure

        failure = Failure(
            "run.evaluate() was called on only some ranks.",
            "It shares the work between them, so call it on all, and not under `if run.is_main`.",
        )
        activity.doing("in run.evaluate(), which every rank must call")
        try:
            self.world.retry_on_peer_loss(require)
        except PeerLost:
            if self._outcome:
                raise failure from None  # The others have gone on to their exit.
            raise

    def _halt(self) -> NoReturn:
        assert self._loop
        with self._ending_on_errors():
            self._conclude(self._loop)
        raise AssertionError("an attempt that is stopping has not ended")

    def _steps(self, loop: Loop, is_begun_by_a_for: bool) -> Generator[Step, None, None]:
        activity.current.long = activity.current.watched = False
        if self._is_interactive:
            self._hooks.take_signals()  # A kernel has put its own back since the last cell.
        with self._ending_on_errors():
            if self._outcome or loop.step:
                raise _second_loop()
            self._watch_if_held(loop, Consumer(), is_begun_by_a_for)
            while step := loop.next_step():
                if self._held:
                    self._held.begin_step()
                try:
                    yield step
                except GeneratorExit:
                    # In a notebook these end a cell, which is over already.
                    endings = (RunEnded, KeyboardInterrupt) if self._is_interactive else ()
                    with suppress(*endings), self._ending_on_errors(in_finalizer=True):
                        self._on_closed(loop)
                    return
                if self._outcome:
                    return  # The script has called finish().
                if loop.is_glimpsing and Run._current is not self:
                    sys.exit(ExitStatus.STOPPED)  # A bare `except` has caught the first exit.
                if self._has_raised:
                    raise left_by_an_exception(step.index + 1)
                self._finish_step(loop)
            self._conclude(loop)

    def _watch_if_held(self, loop: Loop, consumer: Consumer, is_begun_by_a_for: bool) -> None:
        if consumer.is_behind_generators or not is_begun_by_a_for:
            self._held = HeldLoop(loop.guard, consumer)

    def _on_closed(self, loop: Loop) -> None:
        if self._outcome or Run._current is not self:
            return
        kind = LoopExit.EXCEPTION if self._has_raised else loop_exit_kind(own_frames=2)
        if kind is LoopExit.RAN_OUT and self._held:
            catches = self._held.consumer.has_a_generator_that_catches()
            kind = LoopExit.UNKNOWN if catches else kind
        if kind in (LoopExit.BREAK, LoopExit.RAN_OUT):
            self._leave(loop, in_finalizer=True)
            return
        # The script goes on, and its end decides what is saved and said.
        self._has_raised = kind is LoopExit.EXCEPTION
        activity.current.long = self.world.size == 1
        if self._is_interactive:
            self._end(left_by_an_exception(loop.session.progress.step + 1), at_once=True)

    def _end_the_open_loop(self) -> None:
        loop = self._loop
        assert loop
        with self._ending_on_errors():
            if self._has_raised or not (self._held and loop.step):
                raise left_by_an_exception(loop.session.progress.step + 1)
            is_sure = self._held.require_whole(loop.step.index + 1, loop.step.phases_begun > 0)
            self._leave(loop, None if is_sure else _UNSURE)

    def _finish_step(self, loop: Loop, has_left: bool = False, reason: str | None = None) -> None:
        if self._evaluations:
            self._evaluations.require_unaffected(loop.guard.everything)
        loop.finish_step(has_left, reason)
        if self._evaluations:
            self._evaluations.raise_any_failure()

    def _leave(self, loop: Loop, reason: str | None = None, in_finalizer: bool = False) -> None:
        if not loop.step:
            raise Refusal("run.finish() was called before the first step.", "Call it after one.")
        self._finish_step(loop, True, reason)
        self._conclude(loop, in_finalizer)

    def _conclude(self, loop: Loop, in_finalizer: bool = False) -> None:
        outcome, self._state.is_training = self._attempt.finish(loop.conclude()), False
        if self._carried:
            self._carried.step = outcome.step
        if outcome.reason == _UNSURE:
            # The run can go on later, but the script is past its loop and ends by itself.
            outcome = outcome.model_copy(update={"state": "finished"})
        if outcome.state != "finished":
            self._hand_back_the_process()
            self._exit(self._attempt.leave_world(outcome), at_once=in_finalizer)
        self._outcome = outcome
        cast(ScriptPlan, self._attempt.plan).note_finished()
        self._hooks.restore_signals()
        self._forget_the_loop()

    @contextmanager
    def _ending_on_errors(self, in_finalizer: bool = False) -> Iterator[None]:
        try:
            yield
        except (ExplainedError, Interrupted, PeerLost) as error:
            if self._outcome or Run._current is not self:
                raise
            self._end(error, at_once=in_finalizer)
        except Exception as error:
            # Python would ignore it there, and the script would go on as if it had been saved.
            if in_finalizer and Run._current is self:
                self._end(error, at_once=True)
            raise

    def _end(self, error: BaseException, at_once: bool = False) -> NoReturn:
        if self._evaluations and self._evaluations.error and not isinstance(error, PeerLost):
            error = self._evaluations.error  # What followed came of the missing scores.
        self._hand_back_the_process()
        self._exit(self._attempt.end_with(error), at_once)

    def _exit(self, status: int, at_once: bool = False) -> NoReturn:
        if self._is_interactive:
            raise ending_for(status)
        # A normal exit would wait for threads that may be stuck in a broken collective.
        if at_once or (status == ExitStatus.FAILED and self._attempt.placement.world_size > 1):
            command.exit_at_once(status)
        sys.exit(status)

    def _hand_back_the_process(self) -> None:
        Run._current = None
        self._hooks.remove()
        self._forget_the_loop()

    def _forget_the_loop(self) -> None:
        held, self._held = self._held, None
        if held:
            held.close()

    def _is_past_a_held_loop(self) -> bool:
        if self._has_raised or not self._held:
            return False
        consumer = self._held.consumer
        return consumer.has_left_the_loop() and not (
            consumer.has_raised() or consumer.may_have_caught()
        )

    def _on_uncaught(self, error: BaseException) -> None:
        if not self._outcome and self._is_past_a_held_loop():
            return  # The exit saves the loop's last step.
        if not self._outcome:
            self._end(error, at_once=True)
        reason = without_credentials(repr(error))
        self._outcome = self._outcome.model_copy(update={"state": "failed", "reason": reason})


class Steps:
    """What `Run.steps` returns. It has a length, for progress bars."""

    def __init__(self, run: Run, loop: Loop) -> None:
        self._run = run
        self._loop = loop

    def __iter__(self) -> Generator[Step, None, None]:
        return self._run._steps(self._loop, is_begun_by_a_for())

    def __len__(self) -> int:
        progress = self._loop.session.progress
        return max(0, self._loop.session.schedule.total_steps(progress) - progress.step)


def _second_loop() -> Refusal:
    return Refusal(
        "A run has one loop.",
        "For a loop in each epoch, write `for epoch in run.epochs(data)` round `epoch.steps()`. "
        "For a stage with other data or another batch, make another anyrank.Run, and track the "
        "same objects.",
    )
