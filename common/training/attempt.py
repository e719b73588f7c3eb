"""One attempt at a run: meet the ranks, take the folder, train, and tell the launcher the end."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack

import torch

from common.distributed import activity
from common.distributed.board import Board
from common.distributed.bootstrap import bootstrap
from common.distributed.diagnosis import Incident
from common.distributed.environment import Placement, read_placement
from common.distributed.signals import STOP_COMMAND, stop_request
from common.distributed.watchdog import Watchdog
from common.errors import ExplainedError, Failure, Interrupted, Refusal
from common.monitoring.console import Console
from common.runs.outcome import Outcome
from common.settings.batch_advice import out_of_memory_advice
from common.settings.flags import Request
from common.training.banner import introduce
from common.training.loop import Loop
from common.training.plan import Plan
from common.training.run_writer import RunWriter
from common.training.session import Session, Start, prepare
from common.training.trainer import AnyTrainer

# The watchdog decides what is a hang; a collective's own timeout cannot tell it from long work.
_COLLECTIVE_TIMEOUT = 14 * 24 * 3600

log = logging.getLogger("anyrank")


class Attempt:
    """`start`, `begin`, the loop, `finish`, `leave_world`; or at any point `end_with` an error.

    A script's `Run` and a trainer's `launch` both go this way.
    """

    def __init__(self) -> None:
        self.placement = own_placement()
        if self.placement.local_rank == 0:
            Outcome(state="running").publish()
        self._open = ExitStack()
        self.console = self._open.enter_context(Console(speaks=self.placement.rank == 0))
        self.watchdog: Watchdog | None = None
        self.loop: Loop | None = None

    def start(self, make_plan: Callable[[], Plan]) -> Start:
        try:
            plan = self.plan = make_plan()
        except Refusal as refusal:
            bootstrap(refusal=refusal)
            raise
        world = self.world = bootstrap(
            plan.settings.device,
            rendezvous_timeout=plan.settings.rendezvous_timeout,
            collective_timeout=_COLLECTIVE_TIMEOUT,
            share_gpus=plan.engine.cuda.share,
        )
        folder, self.writer = plan.folder, RunWriter(plan.folder, world)
        activity.current = activity.Activity(warming_up=True)
        self.watchdog = Watchdog(world, Board(self.writer.board), plan.settings.hang_timeout, self)
        restarted = self.writer.take(plan.settings.rendezvous_timeout)
        if restarted and world.on_main(folder.stop_file.exists):
            log.info("Not training: `anyrank stop` has ended this job's run.")
            world.on_main(lambda: self.writer.update_status(state="stopped", reason=STOP_COMMAND))
            raise Interrupted(STOP_COMMAND)
        log_path = folder.logs / f"rank-{world.rank}.log"
        self.watchdog.dump_stacks_to(world.together(lambda: self.console.log_to(log_path)))
        self._open.enter_context(stop_request.watching(folder.stop_file if world.is_main else None))
        # A restart repeats the command line, but must not go back to the same step again.
        return prepare(plan, world, "latest" if restarted else plan.request.checkpoint)

    def begin(self, session: Session) -> Loop:
        self.world.on_main(lambda: self.writer.begin(session))
        introduce(session, self.world, self.plan.folder.path)
        self.loop = Loop(session, self.world, self.writer, self.console)
        self.loop.start()
        return self.loop

    def finish(self, outcome: Outcome) -> Outcome:
        assert self.watchdog
        self.watchdog.close()
        self.writer.release(tidy=True)
        self._open.close()
        return outcome

    def leave_world(self, outcome: Outcome) -> int:
        if outcome.state != "failed":
            self.world.close()
        return conclude(outcome)

    def withdraw(self) -> None:
        """Before training has begun."""
        if self.watchdog:
            self.watchdog.close()
            self.writer.withdraw()
        self._open.close()

    def end_with(self, error: BaseException) -> int:
        """Show the error once, however many ranks it reaches, and return the exit status."""
        with self._open:
            if self.watchdog and not self._ends_all_ranks_before_training(error):
                log.debug("This rank's own error:", exc_info=error)
                self.watchdog.report(self._with_advice(error))
                self.watchdog.close()
                # The rank that reported it has published the outcome.
                return Outcome(state="failed").exit_status
            outcome = self._outcome_before_training(error)
            self.withdraw()
        return conclude(outcome)

    def _outcome_before_training(self, error: BaseException) -> Outcome:
        if isinstance(error, Interrupted):
            log.info("Stopped before training (%s). Nothing was changed.", error)
            folder = str(self.plan.folder.path) if self.watchdog else None
            retry = str(error) != STOP_COMMAND
            return Outcome(state="stopped", reason=str(error), run_dir=folder, retry=retry)
        if not isinstance(error, ExplainedError):
            raise error
        if self.placement.rank == 0 or not error.known_to_all:
            self.console.shout(error.message)
        return Outcome(
            state="refused" if isinstance(error, Refusal) else "failed", reason=error.cause
        )

    def hush(self) -> None:
        self.console.hide_progress()
        self.writer.fall_silent()

    def announce(self, incident: Incident) -> None:
        saved = self.plan.folder.checkpoints.steps()
        advice = (
            f"The same command resumes from step {saved[-1]}." if saved else "Nothing was saved."
        )
        lines = [f"Failed: {incident.headline}", incident.details.rstrip(), advice]
        self.console.shout("\n".join(filter(None, lines)))
        step = self.loop.progress.step if self.loop else None
        if step is not None:
            self.writer.record_failure(incident.headline, step)
        # Without progress, a fault that looks transient could requeue a job for ever.
        advanced = bool(self.loop and saved and saved[-1] > self.loop.first_step)
        retry = incident.transient and advanced
        folder = str(self.plan.folder.path)
        Outcome(
            state="failed", reason=incident.headline, step=step, run_dir=folder, retry=retry
        ).publish()

    def leave(self) -> None:
        if self.loop:
            self.loop.abandon()
        self.writer.release(tidy=False)

    def _ends_all_ranks_before_training(self, error: BaseException) -> bool:
        joint = isinstance(error, Refusal) and (error.known_to_all or self.world.size == 1)
        return self.loop is None and (joint or isinstance(error, Interrupted))

    def _with_advice(self, error: BaseException) -> BaseException:
        on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            return error
        now, host = activity.current, self.world.members[self.world.rank].process.host
        return Failure(
            f"Rank {self.world.rank} on {host} ran out of memory at step {now.step}, {now.label}.",
            out_of_memory_advice(self.loop.settings if self.loop else self.plan.settings),
        )


def launch(trainer: type[AnyTrainer], request: Request) -> int:
    attempt = Attempt()
    try:
        loop = attempt.begin(attempt.start(lambda: Plan(trainer, request)).build())
        while step := loop.next_step():
            loop.session.trainer.step(step)
            loop.finish_step()
        outcome = attempt.finish(loop.conclude())
    except (Exception, SystemExit) as error:
        return attempt.end_with(error)
    return attempt.leave_world(outcome)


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
