"""The `compile` setting for a traceable trainer: a micro-batch, to its gradients, is one graph."""

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from common.compile.tracing import Trace, Untraceable, form_of, trace
from common.distributed.activity import long_work
from common.errors import Failure
from common.step.gradients import unshared
from common.step.micro_batch import Loss, MicroBatch

if TYPE_CHECKING:
    from common.step.phase import Phase

Work = Callable[[MicroBatch], Loss | None]

# A graph is traced again and compared in its 2nd step, its 16th, its 128th and so on.
_FIRST_CHECK, _CHECKS_APART = 2, 8


@dataclasses.dataclass
class _Graph:
    trace: Trace
    shared: list[str]
    compiled: Callable[..., Any] | None = None
    last_step: int = -1
    steps: int = 0
    next_check: int = _FIRST_CHECK


class PhaseTracer:
    """Even a phase's first micro-batch runs compiled, so no result depends on which rank has it."""

    def __init__(self, variant: Callable[[], Hashable], deterministic: bool) -> None:
        self.variant = variant
        self.deterministic = deterministic
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, phase: "Phase", work: Work, micro: MicroBatch) -> None:
        try:
            self._replay(self._graph_for(phase, work, micro), phase, micro)
        except Untraceable as reason:
            raise Failure(
                f"The trainer is marked as traceable, but {phase.label} is not: {reason}.",
                "Read what changes through anyrank.untraced(), or name it in trace_variant(). "
                "Or use --set compile=false.",
            ) from reason

    def _graph_for(self, phase: "Phase", work: Work, micro: MicroBatch) -> _Graph:
        if odd := [x for x in tree_leaves(micro.data) if not isinstance(x, _PLAIN | None)]:
            raise Untraceable(f"its data holds a {type(odd[0]).__name__}, and not only tensors")
        trained = tuple(name for name, p in phase.parameters.items() if p.requires_grad)
        code = getattr(work, "__code__", None)
        key = (phase.name, code, trained, self.variant(), form_of(micro.data))
        if key not in self._graphs:
            with long_work(f"tracing {phase.label}"):
                # The first run fills the trainer's caches, and derives the shared tensors.
                _traced(phase, work, micro, [])
                shared = sorted(phase.effects.leaves)
                self._graphs[key] = _Graph(_traced(phase, work, micro, shared), shared)
        graph, step = self._graphs[key], phase.context.progress.step
        graph.steps, graph.last_step = graph.steps + (step != graph.last_step), step
        if graph.steps == graph.next_check:
            graph.next_check *= _CHECKS_APART
            with long_work(f"tracing {phase.label}"):
                _traced(phase, work, micro, graph.shared)
                graph.trace.require_same(_traced(phase, work, micro, graph.shared))
        return graph

    def _replay(self, graph: _Graph, phase: "Phase", micro: MicroBatch) -> None:
        inputs = graph.trace.inputs(_given(phase, micro, graph.shared))
        with (
            nullcontext() if graph.compiled else long_work(f"compiling {phase.label}"),
            torch.no_grad(),
            torch.autocast(phase.context.world.device.type, enabled=False),
        ):
            graph.compiled = graph.compiled or self.compile(graph.trace.module(), inputs)
            outputs = graph.compiled(*inputs)
        gradients, rows, micro._losses, micro._logged, micro.weight = graph.trace.result_from(
            outputs
        )
        phase.gradients.hold(unshared(gradients.items()))
        phase.effects.put_unfiled(rows)

    def compile(self, module: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        from torch._inductor import config, standalone_compile

        # The few draws that stay in a graph then follow from the seed, as eager ones do.
        options = {"fallback_random": True}
        if hasattr(config, "deterministic"):
            options["deterministic"] = self.deterministic
        with config.patch(options):
            return standalone_compile(module, [*inputs], dynamic_shapes="from_example_inputs")


_PLAIN = Tensor | bool | int | float | str


def _given(phase: "Phase", micro: MicroBatch, shared: list[str]) -> list[Tensor]:
    data = [leaf for leaf in tree_leaves(micro.data) if isinstance(leaf, Tensor)]
    return data + [phase.effects.leaf(address) for address in shared]


def _traced(phase: "Phase", work: Work, original: MicroBatch, shared: list[str]) -> Trace:
    """It leaves the micro-batch as it was."""
    data = tree_map_only(Tensor, Tensor.clone, original.data)
    micro = MicroBatch(original.index, original.size, data, phase.effects)

    def compute() -> object:
        phase.differentiate(work, micro)
        rows = phase.effects.take_unfiled()
        gradients = dict(sorted(phase.gradients.take().items()))
        return gradients, rows, micro._losses, micro._logged, micro.weight

    # Or weights that autocast has converted before would be constants of the graph.
    torch.clear_autocast_cache()
    found = trace(compute, _given(phase, micro, shared))
    phase.rewind(original)
    return found
