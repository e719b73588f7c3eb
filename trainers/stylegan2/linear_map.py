"""Derivatives of any order for an operation that is linear in its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


def linear_map(x: Tensor, apply: Map, transpose: Map) -> Tensor:
    """`apply(x)`. Each of the two maps is the other's backward pass, so torch needs to know none.

    Gradient penalties differentiate twice, which for some operations torch does slowly (grouped
    convolutions) or not on every device and release (grid_sample).
    """
    if torch.compiler.is_compiling():
        return apply(x)  # torch.compile differentiates a network once.
    return _LinearMap.apply(x, apply, transpose)  # type: ignore[no-untyped-call]


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, apply: Map, transpose: Map) -> Tensor:
        context.maps = (transpose, apply)
        return apply(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear_map(gradient, *context.maps), None, None
