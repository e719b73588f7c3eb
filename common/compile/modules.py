"""The `compile` setting. Networks are swapped for their compiled forms only while a phase runs."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from common.distributed.activity import long_work
from common.step.effects import Effects

Method = Callable[..., Any]

BACKEND = "inductor"
# One method serves several phases, with gradients and without, and at every stage of growth.
_MOST_GRAPHS = 32
# Compiling takes minutes, and mostly happens in a phase's first micro-batches.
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
    """A phase's first micro-batch is eager, and shows what it shares and if it can be compiled."""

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
        self._turns: Counter[str] = Counter()

    def run(self, phase: str, effects: Effects, micro_batch: Callable[[], None]) -> None:
        self._turns[phase] += 1
        if phase in self._eager:
            micro_batch()
        elif phase not in self._shared:
            with _SecondDerivatives() as watch:
                micro_batch()
            self._shared[phase] = list(effects.leaves)
            if watch.seen:
                self._leave_eager(phase)
        else:
            slow = self._turns[phase] <= _SLOW_TURNS
            try:
                with (
                    long_work("compiling") if slow else nullcontext(),
                    self._swapped(phase, effects),
                ):
                    micro_batch()
            except RuntimeError as error:
                # A phase may have a penalty that joins in only now and then.
                if not re.search("double backward|create_graph", str(error)):
                    raise
                self._leave_eager(phase)
                micro_batch()

    def _leave_eager(self, phase: str) -> None:
        self._eager.add(phase)
        log.debug("Phase %s differentiates twice, so it is not compiled.", phase)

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
