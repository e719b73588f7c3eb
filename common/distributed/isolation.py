"""Keeping a program's own calls to torch.distributed away from the run's ranks.

Ranks compute different numbers of micro-batches, so a collective in one would hang, or meet the
gradient sum. Code that has the whole batch already needs no other rank, and runs as if alone.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from common.errors import Failure
from common.torch_internals import in_backward

# ProcessGroup's methods in any release, with the functions that users know them by.
_COLLECTIVES = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": ("allgather", "allgather_coalesced", "all_gather_single", "_allgather_base"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "reduce_scatter": ("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
    **{name: (name,) for name in ("barrier", "broadcast", "gather", "reduce", "scatter")},
    **{name: (name,) for name in ("send", "recv")},
}

# While a micro-batch is computed: its thread, and the groups that it may use.
_forbidden: tuple[int, Collection[object]] | None = None
# The default groups that `enter_alone` has replaced, outermost first.
_replaced: list[Any] = []


def collective_in_a_micro_batch(name: str) -> Failure:
    return Failure(
        f"A micro-batch calls {name}. That sees only some of the batch, and hangs where ranks "
        "have unequal shares.",
        "For a loss over the whole batch, or a queue, put this in place of the inner loop:\n"
        "  step.backward_whole(embed, loss)\n"
        "For a module that averages its buffers, track it, and before the loop call:\n"
        '  anyrank.merge_buffers(module, "mean")\n'
        "For a metric, call step.log(name, value), which averages over the batch.",
    )


@contextmanager
def forbidding_collectives(but_on: Collection[object]) -> Iterator[None]:
    """For this thread and autograd's. Others, such as the gradient sum's, go on."""
    global _forbidden
    _guard_process_groups()
    _forbidden = threading.get_ident(), but_on
    try:
        yield
    finally:
        _forbidden = None


def enter_alone() -> None:
    """Until `leave_alone`, torch.distributed shows a world of this one process."""
    _replaced.append(dist.GroupMember.WORLD)
    dist.GroupMember.WORLD = _lone_group()


def leave_alone() -> None:
    dist.GroupMember.WORLD = _replaced[-1]
    _replaced.pop()


@contextmanager
def alone() -> Iterator[None]:
    enter_alone()
    try:
        yield
    finally:
        leave_alone()


def default_group() -> Any:
    """The real one, on any thread."""
    while isinstance(group := (_replaced[:1] or [dist.GroupMember.WORLD])[0], _LoneGroup):
        pass  # Another thread has entered `alone` between the two reads.
    return group


@cache
def _guard_process_groups() -> None:
    """On the class, which every group and every way of importing a collective goes through."""

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: object, *args: Any, **kwargs: Any) -> Any:
            rule = _forbidden
            if (
                rule
                and group not in rule[1]
                and (threading.get_ident() == rule[0] or in_backward())
            ):
                raise collective_in_a_micro_batch(f"torch.distributed.{name}")
            return method(group, *args, **kwargs)

        return call

    for name, methods in _COLLECTIVES.items():
        for method in methods:
            if hasattr(dist.ProcessGroup, method):
                setattr(
                    dist.ProcessGroup, method, guarded(name, getattr(dist.ProcessGroup, method))
                )


class _Done:
    def wait(self, *_: object) -> bool:
        return True


class _LoneGroup(dist.ProcessGroup):
    def _nothing(self, *_: Any, **__: Any) -> Any:
        return _Done()

    def _copy(self, output: Tensor, given: Tensor, *_: Any) -> Any:
        if output.numel() != given.numel():
            raise _expects_others()
        output.detach().copy_(given.detach().reshape(output.shape))
        return _Done()

    def _gather(self, outputs: Any, given: Any, *_: Any) -> Any:
        if len(outputs[0]) != 1:
            raise _expects_others()
        return self._copy(outputs[0][0], given[0])

    def _scatter(self, outputs: Any, given: Any, *_: Any) -> Any:
        return self._copy(outputs[0], given[0][0])

    def _exchange(self, outputs: Any, given: Any, *_: Any) -> Any:
        return self._copy(outputs[0], given[0])


for _names, _method in {
    ("allreduce", "allreduce_coalesced", "barrier", "broadcast", "reduce"): _LoneGroup._nothing,
    ("all_gather_single", "_allgather_base"): _LoneGroup._copy,
    ("reduce_scatter_single", "_reduce_scatter_base"): _LoneGroup._copy,
    ("allgather", "gather"): _LoneGroup._gather,
    ("reduce_scatter", "scatter"): _LoneGroup._scatter,
    ("alltoall",): _LoneGroup._exchange,
}.items():
    for _name in _names:
        setattr(_LoneGroup, _name, _method)


@cache
def _lone_group() -> _LoneGroup:
    return _LoneGroup(0, 1)  # type: ignore[call-arg]


def _expects_others() -> Failure:
    return Failure(
        "A loss or a module gathers from several ranks, but it has all that it needs already.",
        "Build it for one process, as with rank=0 and world_size=1.",
    )
