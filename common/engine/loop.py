"""The one training loop. It knows the order of events, and nothing else."""

from collections.abc import Sequence
from typing import NoReturn

from common.distributed import activity
from common.distributed.signals import STOP_COMMAND, stop_request
from common.engine.features import Features
from common.engine.previews import Previews
from common.engine.reporter import Reporter
from common.engine.resume_checks import LEFT_THE_LOOP
from common.engine.run_writer import RunWriter
from common.engine.salvage import ChangeGuard
from common.engine.scoring import Scoring
from common.engine.session import Session
from common.errors import Failure
from common.monitoring.console import Console
from common.runs.outcome import Outcome
from common.step.context import Share, StepContext
from common.step.inspector import Inspector
from common.step.step import Step


class Loop:
    """Call `next_step` and `finish_step` in turn, and then `conclude`."""

    def __init__(
        self, session: Session, writer: RunWriter, console: Console, features: Features
    ) -> None:
        self.session, self.writer, self.features = session, writer, features
        world, strategy, runner = session.world, features.strategy, features.runner
        self.hooks, self.compute_whole = (strategy, *features.hooks), features.compute_whole
        self.checkpointer = strategy.checkpointer(session, writer)
        self.context = StepContext(
            *(world, session.settings, session.state.names, session.progress),
            schedule=session.schedule,
            autocasts=session.program.autocasts,
            allows_overlap=strategy.allows_overlap and runner.allows_overlap,
            events=session.events,
        )
        self.reporter = reporter = Reporter(session, writer, console)
        self.guard = guard = ChangeGuard(session, strategy.can_salvage)
        self.scoring = Scoring(features.score, self.checkpointer, reporter, guard)
        self.previews = Previews(strategy, reporter, guard)
        self.step: Step | None = None
        self.is_unreported = self._is_stopping = self._is_unscored = self.is_glimpsing = False
        self._reason_to_stop: str | None = None
        self._has_left = world.on_main(lambda: writer.was_left_here)

    def next_step(self) -> Step | None:
        """None once the run is finished, or asked to stop."""
        # Scoring comes first, so that a resume makes up for an evaluation that was cut short.
        if self.scoring.is_due():
            self._is_unscored = self._is_stopping or not self.scoring.evaluate()
            if self.scoring.reason_to_stop and not self._is_unscored:
                self.previews.make_if_due(is_last=True)
        if self._is_unscored or self._is_finished() or (self._is_stopping and not self._glimpses()):
            return None
        for hook in self.hooks:
            hook.before_step()
        self.reporter.before_step()
        with self.reporter.timing.spent_on("data"):
            batches = self.session.loader.next_step()
        for hook in self.hooks:
            hook.on_data(batches[0])
        activity.doing("beginning the step")
        new_phase, runner = self.features.strategy.new_phase, self.features.runner
        self.step = Step(self.context, batches, self, new_phase, runner)
        self.guard.begin_step(self.step)
        return self.step

    def inspectors(self, step: Step, phase: str, batch: int, share: Share) -> list[Inspector]:
        return list(filter(None, (h.inspector(step, phase, batch, share) for h in self.hooks)))

    def halt(self) -> NoReturn:
        assert self.session.program.halt
        self.step = None
        self.session.program.halt()

    def renewed_data(self) -> Sequence[Share] | None:
        with self.reporter.timing.spent_on("data"):
            return self.session.loader.renewed()

    def reread(self, used: dict[int, Share], wanted: Sequence[int]) -> Sequence[Share]:
        return self.session.loader.reread(used, wanted)

    def finish_step(self, has_left: bool = False, reason_to_stop: str | None = None) -> None:
        """`has_left` says that the program has left its loop in this step."""
        step, session = self.step, self.session
        assert step
        if self.is_glimpsing:
            self.step = None
            return
        step.require_whole()
        self.scoring.require_ranked_last(step)
        # A break before any phase leaves the run where it was.
        if is_taken := bool(step.phases_begun) or not has_left:
            session.progress.step += 1
            session.progress.samples += session.schedule.samples_per_step
            session.loader.note_place(session.progress)
            self.reporter.timing.after_step()
        self.step, self.is_unreported = None, is_taken
        self.guard.end_step()
        activity.doing("finishing the step")
        wishes = [hook.after_step(step) for hook in self.hooks]
        reasons = (reason_to_stop, *(hook.reason_to_stop for hook in self.hooks))
        self._reason_to_stop = next(filter(None, reasons), None)
        # Optimisers have no state before their first step.
        if session.progress.step == session.first_step + 1:
            self.checkpointer.reserve()
            self.writer.record_settings(session)
        wants_save, clocks = self._vote(has_left, any(wishes))
        if not self.features.is_rehearsal:
            self._report_and_save(wants_save, clocks)
        elif wants_save:
            self.checkpointer.save()

    def report(self) -> bool:
        """Writes the metrics and scores of the step that has ended. Returns if it was the last."""
        is_taken, self.is_unreported = self.is_unreported, False
        scores = self.scoring.end_step()
        is_last = self._is_finished()
        for hook in self.hooks:
            hook.before_report(is_last)
        saved_step = self.checkpointer.writer.saved_step
        self.reporter.after_step(is_taken, is_last, saved_step, scores, self.scoring.is_due())
        return is_last

    def conclude(self) -> Outcome:
        self.close(has_failed=False)
        # The other ranks stay until the save is done: their exit would start the launcher's clock.
        with activity.long_work(activity.SAVING):
            return self.session.world.retry_on_peer_loss(self._conclude)

    def close(self, has_failed: bool) -> None:
        self.session.loader.close()
        self.guard.close()
        for hook in self.hooks:
            hook.close(has_failed)

    def _vote(self, has_left: bool, wants_save: bool) -> tuple[bool, list[bool]]:
        world, stops = self.session.world, bool(self._reason_to_stop)
        # The survivors of a takeover stop, since with fewer ranks a step may take twice as long.
        self._is_stopping, self._has_left, stays, wants_save, *clocks = world.vote(
            lambda: [
                stops or bool(stop_request.reason or world.takeovers),
                *(has_left and not stops, not has_left, wants_save, *self.checkpointer.clocks()),
            ]
        )
        if self._has_left and stays:
            step = self.checkpointer.last_step = self.session.progress.step  # It is unfit to save.
            raise Failure(
                f"Only some ranks left the loop over run.steps() at step {step}.",
                "Decide by what all ranks share, such as step.loss or run.evaluate().",
            )
        return wants_save, clocks

    def _report_and_save(self, wants_save: bool, clocks: list[bool]) -> None:
        must_save = self.scoring.has_ranked or self._is_stopping or self.scoring.is_due()
        is_last = self.report()
        if self.checkpointer.is_due(clocks, must_save or is_last, wants_save):
            for hook in self.hooks:
                hook.before_save()
            with self.reporter.timing.spent_on("saving"):
                self.checkpointer.save()
                self.scoring.secure_if_best()
        self.reporter.log_timing_if_due(is_last or self._is_stopping)
        self.previews.make_if_due(is_last)

    def _glimpses(self) -> bool:
        is_wanted = not self.is_glimpsing and any(hook.wants_a_glimpse() for hook in self.hooks)
        self.is_glimpsing = is_wanted and self.checkpointer.wait_for_this_step()
        return self.is_glimpsing

    def _is_finished(self) -> bool:
        is_spent = self.session.schedule.is_finished(self.session.progress)
        return is_spent or self._has_left or self.scoring.reason_to_stop is not None

    def _conclude(self) -> Outcome:
        world, step, own = self.session.world, self.session.progress.step, self._reason_to_stop
        if self.features.is_rehearsal:
            if self.checkpointer.last_step == step:
                self.checkpointer.finish()
            return Outcome(state="stopped", reason="replayed", step=step)
        if self._is_finished() and not self._is_unscored:
            reason = LEFT_THE_LOOP if self._has_left else self.scoring.reason_to_stop
            outcome = Outcome(state="finished", reason=reason)
        else:
            reason = next(filter(None, [*world.gather_objects(stop_request.reason), own]), None)
            retry = reason not in (None, STOP_COMMAND, own)
            outcome = Outcome(state="stopped", reason=reason or STOP_COMMAND, retry=retry)
        outcome = outcome.model_copy(update={"step": step, "run_dir": self.writer.folder.name})
        self.checkpointer.finish()
        world.on_main(lambda: self.reporter.close(outcome, bool(self.scoring.reason_to_stop)))
        return outcome
