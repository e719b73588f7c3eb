"""What is left of a traced phase after Inductor's CPU scheduler has fused it. No code is built."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import config, ir, scheduler
from torch._inductor.compile_fx import compile_fx
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.meter import Launches
from common.compile import traced_phases

_DENSE = ("convolution", "mm", "scaled_dot_product")


class _Scheduled(BaseException):
    """Ends the compilation, past its handlers."""


@contextmanager
def counting_fused(meter: Launches) -> Iterator[None]:
    """Inside `pretend_gpu`: the meter counts a graph's kernels, and not its tracing."""

    def uncounted(work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            with mock.patch.object(meter, "counts", Counter()):
                return work(*arguments)

        return run

    def compile(_: object, module: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        with _disable_current_modes(), _pop_mode_temporarily():
            kernels = _kernels_of(module, inputs)

        def run(*inputs: Tensor) -> Any:
            assert meter.counts is not None
            meter.counts.update(kernels)
            # The graph knows nothing of the stand-in's card.
            with _pop_mode_temporarily() as gpu:
                outputs = uncounted(module)(*inputs)
            return gpu._marked(outputs, gpu.current)

        return run

    with (
        mock.patch.object(traced_phases, "_traced", uncounted(traced_phases._traced)),
        mock.patch.object(traced_phases.PhaseTracer, "compile", compile),
    ):
        yield


def _kernels_of(module: fx.GraphModule, inputs: list[Tensor]) -> Counter[str]:
    counts: Counter[str] = Counter()

    def count(nodes: list[Any]) -> None:
        for node in nodes:
            is_nothing = isinstance(node, scheduler.NopKernelSchedulerNode)
            if not (is_nothing or isinstance(node.node, ir.MultiOutput)):
                counts["launches"] += 1
                counts["bytes"] += 0 if _is_dense(node) else node.get_read_write_buffers_sizes()
        raise _Scheduled

    changes = {"_post_fusion_custom_pass": count, "fallback_random": True, "fx_graph_cache": False}
    try:
        with config.patch(changes), torch.no_grad():
            compile_fx(module, [*inputs])
    except _Scheduled:
        return counts
    raise RuntimeError("Inductor did not schedule the graph")


def _is_dense(node: Any) -> bool:
    if not node.is_extern():
        return False
    kernel = node.node
    name = str(kernel.op_overload or kernel.python_kernel_name)
    groups = kernel.kwargs.get("groups", 1)
    if "convolution_backward" in name:
        groups = kernel.unflatten_args(kernel.inputs, kernel.constant_args)[0][9]
    return any(word in name for word in _DENSE) and groups == 1
