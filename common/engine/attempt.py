"""One attempt at a run: meet the ranks, take the folder, train, and tell the launcher the end."""

import faulthandler
import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from common.distributed import activity
from common.distributed.bootstrap import bootstrap
from common.distributed.environment import Placement, read_placement
from common.distributed.groups import COLLECTIVE_TIMEOUT, disarm_torchs_watchdog
from common.distributed.signals import STOP_COMMAND, stop_request
from common.distributed.world import World
from common.engine.failure import FailureHandler
from common.engine.features import Features
from common.engine.loop import Loop
from common.engine.plan import Plan
from common.engine.resume_checks import FaultyHardware, checkpoint_to_resume, require_sound
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.engine.start import Start, prepare
from common.errors import ExplainedError, Interrupted, Refusal
from common.monitoring.advice import bytes_to_train, with_advice
from common.monitoring.console import Console
from common.recovery.limits import Limits
from common.recovery.peer_server import listen
from common.recovery.takeover import Takeover
from common.recovery.watchdog import Watchdog
from common.runs.outcome import Outcome
from common.runs.remote.mirror import Mirror
from common.urls import address_of

log = logging.getLogger("anyrank")


class Attempt:
    """`start`, `begin`, the loop, `finish`, `leave_world`; or at any point `end_with` an error.

    Scripts and trainers both go this way.
    """

    def __init__(self, mirrors_for: Callable[[Plan, World], Sequence[Mirror]]) -> None:
        self._mirrors_for = mirrors_for
        self.placement = own_placement()
        if self.placement.local_rank == 0:
            Outcome(state="running").publish()
        self._open = ExitStack()
        self.console = self._open.enter_context(Console(speaks=self.placement.rank == 0))
        self.takeover: Takeover | None = None
        self.loop: Loop | None = None

    def start(self, make_plan: Callable[[], Plan]) -> Start:
        try:
            plan = self.plan = make_plan()
        except Refusal as refusal:
            bootstrap(refusal=refusal)
            raise
        if self.placement.warning:
            # Before the folder is taken, since all but one of such processes are refused there.
            log.warning("%s", self.placement.warning)
        listener, peer_server = (
            listen(self.placement) if self.placement.world_size > 1 else (None, ("", 0))
        )
        disarm_torchs_watchdog()
        world = self.world = bootstrap(
            plan.settings.device,
            rendezvous_timeout=plan.settings.rendezvous_timeout,
            collective_timeout=COLLECTIVE_TIMEOUT.total_seconds(),
            share_gpus=plan.settings.cuda.share,
            peer_server=peer_server,
        )
        folder = plan.folder
        self.writer = RunWriter(folder, world, self._mirrors_for(plan, world))
        if plan.request.checkpoint != "latest":
            self.writer.same_command = "The same command without --checkpoint"
        activity.current = activity.Activity(warming_up=True)
        self.failure_handler = FailureHandler(self.writer, self.console)
        limits = Limits(plan.settings.hang_timeout)
        self.takeover = Takeover(world, listener, self.failure_handler, limits)
        self._open.callback(self.takeover.close)
        self.watchdog = Watchdog(self.takeover)
        self._open.callback(self.watchdog.close)
        restarted = self.writer.take()
        if restarted and world.on_main(folder.stop_file.exists):
            log.info("Not training: `anyrank stop` has ended this job's run.")
            world.on_main(lambda: self.writer.update_status(state="stopped", reason=STOP_COMMAND))
            raise Interrupted(STOP_COMMAND)
        log_path = folder.logs / f"rank-{world.rank}.log"
        log_file = self.failure_handler.log_file = world.together(
            lambda: self.console.log_to(log_path)
        )
        faulthandler.register(signal.SIGUSR2, log_file)
        self._open.callback(faulthandler.unregister, signal.SIGUSR2)
        stop_file = folder.stop_file if self.writer.holds_lease else None
        self._open.enter_context(stop_request.watching(stop_file))
        which = world.on_main(lambda: self._checkpoint_to_resume(restarted))
        start = prepare(plan, world, which, self.writer.fetch)
        limits.hang = start.resolved.settings.hang_timeout
        return start

    def _checkpoint_to_resume(self, restarted: bool) -> str | None:
        """A restart repeats the command line, but must not act on it again."""
        status, plan = self.writer.status, self.plan
        require_sound(self.world.members, status, () if restarted else plan.settings.repaired)
        which = "latest" if restarted else plan.request.checkpoint
        return checkpoint_to_resume(which, status, plan.folder)

    def begin(self, session: Session, wire: Callable[[RunWriter], Features]) -> Loop:
        """`wire` is called once the folder describes this attempt."""
        self.writer.begin(session)
        features, settings, name = wire(self.writer), session.settings, self.plan.folder.name
        for hook in features.hooks:
            self._open.callback(hook.close, True)
        loop = self.loop = Loop(session, self.writer, self.console, features)
        loop.checkpointer.require_equal()
        if self.placement.local_rank == 0:
            folder = address_of(name) or os.path.abspath(name)
            Outcome(state="running", step=session.first_step, run_dir=folder).publish()
        self.failure_handler.loop = loop
        # With sync_batch_norm, fewer ranks would compute something else.
        may_shrink = settings.takeover and not settings.sync_batch_norm
        if self.takeover and self.world.size > 1 and may_shrink:
            self.world.rounds.recover = self.takeover.recover
        return loop

    def finish(self, outcome: Outcome) -> Outcome:
        """After a takeover even a finished run starts again, for what follows a script's loop."""
        assert self.takeover
        self.world.rounds.recover = None
        if self.world.takeovers and (incident := self.takeover.decision.incident):
            with activity.long_work(activity.SAVING):
                if self.world.is_main:
                    self.failure_handler.announce(
                        incident, True, finished=outcome.state == "finished"
                    )
                self.writer.release()
                self.takeover.leave_together()
            outcome = Outcome(state="failed")
        elif self.loop:
            will_restore = self.loop.session.program.restores_later and outcome.state == "finished"
            for mirror in self.writer.mirrors:
                mirror.hand_over(will_restore)
        self.writer.release()
        self._open.close()
        return outcome

    def leave_world(self, outcome: Outcome) -> int:
        try:
            for mirror in self.writer.mirrors:
                mirror.finish()
        except ExplainedError as error:
            self.console.shout(error.message)
            outcome = Outcome(state="failed", reason=error.cause, retry=outcome.retry)
        if self.world.takeovers:
            return outcome.exit_status  # The rank that spoke has published the outcome.
        if outcome.state != "failed":
            self.world.close()
        return conclude(outcome)

    def withdraw(self) -> None:
        """Before training has begun."""
        if self.takeover:
            self.writer.withdraw()
        self._open.close()

    def end_with(self, error: BaseException) -> int:
        """Show the error once, however many ranks it reaches, and return the exit status."""
        with self._open:
            if self.takeover and not self._ends_all_ranks_before_training(error):
                log.debug("This rank's own error:", exc_info=error)
                self.takeover.report(self._with_advice(error))
                # The rank that spoke has published the outcome.
                return Outcome(state="failed").exit_status
            outcome = self._outcome_before_training(error)
            self.withdraw()
        return conclude(outcome)

    def _outcome_before_training(self, error: BaseException) -> Outcome:
        if isinstance(error, Interrupted):
            log.info("Stopped before training (%s). Nothing was changed.", error)
            folder = self.plan.folder.name if self.takeover else None
            retry = str(error) != STOP_COMMAND
            return Outcome(state="stopped", reason=str(error), run_dir=folder, retry=retry)
        if not isinstance(error, ExplainedError):
            raise error
        if self.placement.rank == 0 or not error.known_to_all:
            self.console.shout(error.message)
        return Outcome(
            state="refused" if isinstance(error, Refusal) else "failed",
            reason=error.cause,
            faulty=error.culprits if isinstance(error, FaultyHardware) else [],
        )

    def _ends_all_ranks_before_training(self, error: BaseException) -> bool:
        joint = isinstance(error, Refusal) and (error.known_to_all or self.world.size == 1)
        return self.loop is None and (joint or isinstance(error, Interrupted))

    def _with_advice(self, error: BaseException) -> BaseException:
        assert self.takeover
        settings, size = self.plan.settings, 0
        if self.loop:
            settings, names = self.loop.session.settings, self.loop.session.state.names
            size = bytes_to_train(names.parameters, names.optimizers)
        return with_advice(error, self.takeover.name, self.world, settings, size)


def conclude(outcome: Outcome) -> int:
    if own_placement().local_rank == 0:
        outcome.publish()
    outcome.forbid_restart_if_final()
    return outcome.exit_status


def own_placement() -> Placement:
    """A process with a broken environment counts as alone, so that it explains its refusal."""
    try:
        return read_placement(os.environ)
    except Refusal:
        return Placement()
