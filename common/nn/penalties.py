"""Convolutions for gradient penalties, which differentiate twice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common.torch_internals import backward_will_run

aten = torch.ops.aten

_OPTIONS: dict[Callable[..., Tensor], tuple[str, ...]] = {
    torch.conv2d: ("stride", "padding", "dilation", "groups"),
    torch.conv_transpose2d: ("stride", "padding", "output_padding", "groups", "dilation"),
}
_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1}


class differentiable_twice(TorchFunctionMode):
    """A context for a forward pass whose gradient will be differentiated again.

    torch takes a convolution's second derivative by a convolution whose kernel is a whole feature
    map, which cuDNN is not made for. In here the first derivative is a transposed convolution
    instead, so the second is an ordinary backward pass.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _OPTIONS and torch.is_grad_enabled():
            names = ("input", "weight", "bias", *_OPTIONS[function])
            given = _DEFAULTS | dict(zip(names, args, strict=False)) | kwargs
            x, weight = given["input"], given["weight"]
            is_plain = x.ndim == 4 and not isinstance(given["padding"], str)
            if is_plain and x.requires_grad:
                x, weight, bias = _as_autocast_would(x, weight, given.get("bias"))
                stride, padding, dilation, extra = (_pair(given[n]) for n in list(_DEFAULTS)[:4])
                transposed = function is torch.conv_transpose2d
                options = (stride, padding, dilation, transposed, extra, given["groups"])
                return _Convolution.apply(x, weight, bias, options)  # type: ignore[no-untyped-call]
        return function(*args, **kwargs)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Any:
        context.save_for_backward(x, weight)
        context.options = options
        return aten.convolution(x, weight, bias, *options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        wanted = [_is_wanted(node) for node, _ in context.next_functions]
        wanted += [False] * (3 - len(wanted))
        of_x = None
        if torch.is_grad_enabled() and wanted[0]:
            of_x, wanted[0] = _transposed(gradient, x, weight, *context.options), False
        found = [None] * 3
        if any(wanted):
            bias_shape = [gradient.shape[1]]
            found = aten.convolution_backward(
                gradient, x, weight, bias_shape, *context.options, wanted
            )
        found = [part if wants else None for part, wants in zip(found, wanted, strict=True)]
        return found[0] if of_x is None else of_x, *found[1:], None


def _transposed(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _extra: list[int],
    groups: int,
) -> Tensor:
    axes = zip(
        x.shape[2:], gradient.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True
    )
    # The rows and columns that a stride has left unread.
    unread = [
        0 if transposed else n + 2 * p - d * (k - 1) - 1 - s * (m - 1) for n, m, k, s, p, d in axes
    ]
    result = aten.convolution(
        gradient, weight, None, stride, padding, dilation, not transposed, unread, groups
    )
    return result if result.shape == x.shape else result[..., : x.shape[2], : x.shape[3]]


def _is_wanted(node: Any) -> bool:
    """`needs_input_grad` would ask for the weight's gradient even if only the input's is taken."""
    try:
        return node is not None and backward_will_run(node)
    except RuntimeError:
        return True  # It declines to answer for a leaf that autograd.grad was asked about.


def _as_autocast_would(x: Tensor, *others: Tensor | None) -> list[Any]:
    kind = x.device.type
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return [x, *others]
    return [t if t is None else t.to(torch.get_autocast_dtype(kind)) for t in (x, *others)]


def _pair(value: int | Sequence[int]) -> list[int]:
    return ([value] * 2 if isinstance(value, int) else [*value] * 2)[:2]
