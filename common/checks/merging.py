"""Saying how the changes that micro-batches make to a module's buffers become one."""

from collections.abc import Mapping
from typing import Literal, TypeVar, get_args

from torch import nn

from common.distributed.isolation import enter_alone, leave_alone
from common.errors import Refusal

M = TypeVar("M", bound=nn.Module)
How = Literal["mean", "first"]


def merge_buffers(module: M, how: How) -> M:
    """Let forward passes change the buffers of `module` and its children. Returns the module.

    Each micro-batch starts from the same buffers. The phase then applies the "mean" of their
    changes, as for batch norm; or the "first" micro-batch's, as DistributedDataParallel does.
    In its forward(), torch.distributed sees one process, so its own all_reduce can stay.
    """
    if not isinstance(module, nn.Module) or how not in get_args(How):
        raise Refusal(
            f"merge_buffers() was given a {type(module).__name__} and {how!r}.",
            'Give a module, and "mean" or "first".',
        )
    module.register_forward_pre_hook(_Merge(how), prepend=True)
    module.register_forward_hook(_leave, always_call=True)
    return module


def merges_in(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """By path. What is declared for a module overrides what is for one that contains it."""
    found: dict[nn.Module, str] = {}
    for module in modules.values():
        hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _Merge))
        if merge := next(hooks, None):
            found |= dict.fromkeys(module.modules(), merge.how)
    return {path: found[module] for path, module in modules.items() if module in found}


class _Merge:
    """As a hook, the declaration is copied along with its module."""

    def __init__(self, how: str) -> None:
        self.how = how

    def __call__(self, *_: object) -> None:
        enter_alone()


def _leave(*_: object) -> None:
    leave_alone()
