"""The one training loop."""

import logging
import shlex
import time
from contextlib import ExitStack

from common.data.loader import Loader
from common.distributed import activity
from common.distributed.activity import doing, long_work
from common.distributed.signals import STOP_COMMAND, stop_request
from common.distributed.world import World
from common.errors import Failure, Interrupted
from common.monitoring.console import Console
from common.monitoring.profiling import traced_if_chosen
from common.runs.outcome import Outcome
from common.runs.saver import Saver
from common.runs.scores import Evaluation, Goal
from common.step.compiling import Compiler
from common.step.phase import StepContext
from common.step.replicas import require_equal_replicas, require_finite_parameters
from common.step.step import Step
from common.training.discovery import module_of
from common.training.omissions import Omissions
from common.training.reporter import Reporter
from common.training.run_writer import LEFT_THE_LOOP, RunWriter
from common.training.scoring import Scoring
from common.training.session import Session

_ABANDON_SECONDS = 120.0

log = logging.getLogger("anyrank")


class Loop:
    def __init__(self, session: Session, world: World, writer: RunWriter, console: Console) -> None:
        self.session = session
        self.world = world
        self.folder = writer.folder
        self.settings = settings = session.engine
        self.progress = progress = session.progress
        self.first_step = progress.step
        trainer = session.trainer
        compiler = (
            Compiler(trainer.methods_to_compile())
            if settings.compile and not trainer.is_script
            else None
        )
        self.context = StepContext(
            world,
            settings,
            session.state.addresses,
            progress,
            trainer.autocasts,
            compiler,
            session.schedule,
        )
        self.loader = Loader(
            trainer.data,
            world,
            settings,
            trainer.batches_per_step,
            progress.samples,
            session.workers,
        )
        self.saver = Saver(self.folder.checkpoints, settings.keep_checkpoints, writer.check)
        self.reporter = Reporter(session, world, writer, console)
        self.scoring = Scoring(session, world, writer)
        self._last_save = time.monotonic()
        self._save_is_due = False
        self._stopping = self._unscored = False
        self._last_saved_step = progress.step
        self._left = world.on_main(lambda: writer.was_left_here)
        self._tracing = ExitStack()
        # What the script's own evaluations in this step gave, and what ranks them.
        self._scores: dict[str, float] = {}
        self._ranking: tuple[Goal, tuple[int, int]] | None = None
        self.step: Step | None = None
        self.omissions = Omissions(session, lambda: self.step)

    def start(self) -> None:
        require_equal_replicas(self.session.state, self.world)
        if self.session.trainer.is_script:
            self.scoring.apply_rules()

    def next_step(self) -> Step | None:
        """None once the run is finished or asked to stop. Each step needs its `finish_step`."""
        # First, so that a resume makes up for an evaluation that was cut short.
        self._unscored = self.scoring.is_due() and (self._stopping or not self._evaluate())
        if self._unscored or self._stopping or self._is_finished():
            return None
        progress = self.progress
        profile = traced_if_chosen(
            self.settings.profile, progress.step + 1, self.world, self.folder.profiles
        )
        self._tracing.enter_context(profile)
        activity.current.step = progress.step + 1
        activity.current.warming_up = progress.step == self.first_step
        self.step = Step(self.context, self.loader.next_step())
        return self.step

    def finish_step(self, left: bool = False) -> None:
        """With whatever is due after it. `left` says that the script has left its loop in it."""
        assert self.step
        step, self.step, progress = self.step, None, self.progress
        step.require_whole()
        if self._ranking and self._ranking[1] != (step.phases_begun, self.omissions.updates):
            raise Failure(
                "run.evaluate(best=...) was followed by an update in the same step, so its score "
                "is not that of the step's checkpoint.",
                "Call it at the end of the step.",
            )
        # A break before any phase leaves the run where it was.
        is_taken = bool(step.phases_begun) or not left
        progress.step += is_taken
        progress.samples += is_taken * self.session.schedule.samples_per_step
        doing("finishing the step")
        self._tracing.close()
        # Optimisers have no state before their first step.
        if progress.step == self.first_step + 1:
            tensors = self.session.state.capture().tensors
            if self.world.is_main:
                self.saver.reserve(tensors)
        votes = [bool(stop_request.reason), self._clock_is_due(), left, not left]
        self._stopping, clock, self._left, stays = self.world.any(votes)
        if self._left and stays:
            raise Failure(
                f"Only some ranks left the loop over run.steps() at step {progress.step}.",
                "Decide by what all ranks share, such as step.loss or run.evaluate().",
            )
        self._after_step(clock, is_taken)

    def advance(self) -> bool:
        """One step of a Trainer. True if some rank was asked to stop."""
        if step := self.next_step():
            self.session.trainer.step(step)
            self.finish_step()
        return self._stopping

    def note_scores(self, scores: dict[str, float], ranking: Goal | None) -> None:
        assert self.step
        if ranking and self._ranking:
            raise Failure("Two evaluations of one step were given best=.", "Give it to one.")
        self._scores |= scores
        if ranking:
            self._ranking = ranking, (self.step.phases_begun, self.omissions.updates)

    def abandon(self) -> None:
        self.loader.close()
        self.omissions.close()
        self.saver.abandon(_ABANDON_SECONDS)

    def _after_step(self, clock: bool, is_taken: bool) -> None:
        (scores, self._scores), (ranking, self._ranking) = (self._scores, {}), (self._ranking, None)
        if ranking and is_taken:
            self.scoring.record(Evaluation(scores=scores, ranking=ranking[0], health=ranking[0]))
        last, scoring = self._is_finished(), self.scoring.is_due()
        self.omissions.after_step(last)
        if is_taken:
            self.reporter.after_step(last, self.saver.saved_step, scoring or bool(scores))
        if (scores and is_taken) or (not is_taken and self.progress.logged):
            self.reporter.log_scores(scores)
        if self._should_save(clock) or last or self._stopping or scoring or ranking:
            self._save()
        self._preview_if_due(last)

    def _is_finished(self) -> bool:
        return self._left or self.scoring.reason_to_stop is not None or self._is_out_of_steps()

    def _is_out_of_steps(self) -> bool:
        return self.session.schedule.is_finished(self.progress)

    def _evaluate(self) -> bool:
        """False if a request to stop came in between."""
        try:
            with self.reporter.off_the_clock(), self.context.stock_layers.unchanged():
                self.reporter.log_scores(self.scoring.evaluate().scores)
        except Interrupted:
            return False
        if self.scoring.reason_to_stop:
            self._preview_if_due(finished=True)
        return True

    def _preview_if_due(self, finished: bool) -> None:
        with self.context.stock_layers.unchanged():
            self.reporter.preview_if_due(finished)

    def _clock_is_due(self) -> bool:
        return time.monotonic() - self._last_save > 60 * self.settings.save_minutes

    def _should_save(self, clock: bool) -> bool:
        self._save_is_due |= clock or self.session.schedule.is_due(
            self.settings.save_every, self.progress
        )
        # While updates are being skipped, new checkpoints would push out the healthy ones.
        return self._save_is_due and not self.progress.skips_in_a_row

    def _save(self) -> None:
        if self._last_saved_step == self.progress.step:
            return
        state = self.session.state
        doing("comparing the ranks' state")
        self.omissions.check_state()
        captured = state.capture()
        require_equal_replicas(state, self.world, captured)
        if self.world.is_main:
            require_finite_parameters(state)
            # Pruning spares the best checkpoint only if its score has reached the disk.
            self.folder.scores.flush()
            with long_work("saving"):
                self.saver.start(
                    captured.tensors, self.session.manifest(), captured.records, captured.frozen
                )
        self._last_save, self._save_is_due = time.monotonic(), False
        self._last_saved_step = self.progress.step

    def conclude(self) -> Outcome:
        self.loader.close()
        self.omissions.close()
        finished = self._is_finished() and not self._unscored
        reason = LEFT_THE_LOOP if self._left else self.scoring.reason_to_stop
        if not finished:
            reasons = self.world.gather_objects(stop_request.reason)
            reason = next(filter(None, reasons), STOP_COMMAND)
        outcome = Outcome(
            state="finished" if finished else "stopped",
            reason=reason,
            step=self.progress.step,
            run_dir=str(self.folder.path),
            retry=not finished and reason != STOP_COMMAND,
        )
        # The other ranks stay until the save is done: their exit would start the launcher's clock.
        with long_work("saving"):
            self.world.on_main(lambda: self._finish_on_main(outcome))
        return outcome

    def _finish_on_main(self, outcome: Outcome) -> None:
        self.saver.finish(self.settings.disk_patience)
        self.reporter.close(outcome, self.omissions.found)
        step, folder = self.progress.step, shlex.quote(str(self.folder.path))
        if outcome.state == "stopped":
            log.info(
                "Stopped and saved at step %d (%s). The same command continues.",
                step,
                outcome.reason,
            )
            return
        verb = "Already finished" if step == self.first_step else "Finished"
        why = f" ({outcome.reason})" if outcome.reason else ""
        best = " --checkpoint best" if self.folder.checkpoints.best_steps() else ""
        onward = "relax that rule in `scores`" if self.scoring.reason_to_stop else "raise --steps"
        trainer = type(self.session.trainer)
        module = module_of(trainer)
        own = "" if module.startswith("trainers.") else f" --trainer {module}"
        look = f"sample {folder}{best}{own}" if trainer.can_sample() else f"report {folder}"
        advice = f"Next: `anyrank {look}`, or {onward} to go on."
        log.info("%s at step %d%s. %s", verb, step, why, advice)
