"""Reading pictures between their pixels, by operations that can be differentiated twice."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.nn.constants import constant
from trainers.stylegan2.linear_map import linear_map

# The low-pass of the wavelet sym6.
_SYM6 = np.array(
    [
        *(0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633),
        *(0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252),
        *(-0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148),
    ]
)
LOW_PASS = _SYM6 / _SYM6.sum()
REACH = len(LOW_PASS) // 2
# Up to this length, one product with a filter's whole matrix is quicker than the convolution.
LONGEST_FOR_MATRIX = 128


class Form(NamedTuple):
    """All that the host needs to know of a batch of pictures."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, images: Tensor) -> "Form":
        return cls(images.shape, images.dtype, images.device)


def beside(tensor: Tensor | Form, values: np.ndarray) -> Tensor:
    """`values` with the tensor's type and device."""
    return torch.from_numpy(values).to(tensor.dtype).to(tensor.device, non_blocking=True)


def reflected(x: Tensor, before: int, after: int) -> Tensor:
    """Pads the last axis. torch's own reflection has no deterministic backward pass on CUDA."""
    size = x.shape[-1]
    return torch.cat(
        [x[..., 1 : before + 1].flip(-1), x, x[..., size - 1 - after : -1].flip(-1)], -1
    )


def doubled(images: Tensor, rows: tuple[int, int], columns: tuple[int, int]) -> Tensor:
    """Reflected by these margins, then interpolated to twice the resolution."""
    (height, width), like = images.shape[2:], (images.dtype, images.device)
    if max(height, width) > LONGEST_FOR_MATRIX:
        return _double(reflected(_double(reflected(images, *columns)).mT, *rows)).mT
    across, down = (
        _mirroring(size, *margins, *like) @ _matrix(_double, size + sum(margins), *like)
        for size, margins in ((width, columns), (height, rows))
    )
    return down.T @ (images @ across)


def halved(images: Tensor) -> Tensor:
    """Low-passed without padding, and at half the resolution."""
    if max(images.shape[2:]) > 3 * LONGEST_FOR_MATRIX:
        return _halve(_halve(images).mT).mT
    down, across = (_matrix(_halve, n, images.dtype, images.device) for n in images.shape[2:])
    return down.T @ (images @ across)


def bilinear(images: Tensor, grid: Tensor) -> Tensor:
    """grid_sample with zeros outside. The grid gets no gradient."""
    if images.is_cuda and torch.are_deterministic_algorithms_enabled():
        return bilinear_by_gathering(images, grid)
    shape = images.shape

    def transpose(gradient: Tensor) -> Tensor:
        backward = torch.ops.aten.grid_sampler_2d_backward
        return backward(gradient, gradient.new_zeros(shape), grid, 0, 0, False, [True, False])[0]

    return linear_map(images, lambda x: F.grid_sample(x, grid, align_corners=False), transpose)


def bilinear_by_gathering(images: Tensor, grid: Tensor) -> Tensor:
    """The same but slower, with a backward pass that is deterministic on CUDA."""
    count, channels, height, width = images.shape

    def neighbours(positions: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        exact = ((positions.flatten(1)[:, None] + 1) * size - 1) / 2
        pair = (exact.floor(), exact.floor() + 1)
        inside = [(near, near.clamp(0, size - 1)) for near in pair]
        return [(at.long(), (1 - (exact - near).abs()) * (at == near)) for near, at in inside]

    terms = [
        images.flatten(2).gather(2, (y * width + x).expand(-1, channels, -1)) * (of_y * of_x)
        for y, of_y in neighbours(grid[..., 1], height)
        for x, of_x in neighbours(grid[..., 0], width)
    ]
    return sum(terms[1:], terms[0]).view(count, channels, *grid.shape[1:3])


def _double(x: Tensor) -> Tensor:
    taps = _taps(2, x.shape[1], x.dtype, x.device)

    def through(convolve: Callable[..., Tensor], y: Tensor) -> Tensor:
        # The margins differ from batch to batch, and cuDNN would tune itself anew for each.
        tunes, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        try:
            return convolve(y, taps.to(y.dtype), None, (1, 2), (0, REACH - 1), groups=len(taps))
        finally:
            torch.backends.cudnn.benchmark = tunes

    return linear_map(x, partial(through, F.conv_transpose2d), partial(through, F.conv2d))


def _halve(x: Tensor) -> Tensor:
    taps = _taps(1, x.shape[1], x.dtype, x.device)
    return F.conv2d(x, taps, stride=(1, 2), groups=len(taps))


@constant
def _taps(gain: float, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    taps = torch.from_numpy(gain * LOW_PASS).to(dtype).to(device, non_blocking=True)
    return taps.expand(channels, 1, 1, -1)


def _mirroring(
    size: int, before: int, after: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return reflected(torch.eye(size, dtype=dtype, device=device), before, after)


@constant
def _matrix(
    along_last: Callable[[Tensor], Tensor], size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    identity = torch.eye(size, dtype=torch.float64)[None, None]
    return along_last(identity)[0, 0].to(device, dtype, non_blocking=True)
