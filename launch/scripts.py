"""Telling a script that trains by itself from a module that holds a Trainer."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from anyrank.adapters.sources import names_used_by

RUNNER = "anyrank.script"


def script_called(name: str) -> Path | None:
    """The file of this path or module name, if it uses anyrank.Run or a library to adapt."""
    if not name or name.startswith("-"):
        return None
    file = Path(name).expanduser() if name.endswith(".py") else Path(name.replace(".", "/") + ".py")
    names = names_used_by(file)
    has_own_loop = "Run" in names.of_anyrank and not names.calls_main
    return file if has_own_loop or names.needs_an_adapter else None


class KeepingOwnFlags(TyperCommand):
    """What follows a script and `--` is the script's, whatever options this command has."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        end = args.index("--") if "--" in args else len(args)
        words = (word.removeprefix("--script=") for word in args[:end])
        if end == len(args) or not any(map(script_called, words)):
            return super().parse_args(ctx, args)
        super().parse_args(ctx, args[:end])
        ctx.args += args[end:]
        return ctx.args
