"""One attempt from the outside: meet the other ranks, train, and tell the launcher how it went."""

import logging
import os

from common.distributed.bootstrap import bootstrap
from common.distributed.environment import Placement, read_placement
from common.distributed.signals import STOP_COMMAND
from common.errors import ExplainedError, Interrupted, Refusal
from common.runs.outcome import Outcome
from common.settings.run import without_namesakes
from common.training.attempt import Attempt
from common.training.console import Console
from common.training.flags import Request
from common.training.plan import Plan
from common.training.trainer import AnyTrainer

# The watchdog decides what is a hang; a collective's own timeout cannot tell it from long work.
_COLLECTIVE_TIMEOUT = 14 * 24 * 3600

log = logging.getLogger("anyrank")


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
        share_gpus=without_namesakes(plan.settings).cuda.share,
    )
    return Attempt(plan, world, console)
