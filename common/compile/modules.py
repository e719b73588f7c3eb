"""Compiled modules. They take the place of the networks only while a micro-batch runs."""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from common.distributed.activity import long_work
from common.step.batches import copy_of
from common.step.effects import Effects
from common.step.micro_batch import MicroBatch
from common.step.phase import Phase, Work
from common.step.runner import Runner
from common.torch_internals import allow_graphs, without_mode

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


class ModuleCompiler(Runner):
    """A phase's first micro-batch is eager, and shows what it shares and if it can be compiled."""

    def __init__(self, methods: Iterable[Any]) -> None:
        allow_graphs(_MOST_GRAPHS)
        # Our caches hold constant tensors, which are rightly traced instead.
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        self._compiled = [
            (method.__self__, method.__name__, torch.compile(method, backend=BACKEND))
            for method in methods
        ]
        self._shared: dict[str, list[str]] = {}
        self._eager: set[str] = set()
        self._turns: Counter[str] = Counter()
        # The current micro-batch's data, before its code could edit it.
        self._spare: Any = None

    def tries(self, phase: Phase, micro: MicroBatch) -> Iterator[None]:
        name = phase.name
        self._turns[name] += 1
        if name in self._eager:
            yield
            return
        if name not in self._shared:
            with _SecondDerivatives(are_possible=True) as watch:
                yield
            self._shared[name] = list(phase.effects.leaves)
        else:
            self._spare, is_slow = copy_of(micro.data), self._turns[name] <= _SLOW_TURNS
            with (
                long_work("compiling") if is_slow else nullcontext(),
                _SecondDerivatives(are_possible=False) as watch,
                self._swapped(name, phase.effects, watch),
            ):
                yield
            # A penalty may join in only now and then.
            if watch.seen:
                self._start_again(phase, micro)
                yield
        if watch.seen:
            self._eager.add(name)
            log.debug("Not compiling %s, which differentiates twice.", phase.label)

    def run(self, phase: Phase, work: Work, micro: MicroBatch) -> None:
        try:
            super().run(phase, work, micro)
        except RuntimeError as error:
            # A penalty that is inside a compiled method shows only by this error.
            if phase.name in self._eager or not re.search("double backward", str(error)):
                raise
            self._eager.add(phase.name)
            self._start_again(phase, micro)
            phase.differentiate(work, micro)

    def _start_again(self, phase: Phase, micro: MicroBatch) -> None:
        phase.rewind(micro)
        micro.data = self._spare

    @contextmanager
    def _swapped(self, name: str, effects: Effects, watch: "_SecondDerivatives") -> Iterator[None]:
        # Derived beforehand, shared tensors are inputs of the graph instead of breaks in it.
        for address in self._shared[name]:
            effects.leaf(address)
        for owner, attribute, compiled in self._compiled:
            setattr(owner, attribute, partial(watch.unwatched, compiled))
        try:
            yield
        finally:
            for owner, attribute, _ in self._compiled:
                vars(owner).pop(attribute, None)


class _SecondDerivatives(TorchFunctionMode):
    """Notices `create_graph=True`, which compiled code cannot do.

    No exception could take a script's loop back to its start. So the pass runs on, with first
    derivatives in their place, and its result is thrown away.
    """

    def __init__(self, are_possible: bool) -> None:
        super().__init__()
        self.are_possible = are_possible
        self.seen = False

    def unwatched(self, compiled: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Under any mode, the compiler would break its graph at many of torch's methods."""
        with without_mode(self):
            return compiled(*args, **kwargs)

    def __torch_function__(
        self, function: Method, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (kwargs and kwargs.get("create_graph")):
            return function(*args, **(kwargs or {}))
        self.seen = True
        if self.are_possible:
            return function(*args, **kwargs)
        found = function(*args, **kwargs | {"create_graph": False, "retain_graph": True})
        return found and tuple(g if g is None else g.detach().requires_grad_() for g in found)
