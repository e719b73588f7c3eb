"""The one training loop."""

import logging
import shlex
import time

from common.data.loader import Loader
from common.distributed import activity
from common.distributed.activity import doing, long_work
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.runs.outcome import Outcome
from common.training.console import Console
from common.training.phase import StepContext
from common.training.replicas import require_equal_replicas, require_finite_parameters
from common.training.reporter import Reporter
from common.training.saver import Saver
from common.training.setup import Session
from common.training.step import Step
from common.training.tenancy import Tenancy

STOP_COMMAND = "anyrank stop"
_ABANDON_SECONDS = 120.0

log = logging.getLogger("anyrank")


class Loop:
    def __init__(self, session: Session, world: World, tenancy: Tenancy, console: Console) -> None:
        self.session = session
        self.world = world
        self.folder = tenancy.folder
        self.settings = settings = session.settings
        self.progress = progress = session.progress
        self.first_step = progress.step
        trainer = session.trainer
        self.context = StepContext(world, settings, session.state.addresses, progress)
        self.loader = Loader(
            trainer.data, world, settings, trainer.batches_per_step, progress.samples
        )
        self.saver = Saver(self.folder.checkpoints, settings.keep_checkpoints, tenancy.check)
        self.reporter = Reporter(session, world, tenancy, console)
        self._last_save = time.monotonic()
        self._save_is_due = False

    def run(self) -> Outcome:
        require_equal_replicas(self.session.state, self.world)
        finished, stopping = self.session.schedule.is_finished(self.progress), False
        while not (finished or stopping):
            self._take_step()
            stopping, clock = self.world.any(
                [self._stop_reason() is not None, self._clock_is_due()]
            )
            finished = self.session.schedule.is_finished(self.progress)
            self.reporter.after_step(finished, self.saver.saved_step)
            if self._should_save(clock) or finished or stopping:
                self._save()
            self.reporter.preview_if_due(finished)
        return self._conclude(finished)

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

    def _stop_reason(self) -> str | None:
        if self.world.is_main and self.folder.stop_file.exists():
            return STOP_COMMAND
        return stop_request.reason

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
        require_equal_replicas(state, self.world)
        if self.world.is_main:
            require_finite_parameters(state)
            with long_work("saving"):
                self.saver.start(state.tensors(), self.session.manifest())
        self._last_save, self._save_is_due = time.monotonic(), False

    def _conclude(self, finished: bool) -> Outcome:
        self.loader.close()
        reason = (
            None
            if finished
            else next(filter(None, self.world.gather_objects(self._stop_reason())), STOP_COMMAND)
        )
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
        log.info(
            "%s at step %d. Next: `anyrank sample %s`, or raise --steps to go on.",
            verb,
            step,
            folder,
        )
