"""The `compile` setting. Networks are swapped for their compiled forms only while a phase runs."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from common.distributed.activity import long_work
from common.training.effects import Effects

Method = Callable[..., Any]

BACKEND = "inductor"
# One method serves several phases, with gradients and without, and at every stage of growth.
_MOST_GRAPHS = 32
# Compiling takes minutes, and mostly happens in a phase's first compiled turns.
_SLOW_TURNS = 3

log = logging.getLogger("anyrank")


def forward_methods(parts: Iterable[object]) -> list[Method]:
    """Those of the outermost modules that have one, and something to train."""
    found: list[Method] = []
    for part in parts:
        if isinstance(part, nn.Module) and any(p.requires_grad for p in part.parameters()):
            has_forward = type(part).forward is not nn.Module.forward
            found += [part.forward] if has_forward else forward_methods(part.children())
    return found


class Compiler:
    """A phase's first turn is eager, and shows whether it can be compiled and what it shares."""

    def __init__(self, methods: Iterable[Any]) -> None:
        torch._dynamo.config.cache_size_limit = _MOST_GRAPHS
        # Our caches hold constant tensors, which are rightly traced instead.
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        self._compiled = [
            (method.__self__, method.__name__, torch.compile(method, backend=BACKEND))
            for method in methods
        ]
        self._shared: dict[str, list[str]] = {}
        self._eager: set[str] = set()
        self._turns: dict[str, int] = {}

    @contextmanager
    def phase(self, name: str, effects: Effects) -> Iterator[None]:
        turn = self._turns[name] = self._turns.get(name, -1) + 1
        if turn == 0:
            with _SecondDerivatives() as watch:
                yield
            self._shared[name] = list(effects.leaves)
            if watch.seen:
                self._eager.add(name)
                log.debug("Phase %s differentiates twice, so it is not compiled.", name)
        elif name in self._eager:
            yield
        elif turn <= _SLOW_TURNS:
            with long_work(f"compiling phase {name}"), self._swapped(name, effects):
                yield
        else:
            with self._swapped(name, effects):
                yield

    @contextmanager
    def _swapped(self, name: str, effects: Effects) -> Iterator[None]:
        # Derived beforehand, shared tensors are inputs of the graph instead of breaks in it.
        for address in self._shared[name]:
            effects.leaf(address)
        for owner, attribute, compiled in self._compiled:
            setattr(owner, attribute, compiled)
        try:
            yield
        finally:
            for owner, attribute, _ in self._compiled:
                vars(owner).pop(attribute, None)


class _SecondDerivatives(TorchFunctionMode):
    seen = False

    def __torch_function__(
        self, function: Method, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= bool(kwargs and kwargs.get("create_graph"))
        return function(*args, **(kwargs or {}))
