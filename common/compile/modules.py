"""Compiled modules. They take the place of the networks only while a micro-batch runs."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.errors import Failure
from common.step.batches import copy_of
from common.step.micro_batch import MicroBatch
from common.step.phase import Phase
from common.step.runner import Runner
from common.torch_internals import allow_graphs, compiler_error, without_mode

Method = Callable[..., Any]

BACKEND = "inductor"
# One method serves several phases, with gradients and without, and at every stage of growth.
_MOST_GRAPHS = 32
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


class BlockCompiler(Runner):
    """For sharded models. Their gradients leave block by block, so nothing can be tried out."""

    def __init__(self, methods: Iterable[Method]) -> None:
        self._compiled = _compiled(methods)

    def tries(self, phase: Phase, micro: MicroBatch) -> Iterator[None]:
        with _swapped(self._compiled):
            yield


class ModuleCompiler(Runner):
    """Compiles the micro-batches that it can. A phase's first is eager, and shows what it shares.

    If `is_exact`, it follows from the micro-batch alone whether its result is the eager or the
    compiled one. What came before only decides which is tried first.
    """

    def __init__(self, methods: Iterable[Method], is_exact: bool) -> None:
        self.is_exact = is_exact
        self._compiled = _compiled(methods)
        self._shared: dict[str, list[str]] = {}
        # The phases whose last micro-batch was compiled, or could have been.
        self._promising: set[str] = set()
        self._obstructed: set[str] = set()

    def tries(self, phase: Phase, micro: MicroBatch) -> Iterator[None]:
        name = phase.name
        if name in self._obstructed and not self.is_exact:
            yield
            return
        if name not in self._promising:
            spare = copy_of(micro.data) if self.is_exact else None
            with self._trying(phase, is_compiled=False) as obstacles:
                yield
            self._shared[name] = list(phase.effects.leaves)
            if obstacles.found or not self.is_exact:
                return
            _again(phase, micro, spare)
        # Derived beforehand, shared tensors are inputs of the graph instead of breaks in it.
        for address in self._shared[name]:
            phase.effects.leaf(address)
        spare = copy_of(micro.data)
        with self._trying(phase, is_compiled=True) as obstacles:
            yield
        # A penalty may join in only now and then.
        if obstacles.found:
            _again(phase, micro, spare)
            yield

    @contextmanager
    def _trying(self, phase: Phase, is_compiled: bool) -> Iterator["_Obstacles"]:
        obstacles, calls = _Obstacles(is_compiled, self.is_exact), {}
        # Exact, an eager try must find no obstacle that a compiled one would not, and so does not
        # look into the methods either.
        if is_compiled or self.is_exact:
            calls = {m: partial(obstacles.call, fast, m) for m, fast in self._compiled.items()}
        with obstacles, _swapped(calls):
            yield obstacles
        (self._promising.discard if obstacles.found else self._promising.add)(phase.name)
        if obstacles.found and phase.name not in self._obstructed:
            self._obstructed.add(phase.name)
            where = " where" if self.is_exact else ":"
            log.info("Not compiling %s%s %s.", phase.label, where, obstacles.found)


def _compiled(methods: Iterable[Method]) -> dict[Method, Method]:
    allow_graphs(_MOST_GRAPHS)
    # Our caches hold constant tensors, which are rightly traced instead.
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
    return {method: torch.compile(method, backend=BACKEND) for method in methods}


@contextmanager
def _swapped(calls: Mapping[Any, Method]) -> Iterator[None]:
    places = [(vars(method.__self__), method.__name__, call) for method, call in calls.items()]
    own = [attributes.get(name) for attributes, name, _ in places]
    for attributes, name, call in places:
        attributes[name] = call
    try:
        yield
    finally:
        for (attributes, name, _), before in zip(places, own, strict=True):
            attributes.pop(name, None)
            if before is not None:
                attributes[name] = before


def _again(phase: Phase, micro: MicroBatch, data: Any) -> None:
    phase.rewind(micro)
    micro.data = data
    # A cast that the other try has left would be differentiated along its path.
    torch.clear_autocast_cache()


class _Obstacles(TorchFunctionMode):
    """Notices what compiled code cannot do, such as a second derivative.

    No exception could take a script's loop back to its start. So a compiled pass runs on with
    stand-ins, and its result is thrown away.
    """

    def __init__(self, is_compiled: bool, is_exact: bool) -> None:
        super().__init__()
        self.is_compiled = is_compiled
        self.is_exact = is_exact
        self.found = ""

    def call(self, compiled: Method, eager: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # Under any mode, the compiler would break its graph at many of torch's methods.
            with without_mode(self):
                return (compiled if self.is_compiled and not self.found else eager)(*args, **kwargs)
        except compiler_error() as error:
            self.found = str(error).replace("\n", " ")[:300]
            if self.is_exact:
                # It may be this node's own trouble, such as a missing compiler.
                raise Failure(
                    f"The compiler has failed: {self.found}",
                    "With deterministic, no rank goes on without it. Use --set compile=false.",
                ) from error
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
