"""Refusing an update that gives another result on slices than on whole tensors."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, optim

from common.errors import Refusal
from common.torch_internals import has_gradient_hooks

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
_STEPS, _SIDE = 12, 16


def require_no_gradient_hooks(parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, parameter in parameters:
        if has_gradient_hooks(parameter):
            raise Refusal(
                f"{name} has a gradient hook, which is never called on a sharded parameter.",
                "Change its .grad after the loop over step.micro_batches() instead.",
            )


def require_elementwise(name: str, optimizer: Any) -> None:
    """One that is not known is tried out, on a small matrix and on its halves."""
    if type(optimizer) in _ELEMENTWISE:
        return
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    needs_whole = closure is not None and closure.default is closure.empty
    # What cannot be tried is left to `anyrank verify`.
    with suppress(Exception), torch.random.fork_rng([]):
        halves = [
            _trained(optimizer, rows) for rows in (slice(_SIDE // 2), slice(_SIDE // 2, None))
        ]
        whole = _trained(optimizer, slice(None))
        needs_whole = not torch.allclose(torch.cat(halves), whole, rtol=1e-4, atol=0)
    if needs_whole:
        raise Refusal(
            f"{name} is {type(optimizer).__name__}, which needs whole matrices or sums over all "
            "weights, and its parameters are sharded.",
            "Use one that treats each number by itself, such as AdamW, or do not shard.",
        )


def _trained(optimizer: Any, rows: slice) -> Tensor:
    """How far a twin of the optimiser moves these rows."""
    source, twin = torch.Generator().manual_seed(0), object.__new__(type(optimizer))
    sizes = torch.logspace(-1, 1, _SIDE, dtype=torch.float64, device="cpu")[:, None]
    start, drift = (
        sizes * torch.randn(_SIDE, _SIDE, generator=source, device="cpu") for _ in range(2)
    )
    weight, first = torch.nn.Parameter(start[rows].clone()), optimizer.param_groups[0]
    group = copy.deepcopy({key: value for key, value in first.items() if key != "params"})
    group |= {"params": [weight], "lr": 0.1} | dict.fromkeys(
        group.keys() & {"fused", "capturable"}, False
    )
    own = {key: value for key, value in vars(optimizer).items() if key != "step"}
    vars(twin).update(own, state=defaultdict(dict), param_groups=[group])
    getattr(twin, "train", bool)()
    for _ in range(_STEPS):
        weight.grad = (drift.flip(0) + torch.randn(_SIDE, _SIDE, generator=source, device="cpu"))[
            rows
        ].clone()
        twin.step()
    return weight.detach() - start[rows]
