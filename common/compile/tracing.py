"""Recording all tensor operations of a function, backward passes included, as one graph.

Python runs only while the graph is recorded. Random draws, and calls of `untraced`, stay outside
the graph: they are made again before each run, in their first order, and become its inputs.
"""

import operator
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from common.step import untraced
from common.torch_internals import in_backward

aten = torch.ops.aten
# The compiler only guesses their results' strides, on which the recorded views rely.
_CHOOSE_A_LAYOUT = (aten.convolution.default, aten.convolution_backward.default)


class Draw(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @torch.no_grad()
    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)


@dataclass
class Trace:
    """`places` says where each input of the graph is among the given, drawn and other tensors."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    draws: list[Draw] = field(default_factory=list)
    drawn_forms: list[object] = field(default_factory=list)
    # Parameters, buffers and constants. The graph sees what is changed in place in them.
    others: list[Tensor] = field(default_factory=list)
    places: list[tuple[str, int]] = field(default_factory=list)
    # The function's result, with None for each tensor.
    result: tuple[list[Any], Any] = field(default_factory=lambda: ([], None))
    outputs: list[int] = field(default_factory=list)

    def module(self) -> fx.GraphModule:
        return fx.GraphModule(torch.nn.Module(), self.graph)

    def inputs(self, given: Sequence[Tensor]) -> list[Tensor]:
        drawn: list[Tensor] = []
        for draw, form in zip(self.draws, self.drawn_forms, strict=True):
            drawn += _tensors_in(result := draw())
            if form_of(result) != form:
                raise Untraceable(f"{draw.function!r} gave other shapes or values than at first")
        sources = {"given": given, "drawn": drawn, "other": self.others}
        return [sources[source][place].detach() for source, place in self.places]

    def result_from(self, outputs: Sequence[Tensor]) -> Any:
        leaves = list(self.result[0])
        for place, output in zip(self.outputs, outputs, strict=True):
            leaves[place] = output
        return self.result[1].unflatten(leaves)

    def require_same(self, later: "Trace") -> None:
        """A value that Python has computed is fixed in the graph, and so must not change."""
        for old, new in zip(self.graph.nodes, later.graph.nodes, strict=False):
            if _written(old) != _written(new):
                raise Untraceable(f"{_written(old):.200} has become {_written(new):.200}")
        if (self.places, self.draws, self.result) != (later.places, later.draws, later.result):
            raise Untraceable("its draws, the arguments of untraced() or its reports have changed")
        for old_tensor, new_tensor in zip(self.others, later.others, strict=True):
            if old_tensor is not new_tensor and not torch.equal(old_tensor, new_tensor):
                raise Untraceable(f"a tensor of shape {list(old_tensor.shape)} has been replaced")


def trace(function: Callable[[], object], given: Sequence[Tensor]) -> Trace:
    """Runs `function`, which reads the `given` tensors; each later run is given its own."""
    with _Recorder(given) as recorder:
        untraced.current.record_call = recorder.record_call
        try:
            leaves, structure = tree_flatten(function())
        finally:
            untraced.current.record_call = None
    found = recorder.trace
    found.outputs = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    found.graph.output(tuple(recorder.node_of(leaves[place]) for place in found.outputs))
    found.result = ([None if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
    return found


def form_of(value: object) -> tuple[object, ...]:
    """All but the numbers in its tensors."""
    leaves, structure = tree_flatten(value)
    return structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)


class _Recorder(TorchDispatchMode):
    """Like make_fx, which can neither leave draws out nor take what it finds as inputs."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.is_paused = False
        self._nodes: Any = WeakIdKeyDictionary()
        self._places: Any = WeakIdKeyDictionary()
        self._places.update((tensor, ("given", place)) for place, tensor in enumerate(given))
        self._drawn = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if _reads_values(operation, args):
            raise Untraceable(f"the host reads a tensor's values, at {_caller()}")
        if torch.Tag.nondeterministic_seeded in operation.tags and (
            draw := _as_draw(operation, args, kwargs)
        ):
            drawn = self.draw(draw)
            if not operation._schema.is_mutable:
                return drawn
            operation, args, kwargs = aten.copy_.default, (args[0], drawn), {}
        # A fresh constant may be changed in place, so each run needs a copy.
        operation = aten.clone.default if operation is aten.lift_fresh.default else operation
        node = self.trace.graph.call_function(
            operation, *tree_map_only(Tensor, self.node_of, (args, kwargs))
        )
        result = operation(*args, **kwargs)
        self._bind(result, node, operation in _CHOOSE_A_LAYOUT)
        return result

    def record_call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.is_paused:
            return function(*args, **kwargs)
        enclosed = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        if _tensors_in((args, kwargs, enclosed)):
            raise TypeError("untraced() takes no tensors, since it runs before all that is traced")
        return self.draw(Draw(function, args, kwargs))

    def draw(self, draw: Draw) -> Any:
        if in_backward():
            raise Untraceable("it draws in a backward pass, as activation checkpointing does")
        self.is_paused = True
        try:
            # Copies, since two draws may give one tensor now, and two later.
            result = tree_map_only(Tensor, Tensor.clone, draw())
        finally:
            self.is_paused = False
        self.trace.draws.append(draw)
        self.trace.drawn_forms.append(form_of(result))
        for tensor in _tensors_in(result):
            self._places[tensor], self._drawn = ("drawn", self._drawn), self._drawn + 1
        return result

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            if tensor not in self._places:
                self._places[tensor] = ("other", len(self.trace.others))
                self.trace.others.append(tensor)
            self._nodes[tensor] = self.trace.graph.placeholder(f"input{len(self.trace.places)}")
            self.trace.places.append(self._places[tensor])
        return self._nodes[tensor]

    def _bind(self, result: object, node: fx.Node, pins_layout: bool) -> None:
        call = self.trace.graph.call_function
        if isinstance(result, Tensor):
            self._nodes[result] = node
            if pins_layout:
                for layout in (torch.contiguous_format, torch.channels_last):
                    if result.is_contiguous(memory_format=layout):
                        self._nodes[result] = call(
                            aten.contiguous.default, (node,), {"memory_format": layout}
                        )
                        break
        if isinstance(result, tuple | list):
            for place, part in enumerate(result):
                if part is not None:
                    self._bind(part, call(operator.getitem, (node, place)), pins_layout)


def _reads_values(operation: Any, args: Any) -> bool:
    if operation is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors_in(args[1]))
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


def _as_draw(operation: Any, args: Any, kwargs: Any) -> Draw | None:
    """None if its numbers depend on those of a tensor, so that it must stay in the graph."""
    tensors, name = _tensors_in((args, kwargs)), operation.overloadpacket.__name__
    if not tensors:
        return Draw(operation, args, kwargs)
    if len(tensors) == 1 and name.endswith(("_like", "_")):
        like = torch.empty_like(args[0], device="meta")
        form = like.shape, like.stride(), like.dtype, args[0].device
        return Draw(_draw_like, (operation, *form, *args[1:]), kwargs)
    return None


def _draw_like(
    operation: Any, shape: Any, strides: Any, kind: Any, place: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    return operation(torch.empty_strided(shape, strides, dtype=kind, device=place), *args, **kwargs)


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _caller() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inner = ("torch.", __name__)
    frame = next(f for f in frames if not f.f_globals.get("__name__", "").startswith(inner))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _written(node: fx.Node) -> str:
    return f"{node.target}{node.args}{node.kwargs or ''}"


class Untraceable(Exception):
    """Says why."""
