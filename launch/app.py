"""Puts the subcommands together, importing only those that may run."""

import ast
import importlib.util
import pkgutil
import sys
from collections.abc import Collection
from pathlib import Path

import typer

from launch.refusing import refusing
from launch.scripts import KeepingOwnFlags

_COMMANDS = {
    "run": "launch.commands.run:run",
    "submit": "launch.commands.submit:submit",
    "status": "launch.commands.status:status",
    "stop": "launch.commands.stop:stop",
    "report": "launch.commands.report.command:report",
    "replay": "launch.commands.replay.command:replay",
    "sample": "launch.commands.sample:command",
    "project": "launch.commands.project:project",
    "evaluate": "launch.commands.evaluate:evaluate",
    "import": "launch.commands.importing:import_checkpoint",
    "export": "launch.commands.export:export",
    "new": "launch.commands.new:new",
    "verify": "launch.commands.verify.command:verify",
    "doctor": "launch.commands.doctor.command:doctor",
}
_OF_DATA = {
    "check": "launch.commands.data:check",
    "convert": "launch.commands.data:convert",
    "example": "launch.commands.takes:example",
}
_OF_CACHE = {"list": "launch.commands.cache:list_entries", "prune": "launch.commands.cache:prune"}
_PASS_FLAGS_ON = ("run", "replay", "sample", "submit", "verify")
ALL = (*_COMMANDS, "data", "cache")


def main() -> None:
    first = sys.argv[1] if sys.argv[1:] else "--help"
    make_app([first] if first in (*ALL, "--help") else ALL)(prog_name="anyrank")


def make_app(runnable: Collection[str] = ALL) -> typer.Typer:
    app = typer.Typer(
        help="Train generative models under torchrun or SLURM, on any number of processes.",
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, target in _COMMANDS.items():
        if name in runnable:
            passes_on = name in _PASS_FLAGS_ON
            options = {"allow_extra_args": passes_on, "ignore_unknown_options": passes_on}
            # The help of `sample` depends on the trainer.
            register = app.command(
                name,
                cls=KeepingOwnFlags if passes_on else None,
                context_settings=options,
                add_help_option=name != "sample",
            )
            register(refusing(pkgutil.resolve_name(target)))
        elif "--help" in runnable:
            app.command(name, help=_docstring_of(target))(lambda: None)
    data = typer.Typer(
        help="Check or convert training data.", no_args_is_help=True, rich_markup_mode=None
    )
    for name, target in _OF_DATA.items() if "data" in runnable else ():
        data.command(name)(refusing(pkgutil.resolve_name(target)))
    app.add_typer(data, name="data")
    cache = typer.Typer(help="List or prune the cache of prepared data.", rich_markup_mode=None)
    for name, target in _OF_CACHE.items() if "cache" in runnable else ():
        cache.command(name)(refusing(pkgutil.resolve_name(target)))
    cache.callback(invoke_without_command=True)(_list_by_default)
    app.add_typer(cache, name="cache")
    return app


def _list_by_default(context: typer.Context) -> None:
    if not context.invoked_subcommand:
        pkgutil.resolve_name(_OF_CACHE["list"])()


def _docstring_of(target: str) -> str | None:
    """Read from the source: importing every command would make --help three times as slow."""
    module, _, name = target.partition(":")
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    body = ast.parse(Path(spec.origin).read_bytes()).body
    return next(
        ast.get_docstring(f) for f in body if isinstance(f, ast.FunctionDef) and f.name == name
    )
