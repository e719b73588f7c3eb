"""Telling from its source what kind of script a file is. Nothing of it is run."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_LIBRARIES = {"accelerate", "transformers", "trl", "lightning", "pytorch_lightning"}
_MOST_FILES = 200


@dataclass
class Names:
    """What a file and the modules beside it import, and which names of anyrank they use."""

    imported: set[str] = field(default_factory=set)
    of_anyrank: set[str] = field(default_factory=set)
    calls_main: bool = False

    @property
    def starts_by_itself(self) -> bool:
        own = self.of_anyrank & {"Run", "bootstrap", "main", "Trainer", "pictures"}
        return bool(own) or "anyrank.pictures" in self.imported

    @property
    def needs_an_adapter(self) -> bool:
        packages = {module.partition(".")[0] for module in self.imported}
        is_asked = bool(packages & _LIBRARIES) or "anyrank.adapt" in self.imported
        return is_asked and not self.starts_by_itself


def names_used_by(file: Path) -> Names:
    files, names = [file], Names()
    for source in files:
        imported, used = _names_in(source)
        names.calls_main |= source == file and "main" in used
        names.imported.update(imported)
        names.of_anyrank |= used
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
    return names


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
