"""The one training loop."""

import logging
import shlex
import time

from common.data.loader import Loader
from common.distributed import activity
from common.distributed.activity import doing, long_work
from common.distributed.signals import STOP_COMMAND, stop_request
from common.distributed.world import World
from common.errors import Interrupted
from common.monitoring.console import Console
from common.monitoring.profiling import traced_if_chosen
from common.runs.outcome import Outcome
from common.runs.saver import Saver
from common.step.compiling import Compiler
from common.step.model_checks import unsaved_state
from common.step.phase import StepContext
from common.step.replicas import require_equal_replicas, require_finite_parameters
from common.step.step import Step
from common.training.discovery import module_of
from common.training.reporter import Reporter
from common.training.run_writer import RunWriter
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
        compiler = Compiler(trainer.methods_to_compile()) if settings.compile else None
        self.context = StepContext(
            world, settings, session.state.addresses, progress, trainer.autocasts, compiler
        )
        self.loader = Loader(
            trainer.data, world, settings, trainer.batches_per_step, progress.samples
        )
        self.saver = Saver(self.folder.checkpoints, settings.keep_checkpoints, writer.check)
        self.reporter = Reporter(session, world, writer, console)
        self.scoring = Scoring(session, world, writer)
        self._last_save = time.monotonic()
        self._save_is_due = False
        self._warned: set[str] = set()

    def run(self) -> Outcome:
        self._take_stock()
        require_equal_replicas(self.session.state, self.world)
        stopping = False
        while True:
            # First, so that a resume makes up for an evaluation that was cut short.
            if self.scoring.is_due() and (stopping or not self._evaluate()):
                return self._conclude(finished=False)
            finished = self._is_out_of_steps() or self.scoring.reason_to_stop is not None
            if finished or stopping:
                return self._conclude(finished)
            stopping = self.advance()

    def advance(self) -> bool:
        """One step, with whatever is due after it. True if some rank was asked to stop."""
        step = self.progress.step + 1
        with traced_if_chosen(self.settings.profile, step, self.world, self.folder.profiles):
            self._take_step()
        stopping, clock = self.world.any([bool(stop_request.reason), self._clock_is_due()])
        last, scoring = self._is_out_of_steps(), self.scoring.is_due()
        self.reporter.after_step(last, self.saver.saved_step, scores_follow=scoring)
        if self._should_save(clock) or last or stopping or scoring:
            self._save()
        self._preview_if_due(last)
        return stopping

    def abandon(self) -> None:
        self.loader.close()
        self.saver.abandon(_ABANDON_SECONDS)

    def _take_step(self) -> None:
        progress = self.progress
        activity.current.step = progress.step + 1
        activity.current.warming_up = progress.step == self.first_step
        self.session.trainer.step(Step(self.context, self.loader.next_step()))
        progress.step += 1
        progress.samples += self.session.schedule.samples_per_step
        doing("finishing the step")
        # Optimisers have no state before their first step.
        if progress.step == self.first_step + 1 and self.world.is_main:
            self.saver.reserve(self.session.state.tensors())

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
        state = self.session.state
        doing("comparing the ranks' state")
        self._take_stock()
        require_equal_replicas(state, self.world)
        if self.world.is_main:
            require_finite_parameters(state)
            # Pruning spares the best checkpoint only if its score has reached the disk.
            self.folder.scores.flush()
            with long_work("saving"):
                self.saver.start(state.tensors(), self.session.manifest())
        self._last_save, self._save_is_due = time.monotonic(), False

    def _take_stock(self) -> None:
        trainer, state = self.session.trainer, self.session.state
        state.follow(trainer.state())
        for warning in sorted(set(unsaved_state(trainer, state)) - self._warned):
            self._warned.add(warning)
            log.warning("%s", warning)

    def _conclude(self, finished: bool) -> Outcome:
        self.loader.close()
        reason = self.scoring.reason_to_stop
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
        self.reporter.close(outcome)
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
        onward = "relax that rule in `scores`" if outcome.reason else "raise --steps"
        trainer = type(self.session.trainer)
        module = module_of(trainer)
        own = "" if module.startswith("trainers.") else f" --trainer {module}"
        look = f"sample {folder}{best}{own}" if trainer.can_sample() else f"report {folder}"
        advice = f"Next: `anyrank {look}`, or {onward} to go on."
        log.info("%s at step %d%s. %s", verb, step, why, advice)
