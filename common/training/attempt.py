"""One attempt at a run: meet the ranks, take the folder, train, and tell the launcher the end."""

import logging
import os

import torch

from common.distributed import activity
from common.distributed.board import Board
from common.distributed.bootstrap import bootstrap
from common.distributed.diagnosis import Incident
from common.distributed.environment import Placement, read_placement
from common.distributed.signals import STOP_COMMAND, stop_request
from common.distributed.watchdog import Watchdog
from common.distributed.world import World
from common.errors import ExplainedError, Failure, Interrupted, Refusal
from common.monitoring.console import Console
from common.runs.outcome import Outcome
from common.settings.batch_advice import out_of_memory_advice
from common.settings.flags import Request
from common.training.banner import introduce
from common.training.loop import Loop
from common.training.plan import Plan
from common.training.run_writer import RunWriter
from common.training.session import set_up
from common.training.trainer import AnyTrainer

# The watchdog decides what is a hang; a collective's own timeout cannot tell it from long work.
_COLLECTIVE_TIMEOUT = 14 * 24 * 3600

log = logging.getLogger("anyrank")


class Attempt:
    def __init__(self, plan: Plan, world: World, console: Console) -> None:
        self.plan = plan
        self.world = world
        self.console = console
        self.writer = RunWriter(plan.folder, world)
        self.loop: Loop | None = None

    def run(self) -> Outcome | None:
        """None after a failure, which the watchdog has then reported."""
        activity.current = activity.Activity(warming_up=True)
        board = Board(self.writer.board)
        watchdog = Watchdog(self.world, board, self.plan.settings.hang_timeout, self)
        try:
            outcome = self._train(watchdog)
        except (Exception, SystemExit) as error:
            if self._ends_all_ranks_before_training(error):
                watchdog.close()
                self.writer.withdraw()
                raise
            log.debug("This rank's own error:", exc_info=error)
            watchdog.report(self._with_advice(error))
            watchdog.close()
            return None
        watchdog.close()
        self.writer.release(tidy=True)
        self.world.close()
        return outcome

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

    def _train(self, watchdog: Watchdog) -> Outcome:
        folder = self.plan.folder
        restarted = self.writer.take(self.plan.settings.rendezvous_timeout)
        if restarted and self.world.on_main(folder.stop_file.exists):
            log.info("Not training: `anyrank stop` has ended this job's run.")
            self.world.on_main(
                lambda: self.writer.update_status(state="stopped", reason=STOP_COMMAND)
            )
            return Outcome(state="stopped", reason=STOP_COMMAND, run_dir=str(folder.path))
        log_path = folder.logs / f"rank-{self.world.rank}.log"
        watchdog.dump_stacks_to(self.world.together(lambda: self.console.log_to(log_path)))
        # A restart repeats the command line, but must not go back to the same step again.
        which = "latest" if restarted else self.plan.request.checkpoint
        with stop_request.watching(folder.stop_file if self.world.is_main else None):
            session = set_up(self.plan, self.world, which)
            self.world.on_main(lambda: self.writer.begin(session))
            introduce(session, self.world, folder.path)
            self.loop = Loop(session, self.world, self.writer, self.console)
            return self.loop.run()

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
    placement = own_placement()
    if placement.local_rank == 0:
        Outcome(state="running").publish()
    outcome: Outcome | None
    with Console(speaks=placement.rank == 0) as console:
        try:
            outcome = _join(trainer, request, console).run()
        except ExplainedError as error:
            refused = isinstance(error, Refusal)
            outcome = Outcome(state="refused" if refused else "failed", reason=error.cause)
            if placement.rank == 0 or not error.known_to_all:
                console.shout(error.message)
        except Interrupted as interruption:
            reason = str(interruption)
            outcome = Outcome(state="stopped", reason=reason, retry=reason != STOP_COMMAND)
            log.info("Stopped before training (%s). Nothing was changed.", interruption)
    # Where a running attempt failed, the rank that reported it has published the outcome.
    return conclude(outcome) if outcome else Outcome(state="failed").exit_status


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


def _join(trainer: type[AnyTrainer], request: Request, console: Console) -> Attempt:
    try:
        plan = Plan(trainer, request)
    except Refusal as refusal:
        bootstrap(refusal=refusal)
        raise
    world = bootstrap(
        plan.settings.device,
        rendezvous_timeout=plan.settings.rendezvous_timeout,
        collective_timeout=_COLLECTIVE_TIMEOUT,
        share_gpus=plan.engine.cuda.share,
    )
    return Attempt(plan, world, console)
