"""Turning an error that explains itself into a message and an exit status."""

import functools
import io
import sys
from collections.abc import Callable
from typing import ParamSpec

from common.errors import ExitStatus, ExplainedError, Refusal

P = ParamSpec("P")


def refusing(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def guarded(*arguments: P.args, **options: P.kwargs) -> None:
        # A name that the terminal's encoding lacks must not end the command.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            command(*arguments, **options)
        except ExplainedError as error:
            print(error.message, file=sys.stderr)
            sys.exit(ExitStatus.REFUSED if isinstance(error, Refusal) else ExitStatus.FAILED)

    return guarded
