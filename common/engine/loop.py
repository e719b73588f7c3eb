"""The one training loop."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from common.compile.setup import compilers_for
from common.data.loader import Loader
from common.diagnostics.lint import TrainingLint
from common.diagnostics.spot_check import SpotChecks
from common.distributed import activity
from common.distributed.activity import SAVING, doing, long_work
from common.distributed.signals import STOP_COMMAND, stop_request
from common.distributed.world import World
from common.engine.checkpointer import ABANDON_SECONDS, Checkpointer
from common.engine.reporter import Reporter
from common.engine.resume_checks import LEFT_THE_LOOP
from common.engine.run_writer import RunWriter
from common.engine.salvage import ChangeGuard
from common.engine.scoring import Scoring
from common.engine.session import Session
from common.errors import ExplainedError, Failure, Interrupted, PeerLost
from common.monitoring.console import Console
from common.monitoring.profiling import traced_if_chosen
from common.monitoring.timing import Timing
from common.runs.outcome import Outcome
from common.runs.scores import Evaluation, Goal
from common.settings.run import is_among
from common.step.context import StepContext
from common.step.step import Step
from common.training.discovery import module_of
from common.training.evaluation import EvaluationForecast

log = logging.getLogger("anyrank")


class Loop:
    def __init__(self, session: Session, world: World, writer: RunWriter, console: Console) -> None:
        self.session = session
        self.world = world
        self.writer = writer
        self.folder = writer.folder
        self.settings = settings = session.engine
        self.progress = progress = session.progress
        self.first_step = progress.step
        trainer, saving = session.trainer, _saving_for(session)(session, world, writer)
        compiler, tracer = compilers_for(trainer, settings)
        self.context = StepContext(
            world,
            settings,
            session.state.names,
            progress,
            trainer.autocasts,
            compiler,
            session.schedule,
            tracer=tracer,
            make_phase=session.sharded.make_phase if session.sharded else None,
        )
        self.loader = Loader(
            trainer.data,
            world,
            settings,
            trainer.batches_per_step,
            progress.samples,
            session.workers,
            progress.step,
        )
        self.timing = Timing(world, len(self.loader.share))
        self.spot_checks = SpotChecks(session, world, writer)
        self.context.inspector_for = lambda name, _, share: self.spot_checks.for_phase(name, share)
        self.saving = saving
        self.guard = ChangeGuard(session)
        self.forecast = EvaluationForecast(session.schedule)
        # It is raised once its step has been saved.
        self.failed_evaluation: ExplainedError | None = None
        self.context.reread = self.loader.reread
        self.reporter = Reporter(session, world, writer, console)
        self.scoring = Scoring(session, world, writer)
        self._stopping = self._unscored = False
        self.reason_to_stop: str | None = None
        self._unreported = self._has_concluded = False
        # As they were when the step began.
        self._logged_before = dict(progress.logged)
        self._updates_before = 0
        self._left = world.on_main(lambda: writer.was_left_here)
        self._tracing = ExitStack()
        # What the script's own evaluations in this step gave, and what ranks them.
        self._scores: dict[str, float] = {}
        self._ranking: tuple[Goal, tuple[int, int]] | None = None
        self.step: Step | None = None
        self.omissions = TrainingLint(session, lambda: self.step)

    def start(self) -> None:
        self.saving.require_equal()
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
        with self.timing.spent_on("data"):
            batches = self.loader.next_step()
        self.reporter.real.add(batches[0].get(0))
        if is_among(progress.step + 1, self.settings.skip_steps):
            log.info("Leaving out the data of step %d.", progress.step + 1)
        self._logged_before, self._updates_before = dict(progress.logged), self.omissions.updates
        doing("beginning the step")
        self.guard.begin_step()
        self.step = Step(self.context, batches)
        return self.step

    def finish_step(self, left: bool = False) -> None:
        """Ends the step, and does whatever is due after it.

        `left` says that the script has left its loop in it.
        """
        assert self.step
        step, progress = self.step, self.progress
        step.require_whole()
        if self._ranking and self._ranking[1] != (step.phases_begun, self.omissions.updates):
            raise Failure(
                "run.evaluate(best=...) was followed by an update in the same step, so its score "
                "is not that of the step's checkpoint.",
                "Call it at the end of the step.",
            )
        if self._ranking:
            self.guard.warn_unless_as_scored()
        # A break before any phase leaves the run where it was.
        is_taken = bool(step.phases_begun) or not left
        progress.step += is_taken
        progress.samples += is_taken * self.session.schedule.samples_per_step
        progress.stream = self.loader.stream_place if is_taken else progress.stream
        self.step, self._unreported = None, is_taken
        wants_interim = self.spot_checks.after_step()
        if self.session.trainer.is_script:
            wants_interim |= self.forecast.after_step(step, progress, bool(self._scores))
        if is_taken:
            self.timing.after_step()
        doing("finishing the step")
        self._tracing.close()
        # Optimisers have no state before their first step.
        if progress.step == self.first_step + 1:
            self.saving.reserve()
            self.writer.record_settings(self.session)
        stops = bool(self.reason_to_stop or self.failed_evaluation)
        self._stopping, self._left, stays, wants_interim, *clocks = self.world.vote(
            lambda: [
                stops or self._wants_to_stop(),
                left and not stops,
                not left,
                wants_interim,
                *self.saving.clocks(),
            ]
        )
        if self._left and stays:
            self.saving.last_step = progress.step  # Some of them have skipped part of it.
            raise Failure(
                f"Only some ranks left the loop over run.steps() at step {progress.step}.",
                "Decide by what all ranks share, such as step.loss or run.evaluate().",
            )
        self._after_step(clocks, wants_interim)
        if error := self.failed_evaluation:
            self.failed_evaluation = None
            raise Failure(
                error.cause, f"{error.remedy}\nStep {progress.step} ended without scores."
            )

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
        if ranking:
            self.scoring.require_one_ranking(ranking)
        self._scores |= scores
        if ranking:
            self._ranking = ranking, (self.step.phases_begun, self.omissions.updates)
            self.guard.note_scored()

    @property
    def would_lose_steps(self) -> bool:
        """Whether a failure now would cost more than this step. Ranks that shard cannot go on."""
        return self.saving.last_step != self.progress.step and not self.session.sharded

    def unsaved_whole_step(self) -> int | None:
        """After a failure: the step whose state this rank still holds, if it is worth saving."""
        step, progress = self.step, self.progress
        if self.spot_checks.is_faulty or self.session.sharded:
            return None
        is_changed = step and (step.batches_summed or self.omissions.updates > self._updates_before)
        if is_changed or progress.step == self.saving.last_step or progress.skips_in_a_row:
            return None
        return progress.step if self.guard.is_unchanged(in_step=bool(step)) else None

    def salvage(self, saves: bool) -> None:
        """After a failure, on the one rank that is left to act."""
        if saves and self.step:
            self.progress.logged = self._logged_before
        elif saves and self._unreported:
            self._report()
        self.saving.salvage(saves)

    @contextmanager
    def previewing(self) -> Iterator[None]:
        """If this fails and leaves the weights as they were, training goes on."""
        modes = {m: m.training for m in self.session.state.names.modules.values()}
        sharded = self.session.sharded
        with self.timing.spent_on("other"), self.guard.comparing():
            try:
                with (
                    self.context.stock_layers.unchanged(),
                    sharded.previewing() if sharded else nullcontext(),
                ):
                    yield
            except Exception as error:
                if isinstance(error, PeerLost) or not self.guard.has_same_weights():
                    raise
                self.omissions.note_failed_preview(error)
        for module, training in modes.items():
            module.training = training

    def abandon(self) -> None:
        self.loader.close()
        self.omissions.close()
        self.saving.writer.abandon(ABANDON_SECONDS)

    def _wants_to_stop(self) -> bool:
        """Survivors leave, since with fewer ranks a step may take twice as long."""
        return bool(stop_request.reason or self.world.takeovers)

    def _after_step(self, clocks: list[bool], wants_interim: bool) -> None:
        must_save = bool(self._ranking) or self._stopping or self.scoring.is_due()
        last = self._report()
        if self.saving.is_due(clocks, must_save or last, wants_interim):
            self.omissions.check_state()
            with self.timing.spent_on("saving"):
                self.saving.save()
                self._secure_if_best()
        has_metrics = self.session.schedule.is_due(self.settings.log_every, self.progress)
        if last or self._stopping or self.timing.is_due(has_metrics):
            self.reporter.log_timing(self.timing.take_line())
        self._preview_if_due(last)

    def _secure_if_best(self) -> None:
        if self.scoring.best_step == self.progress.step:
            self.saving.secure_best()

    def _report(self) -> bool:
        """Returns whether that was the last step."""
        is_taken, self._unreported = self._unreported, False
        (scores, self._scores), (ranking, self._ranking) = (self._scores, {}), (self._ranking, None)
        if ranking and is_taken:
            self.scoring.record(Evaluation(scores=scores, ranking=ranking[0], health=ranking[0]))
            self.scoring.apply_rules()
        last, scoring = self._is_finished(), self.scoring.is_due()
        self.omissions.after_step(last)
        while self.context.events:
            self.writer.add_line(self.folder.spikes, self.context.events.pop(0))
        if is_taken:
            self.reporter.after_step(last, self.saving.writer.saved_step, scoring or bool(scores))
        if (scores and is_taken) or (not is_taken and self.progress.logged):
            self.reporter.log_scores(scores)
        return last

    def _is_finished(self) -> bool:
        return self._left or self.scoring.reason_to_stop is not None or self._is_out_of_steps()

    def _is_out_of_steps(self) -> bool:
        return self.session.schedule.is_finished(self.progress)

    def _evaluate(self) -> bool:
        """False if a request to stop, or a failure, came in between."""

        def evaluate() -> Evaluation | None:
            with suppress(Interrupted), self.context.stock_layers.unchanged():
                return None if self.world.takeovers else self.scoring.evaluate()
            return None

        with self.reporter.off_the_clock(), self.timing.spent_on("other"):
            if not (evaluation := self.world.retry_on_peer_loss(evaluate)):
                return False
        self._secure_if_best()
        self.reporter.log_scores(evaluation.scores)
        if self.world.is_main:
            self.saving.writer.copy_scores()
        if self.scoring.reason_to_stop:
            self._preview_if_due(finished=True)
        return True

    def _preview_if_due(self, finished: bool) -> None:
        session = self.session
        is_due = finished or session.schedule.is_due(session.settings.preview_every, self.progress)
        if is_due and self.world.is_main and not session.trainer.is_script:
            with self.previewing():
                self.reporter.preview(finished)

    def conclude(self) -> Outcome:
        self.loader.close()
        self.omissions.close()
        # The other ranks stay until the save is done: their exit would start the launcher's clock.
        with long_work(SAVING):
            return self.world.retry_on_peer_loss(self._conclude)

    def _conclude(self) -> Outcome:
        finished = self._is_finished() and not self._unscored
        reason = LEFT_THE_LOOP if self._left else self.scoring.reason_to_stop
        if not finished:
            reasons = self.world.gather_objects(stop_request.reason)
            reason = next(filter(None, [*reasons, self.reason_to_stop]), STOP_COMMAND)
        outcome = Outcome(
            state="finished" if finished else "stopped",
            reason=reason,
            step=self.progress.step,
            run_dir=self.folder.name,
            retry=not finished and reason not in (STOP_COMMAND, self.reason_to_stop),
        )
        self.saving.finish_together()
        self.world.on_main(lambda: self._finish_on_main(outcome))
        return outcome

    def _finish_on_main(self, outcome: Outcome) -> None:
        self.saving.finish()
        self.writer.publish()
        # After a takeover, the attempt says what happened.
        if self._has_concluded or (self.world.takeovers and outcome.state != "finished"):
            return
        self._has_concluded = True
        self.reporter.close(outcome, self.omissions.found)
        step, folder = self.progress.step, shlex.quote(self.folder.name)
        if healthy := [t.diverged_after for t in self.progress.trends.values() if t.is_diverged]:
            log.warning(
                "The loss has diverged. Go back with --checkpoint to one from step %d or before, "
                "and lower the learning rate.",
                min(filter(None, healthy)),
            )
        if outcome.state == "stopped":
            advice = f"{self.writer.same_command} continues."
            log.info("Stopped and saved at step %d (%s). %s", step, outcome.reason, advice)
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


def _saving_for(session: Session) -> type[Checkpointer]:
    if not session.sharded:
        return Checkpointer
    from common.sharding.strategy import ShardedCheckpointer

    return ShardedCheckpointer
