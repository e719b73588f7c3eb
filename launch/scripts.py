"""Telling a script that has a loop of its own from a module that holds a Trainer."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

RUNNER = "anyrank.script"
_MOST_FILES = 200


def script_called(name: str) -> Path | None:
    """The file of this path or module name, if it or a module beside it uses anyrank.Run."""
    if not name or name.startswith("-"):
        return None
    file = Path(name).expanduser() if name.endswith(".py") else Path(name.replace(".", "/") + ".py")
    files, found = [file], False
    for source in files:
        imported, used = _names_in(source)
        if source == file and "main" in used:
            return None
        found |= "Run" in used
        beside = (
            file.parent / f"{module.replace('.', '/')}{end}"
            for module in imported
            for end in (".py", "/__init__.py")
        )
        files += [
            path
            for path in beside
            if path not in files and len(files) < _MOST_FILES and path.is_file()
        ]
    return file if found else None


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


def _names_in(file: Path) -> tuple[list[str], set[str]]:
    """The modules that it may import, and the names of anyrank that it uses."""
    nodes: list[ast.AST] = []
    with suppress(OSError, SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    plain = [alias for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    ours = {
        alias.asname or "anyrank" for alias in plain if alias.name.partition(".")[0] == "anyrank"
    }
    taken = [
        (str(n.module), a.name) for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names
    ]
    used = {name for module, name in taken if module == "anyrank"} | set(
        _attributes_of(ours, nodes)
    )
    return [*(a.name for a in plain), *(m for m, _ in taken), *map(".".join, taken)], used


def _attributes_of(names: set[str], nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in names:
            yield node.attr
