"""What a script does with sharded tensors by itself gets the whole tensors' result, or fails.

Left alone, DTensor reads one rank's share of a norm, draws the same numbers for every slice,
drops some writes, and waits for ever for ranks that do not take part.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_leaves

from common.distributed.slices import is_sharded, local, rows_of, sharded_like
from common.errors import Failure, PeerLost
from common.sharding.collectives import GroupCollectives
from common.torch_internals import require_parts

aten = torch.ops.aten
_DRAWS = (
    *(aten.normal_.default, aten.uniform_.default, aten.bernoulli_.float),
    *(aten.rand_like.default, aten.randn_like.default),
    *(aten.randint_like.default, aten.randint_like.low_dtype),
)
_ON_LISTS = [
    getattr(getattr(aten, name), overload)
    for name in dir(torch)
    if re.fullmatch("_(foreach_.*|fused_(adamw?|sgd|adagrad)_)", name)
    for overload in getattr(aten, name).overloads()
]
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}
_REDISTRIBUTE = DTensor.redistribute


class Guards:
    def __init__(self, collectives: GroupCollectives) -> None:
        self.collectives = collectives
        # In an order that depends on the number of ranks.
        self.has_summed = False
        dispatcher: Any = DTensor._op_dispatcher
        require_parts("DTensor", dispatcher, "_custom_op_handlers", "redistribute_local_args")
        handlers: dict[Any, Any] = dict.fromkeys(_DRAWS, _draw)
        handlers |= dict.fromkeys(_ON_LISTS, _on_lists)
        handlers |= {aten._local_scalar_dense.default: self._read_number, aten.mean.default: _mean}
        self._patches = ExitStack()
        for patch in (
            mock.patch.dict(dispatcher._custom_op_handlers, handlers),
            mock.patch.object(dispatcher, "redistribute_local_args", self._before_operation),
            mock.patch.object(DTensor, "redistribute", lambda *a, **k: self._redistribute(*a, **k)),
        ):
            self._patches.enter_context(patch)
        # These two stay, since the script may still hold sharded tensors when the run is closed.
        kind: Any = DTensor
        # Unlike .data, detach() counts writes as the tensor's own.
        kind.data = property(Tensor.detach, _assign)
        kind.__reduce_ex__ = _pickle

    def close(self) -> None:
        """Undoes the patches that need this run's ranks."""
        self._patches.close()

    def _read_number(self, _operation: Any, args: Any, _kwargs: Any) -> Any:
        """Not over torch's own group, so that it survives a takeover."""
        own, placement = local(args[0]).detach().flatten(), args[0].placements[0]
        if placement.is_replicate():
            return own.item()
        with suppress(PeerLost):  # The next collective takes that up.
            self._join(placement)
        own = own if len(own) else own.new_zeros(1)
        shares = self.collectives.world.retry_on_peer_loss(
            lambda: self.collectives.peers.within.gather(own)
        )
        if placement.is_shard():
            return shares[0].item()
        if hasattr(placement, "norm_type"):
            return torch.linalg.vector_norm(shares, placement.norm_type).item()
        return _REDUCTIONS[placement.reduce_op](shares).item()

    def _before_operation(self, info: Any, wanted: Any, *rest: Any) -> None:
        had, needed = (
            [leaf.placements[0] for leaf in tree_leaves(schema) if hasattr(leaf, "placements")]
            for schema in (info.flat_args_schema, wanted.args_schema)
        )
        may_write = wanted.op.is_view or wanted.op._schema.is_mutable
        if may_write and had[0].is_shard() and had[0] != needed[0]:
            raise Failure(
                f"{wanted.op} needs rows of a sharded tensor that other ranks hold, so a write "
                "through it would be lost.",
                "Write before the model is sharded. To read, use anyrank.full_state_dict(model).",
            )
        for old, new in zip(had, needed, strict=True):
            if old != new and not old.is_replicate():
                self._join(old)
        type(DTensor._op_dispatcher).redistribute_local_args(info, wanted, *rest)

    def _redistribute(self, tensor: DTensor, *given: Any, **named: Any) -> DTensor:
        if not tensor.placements[0].is_replicate():
            self._join(tensor.placements[0])
        return _REDISTRIBUTE(tensor, *given, **named)

    def _join(self, placement: Any) -> None:
        self.collectives.require_all()
        self.has_summed |= placement.is_partial() and placement.reduce_op not in ("max", "min")


def _draw(operation: Any, args: Any, kwargs: Any) -> Tensor:
    """The whole tensor's numbers, of which each rank keeps its rows."""
    like = args[0]
    blank = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    whole = operation(blank, *args[1:], **kwargs)
    rows = whole[rows_of(like).start : rows_of(like).stop] if is_sharded(like) else whole
    if operation._schema.is_mutable:
        local(like).copy_(rows)
        return like
    if is_sharded(like):
        return sharded_like(like, rows.clone())
    return DTensor.from_local(whole, like.device_mesh)


def _mean(_operation: Any, args: Any, kwargs: Any) -> Any:
    """torch 2.9 gives the mean of the slices' means, though they differ in size."""
    return args[0].sum(**kwargs) / args[0].numel()


def _on_lists(operation: Any, args: Any, kwargs: Any) -> Any:
    """On a GPU, optimisers and averages put sharded and whole tensors into one list."""
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    if operation._schema.is_mutable:
        # DTensor does not count these writes, by which a preview of mixed weights is noticed.
        torch.autograd.graph.increment_version(args[0])
    lists = [[*map(is_sharded, given)] for given in args if _is_of_tensors(given)]
    # A whole tensor may stand beside a sharded one, but not meet it.
    is_mixed = lists and not all(lists[0]) and lists.count(lists[0]) == len(lists)
    del handlers[operation]
    try:
        with implicit_replication() if is_mixed else nullcontext():
            return operation(*args, **kwargs)
    finally:
        handlers[operation] = _on_lists


def _is_of_tensors(given: object) -> bool:
    return isinstance(given, list) and any(isinstance(t, Tensor) and t.ndim for t in given)


def _assign(tensor: Tensor, value: Tensor) -> None:
    if not local(tensor).is_set_to(local(value)) and local(tensor).numel() + local(value).numel():
        raise Failure(
            "Assigning to .data has no effect on a sharded tensor.",
            "Change it in place, as with .data.copy_(), and keep a .clone() of the old value.",
        )


def _pickle(_tensor: Tensor, _protocol: int) -> None:
    raise Failure(
        "A sharded tensor was given to torch.save or pickle, which would store one rank's rows.",
        "Save anyrank.full_state_dict(model). The run's own checkpoints hold the optimiser.",
    )
