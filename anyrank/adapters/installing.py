"""Adapts each library once the script has imported it, and imports none by itself."""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each library's module, with the module of ours whose `adapt` gets it.
_ADAPTERS = {
    "torch": "joining",
    "accelerate": "accelerate.accelerator",
    "transformers.training_args": "transformers.arguments",
    "transformers.trainer": "transformers.trainer",
    "torchmetrics": "lightning.metrics",
    "lightning.pytorch": "lightning.trainer",
    "pytorch_lightning": "lightning.trainer",
}


@cache
def install() -> None:
    waiting = {name for name in _ADAPTERS if name not in sys.modules}
    sys.meta_path.insert(0, _Finder(waiting))
    for name in [name for name in _ADAPTERS if name not in waiting]:
        _adapt(sys.modules[name])


def _adapt(module: ModuleType) -> None:
    importlib.import_module(f"anyrank.adapters.{_ADAPTERS[module.__name__]}").adapt(module)


class _Finder:
    def __init__(self, waiting: set[str]) -> None:
        self.waiting = waiting

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.waiting)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, waiting: set[str]) -> None:
        self._loader, self._waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._waiting.discard(module.__name__)
        _adapt(module)
