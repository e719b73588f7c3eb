"""The `compile` setting for a traceable trainer: a micro-batch, to its gradients, is one graph."""

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from common.compile.tracing import Trace, Untraceable, form_of, trace
from common.distributed.activity import long_work
from common.errors import Failure
from common.runs.checkpoints import Checkpoints
from common.step.gradients import unshared
from common.step.micro_batch import MicroBatch
from common.step.phase import Phase, Work
from common.step.runner import Runner

# A graph is traced again and compared in its 2nd step, its 16th and its 128th.
_FIRST_CHECK, _CHECKS_APART = 2, 8
# Later on, it is that many steps of the run between two checks.
_LONGEST_GAP = 256


@dataclasses.dataclass
class _Graph:
    trace: Trace
    shared: list[str]
    # How many steps the run had taken when the trace was last known to be right.
    checked_at: int
    compiled: Callable[..., Any] | None = None
    last_step: int = -1
    steps: int = 0
    next_check: int = _FIRST_CHECK


class PhaseTracer(Runner):
    """Even a phase's first micro-batch runs compiled, so no result depends on which rank has it."""

    # A traced micro-batch is one call, whose gradients all come at its end.
    allows_overlap = False

    def __init__(
        self, variant: Callable[[], Hashable], deterministic: bool, checkpoints: Checkpoints
    ) -> None:
        self.variant = variant
        self.deterministic = deterministic
        self.checkpoints = checkpoints
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, phase: Phase, work: Work, micro: MicroBatch) -> None:
        if not phase.optimizers:
            return super().run(phase, work, micro)
        try:
            return self._replay(self._graph_for(phase, work, micro), phase, micro)
        except Untraceable as reason:
            raise _failure(phase, reason) from reason

    def _graph_for(self, phase: Phase, work: Work, micro: MicroBatch) -> _Graph:
        if odd := [x for x in tree_leaves(micro.data) if not isinstance(x, _PLAIN | None)]:
            raise Untraceable(f"its data holds a {type(odd[0]).__name__}, and not only tensors")
        trained = tuple(name for name, p in phase.parameters.items() if p.requires_grad)
        code = getattr(work, "__code__", None)
        key = (phase.name, code, trained, self.variant(), form_of(micro.data))
        step = phase.context.progress.step
        if key not in self._graphs:
            with long_work(f"tracing {phase.label}"):
                # The first run fills the trainer's caches, and derives the shared tensors.
                _traced(phase, work, micro, [])
                shared = sorted(phase.effects.leaves)
                self._graphs[key] = _Graph(_traced(phase, work, micro, shared), shared, step)
        graph = self._graphs[key]
        if step != graph.last_step:
            graph.steps, graph.last_step = graph.steps + 1, step
            if graph.steps == graph.next_check or step - graph.checked_at >= _LONGEST_GAP:
                self._check(graph, phase, work, micro)
            in_use = (g for g in self._graphs.values() if step - g.last_step < _LONGEST_GAP)
            self.checkpoints.sound_steps["traces"] = {min(g.checked_at for g in in_use)}
        return graph

    def _check(self, graph: _Graph, phase: Phase, work: Work, micro: MicroBatch) -> None:
        if graph.steps == graph.next_check:
            graph.next_check *= _CHECKS_APART
        try:
            with long_work(f"tracing {phase.label}"):
                _traced(phase, work, micro, graph.shared)
                graph.trace.require_same(_traced(phase, work, micro, graph.shared))
        except Untraceable as reason:
            raise _failure(phase, reason, self._way_back(graph)) from reason
        graph.checked_at = graph.last_step

    def _way_back(self, graph: _Graph) -> str:
        if graph.steps == _FIRST_CHECK:
            return ""  # No step has used the trace but the one that made it.
        sound = [step for step in self.checkpoints.steps() if step <= graph.checked_at]
        way = f"--checkpoint {sound[-1]} goes back" if sound else "Start again"
        first = graph.checked_at + 2
        return f"\nSteps from {first} on may have had the old value. {way} to undo them."

    def _replay(self, graph: _Graph, phase: Phase, micro: MicroBatch) -> None:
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
        phase.gradients.hold(unshared(gradients))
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


def _failure(phase: Phase, reason: Untraceable, more: str = "") -> Failure:
    return Failure(
        f"The trainer is marked as traceable, but {phase.label} is not: {reason}.",
        "Read what changes through anyrank.untraced(), or name it in trace_variant(). "
        f"Or use --set compile=false.{more}",
    )


def _given(phase: Phase, micro: MicroBatch, shared: list[str]) -> list[Tensor]:
    data = [leaf for leaf in tree_leaves(micro.data) if isinstance(leaf, Tensor)]
    return data + [phase.effects.leaf(address) for address in shared]


def _traced(phase: Phase, work: Work, original: MicroBatch, shared: list[str]) -> Trace:
    """It leaves the micro-batch as it was."""
    data = tree_map_only(Tensor, Tensor.clone, original.data)
    micro = MicroBatch(original.index, original.size, data, phase.effects, original.weight)

    def compute() -> object:
        phase.differentiate(work, micro)
        rows = phase.effects.take_unfiled()
        gradients = dict(sorted(phase.gradients.take().items()))
        return gradients, rows, micro._losses, micro._logged, micro.weight

    # Weights that autocast has converted before would be constants of the graph.
    torch.clear_autocast_cache()
    found = trace(compute, _given(phase, micro, shared))
    phase.rewind(original)
    return found
