"""What we need of torch that has no public name. A test of each says when a release changes it.

Sharding and tracing have private parts of their own, in `sharding/` and `compile/`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.lr_scheduler import ChainedScheduler
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils import worker

from common.errors import Refusal

F = TypeVar("F", bound=Callable[..., Any])


def require_parts(library: str, owner: object, *names: str) -> None:
    """Refuses a torch whose `owner` lacks one of the private attributes that we build on."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise Refusal(
            f"{library} of torch {torch.__version__} has no {type(owner).__name__}.{missing[0]}.",
            "anyrank builds on that. Use a release of torch that docs/installing.md names.",
        )


# Tells tensors that share memory, without making an object for the storage.
storage_of: Any = torch._C._storage_address  # type: ignore[attr-defined]


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def backward_will_run(node: Any) -> bool:
    """Whether the backward pass that is under way needs this node of the graph."""
    return torch._C._will_engine_execute_node(node)


def has_saved_tensor_hooks() -> bool:
    """True under activation checkpointing that is not reentrant."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))


def without_mode(mode: TorchFunctionMode) -> AbstractContextManager[object]:
    """Takes it off the stack of modes for a while, if it is on top."""
    is_on_top = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_on_top else nullcontext()


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def makes_fake_tensors() -> bool:
    """True under a compiler or an export, whose tensors have no numbers."""
    return torch.compiler.is_compiling() or active_fake_mode() is not None


def buffers_written_by(module: nn.Module) -> list[str]:
    """The buffers that a forward pass changes, if it is torch's own batch or spectral norm."""
    if isinstance(module, _NormBase | _SpectralNorm):
        return sorted(name for name, _ in module.named_buffers(recurse=False))
    hooks = module._forward_pre_hooks.values()
    return [f"{hook.name}_{v}" for hook in hooks if isinstance(hook, SpectralNorm) for v in "uv"]


def weights_derived_by(module: nn.Module) -> list[str]:
    """The attributes that torch's older spectral norm, weight norm and pruning set in each pass."""
    hooks = module._forward_pre_hooks.values()
    return [
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        for hook in hooks
        if isinstance(hook, SpectralNorm | WeightNorm | BasePruningMethod)
    ]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def steps_taken_by(scheduler: Any) -> int:
    is_chain = isinstance(scheduler, ChainedScheduler)
    return steps_taken_by(scheduler._schedulers[0]) if is_chain else int(scheduler.last_epoch)


def has_compiled() -> bool:
    """Whether torch.compile has made any graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def allow_graphs(most: int) -> None:
    """Lets one compiled function have that many graphs, and be differentiated repeatedly."""
    torch._dynamo.config.recompile_limit = max(most, torch._dynamo.config.recompile_limit)
    torch._functorch.config.donated_buffer = False


def outside_graphs(function: F) -> F:
    """torch.compile ends its graph at a call of the result. Unlike torch's, it imports nothing."""
    return cast(F, torch._disable_dynamo(function))


def compiler_error() -> type[Exception]:
    return torch._dynamo.exc.BackendCompilerFailed


def has_default_compile_cache() -> bool:
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    return cache_dir() == default_cache_dir()


@contextmanager
def as_the_only_worker(dataset: Any) -> Iterator[None]:
    """For get_worker_info(). Its seed is the one that torch's default generator was given last."""
    before = worker._worker_info
    worker._worker_info = worker.WorkerInfo(
        id=0, num_workers=1, seed=torch.initial_seed() % 2**31, dataset=dataset
    )
    try:
        yield
    finally:
        worker._worker_info = before
