"""Compiled modules. They take the place of the networks only while a micro-batch runs."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.distributed.activity import long_work
from common.step.batches import copy_of
from common.step.effects import Effects
from common.step.micro_batch import MicroBatch
from common.step.phase import Phase
from common.step.runner import Runner
from common.torch_internals import allow_graphs, compiler_error, without_mode

Method = Callable[..., Any]

BACKEND = "inductor"
# One method serves several phases, with gradients and without, and at every stage of growth.
_MOST_GRAPHS = 32
# Compiling takes minutes, and mostly happens in a phase's first micro-batches.
_SLOW_TURNS = 3
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_TWICE = "it differentiates twice"

log = logging.getLogger("anyrank")


def forward_methods(parts: Iterable[object]) -> list[Method]:
    """Those of the outermost modules that have one, and something to train."""
    found: list[Method] = []
    for part in parts:
        if isinstance(part, nn.Module) and any(p.requires_grad for p in part.parameters()):
            # A forward that was assigned to the module may be any function, and stays as it is.
            has_forward = type(part).forward is not nn.Module.forward and "forward" not in vars(
                part
            )
            found += [part.forward] if has_forward else forward_methods(part.children())
    return found


class ModuleCompiler(Runner):
    """A phase's first micro-batch is eager, and shows what it shares and if it can be compiled."""

    def __init__(self, methods: Iterable[Any]) -> None:
        allow_graphs(_MOST_GRAPHS)
        # Our caches hold constant tensors, which are rightly traced instead.
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        self._compiled = [(method, torch.compile(method, backend=BACKEND)) for method in methods]
        self._shared: dict[str, list[str]] = {}
        self._eager: set[str] = set()
        self._turns: Counter[str] = Counter()

    def tries(self, phase: Phase, micro: MicroBatch) -> Iterator[None]:
        name = phase.name
        self._turns[name] += 1
        if name in self._eager:
            yield
            return
        if name not in self._shared:
            with _Obstacles(is_compiled=False) as obstacles:
                yield
            self._shared[name] = list(phase.effects.leaves)
        else:
            spare, is_slow = copy_of(micro.data), self._turns[name] <= _SLOW_TURNS
            with (
                long_work("compiling") if is_slow else nullcontext(),
                _Obstacles(is_compiled=True) as obstacles,
                self._swapped(name, phase.effects, obstacles),
            ):
                yield
            # A penalty may join in only now and then.
            if obstacles.found:
                phase.rewind(micro)
                micro.data = spare
                yield
        if obstacles.found:
            self._eager.add(name)
            log.info("Not compiling %s: %s.", phase.label, obstacles.found)

    @contextmanager
    def _swapped(self, name: str, effects: Effects, obstacles: "_Obstacles") -> Iterator[None]:
        # Derived beforehand, shared tensors are inputs of the graph instead of breaks in it.
        for address in self._shared[name]:
            effects.leaf(address)
        with ExitStack() as swaps:
            for method, compiled in self._compiled:
                call = partial(obstacles.call, compiled, method)
                swaps.enter_context(mock.patch.object(method.__self__, method.__name__, call))
            yield


class _Obstacles(TorchFunctionMode):
    """Notices what compiled code cannot do, such as a second derivative.

    No exception could take a script's loop back to its start. So a compiled pass runs on with
    stand-ins, and its result is thrown away.
    """

    def __init__(self, is_compiled: bool) -> None:
        super().__init__()
        self.is_compiled = is_compiled
        self.found = ""

    def call(self, compiled: Method, eager: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # Under any mode, the compiler would break its graph at many of torch's methods.
            with without_mode(self):
                return (eager if self.found else compiled)(*args, **kwargs)
        except compiler_error() as error:
            self.found = str(error).replace("\n", " ")[:300]
            return eager(*args, **kwargs)

    def __torch_function__(
        self, function: Method, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("create_graph"):
            self.found = _TWICE
            if self.is_compiled:
                first = function(*args, **kwargs | {"create_graph": False, "retain_graph": True})
                return first and tuple(map(_as_leaf, first))
        try:
            return function(*args, **(kwargs or {}))
        except RuntimeError as error:
            # A penalty that is inside a compiled method shows only by this error.
            if (
                function not in _BACKWARD
                or not self.is_compiled
                or "double backward" not in str(error)
            ):
                raise
            self.found = _TWICE
            return None


def _as_leaf(gradient: Tensor | None) -> Tensor | None:
    with suppress(RuntimeError):  # torch.func forbids it.
        return gradient if gradient is None else gradient.detach().requires_grad_()
    return gradient
