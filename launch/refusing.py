"""Turning an error that explains itself into a message and an exit status."""

import functools
import io
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ParamSpec

from common.errors import ExitStatus, ExplainedError, Refusal
from common.urls import require_local

P = ParamSpec("P")


def require_local_paths(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path) and name not in ("run", "runs", "run_dir", "data", "path"):
                require_local(path, f"'{name}'")


def refusing(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def guarded(*arguments: P.args, **options: P.kwargs) -> None:
        # A name that the terminal's encoding lacks must not end the command.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            require_local_paths(options)
            command(*arguments, **options)
        except ExplainedError as error:
            print(error.message, file=sys.stderr)
            sys.exit(ExitStatus.REFUSED if isinstance(error, Refusal) else ExitStatus.FAILED)

    return guarded
