"""The entry point of `python -m trainers.NAME`, under any launcher or none."""

import contextlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from common.distributed.signals import stop_request
from common.extras import import_quickly
from common.training import discovery

if TYPE_CHECKING:
    from common.settings.flags import Request
    from common.training.trainer import AnyTrainer


def main(trainer: "type[AnyTrainer] | str", arguments: Sequence[str] | None = None) -> NoReturn:
    """Train as the command line asks, then exit.

    Given as "module:Class", the trainer is imported only once signals are handled: importing
    torch takes seconds, in which a time warning would otherwise kill the process.
    """
    if discovery.is_looking:
        raise discovery.Found(trainer)
    stop_request.listen()
    from common.runs.outcome import final_outcome_of_this_launch

    if earlier := final_outcome_of_this_launch():
        sys.exit(earlier.exit_status)
    import_quickly("common.training.launching")
    trainer_class = pkgutil.resolve_name(trainer) if isinstance(trainer, str) else trainer
    status = run(trainer_class, sys.argv[1:] if arguments is None else arguments)
    if status:
        exit_at_once(status)
    sys.exit(0)


def exit_at_once(status: int) -> NoReturn:
    """A normal exit would wait for threads that may be stuck in a broken collective."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def run(trainer: "type[AnyTrainer]", arguments: Sequence[str]) -> int:
    """Like `main`, but returns the exit status and leaves signals alone."""
    from common.training import dry_run, launching

    about = (trainer.__doc__ or "").strip().partition("\n")[0]
    program, presets = f"python -m {discovery.module_of(trainer)}", trainer.presets().descriptions
    request = read_flags(arguments, program, about, presets)
    if isinstance(request, int):
        return request
    if request.dry_run or request.list_settings:
        return dry_run.describe(lambda: launching.plan_for(trainer, request))
    return launching.launch(trainer, request)


def read_flags(
    arguments: Sequence[str], program: str, about: str, presets: dict[str, str]
) -> "Request | int":
    """An exit status, after --help or a usage error."""
    from common.engine import attempt
    from common.runs.outcome import Outcome
    from common.settings.flags import parse_flags

    # Every rank gets the same flags, so rank 0 can speak for all.
    quiet = contextlib.redirect_stderr(io.StringIO())
    try:
        with contextlib.nullcontext() if attempt.own_placement().rank == 0 else quiet:
            return parse_flags(arguments, program, about, presets)
    except SystemExit as ending:
        refused = Outcome(state="refused", reason="The flags cannot be parsed.")
        return attempt.conclude(refused) if ending.code else 0
