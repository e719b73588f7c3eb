"""Names that are imported on first use, so that the `anyrank` command starts without torch.

They are listed once, under `if TYPE_CHECKING`, where type checkers read them too.
"""

import ast
import importlib
import sys
from pathlib import Path

from anyrank.names import objection_to


def attach(module_name: str) -> None:
    module = sys.modules[module_name]
    source = ast.parse(Path(str(module.__file__)).read_bytes())
    (listing,) = (node for node in source.body if isinstance(node, ast.If))
    imports = (node for node in listing.body if isinstance(node, ast.ImportFrom))
    homes = {alias.name: str(node.module) for node in imports for alias in node.names}

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module '{module_name}' has no attribute '{name}'")
        if objection := objection_to("common", homes[name].partition(".")[0]):
            raise ImportError("\n".join(objection))
        return vars(module).setdefault(name, getattr(importlib.import_module(homes[name]), name))

    vars(module).update(__getattr__=load, __all__=sorted(homes), __dir__=lambda: sorted(homes))
