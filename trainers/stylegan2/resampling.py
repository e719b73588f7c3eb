"""Blurring, doubling and halving with the filter [1, 3, 3, 1] on both axes."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from common.nn.constants import constant
from trainers.stylegan2.linear_map import linear_map


def blur(x: Tensor, padding: int, gain: float = 1.0) -> Tensor:
    """Each side grows by 2 * padding - 3."""
    correlate = partial(_correlate, gain=gain)
    return linear_map(
        x, partial(correlate, padding=padding), partial(correlate, padding=3 - padding)
    )


def upsample(x: Tensor) -> Tensor:
    return linear_map(x, partial(_spread, gain=4), partial(_correlate, gain=4, stride=2))


def downsample(x: Tensor) -> Tensor:
    return linear_map(x, partial(_correlate, gain=1, stride=2), partial(_spread, gain=1))


def _correlate(x: Tensor, gain: float, padding: int = 1, stride: int = 1) -> Tensor:
    kernel = _kernel(x.shape[1], gain, x.dtype, x.device)
    return F.conv2d(x, kernel, stride=stride, padding=padding, groups=len(kernel))


def _spread(x: Tensor, gain: float) -> Tensor:
    kernel = _kernel(x.shape[1], gain, x.dtype, x.device)
    return F.conv_transpose2d(x, kernel, stride=2, padding=1, groups=len(kernel))


@constant
def _kernel(channels: int, gain: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
    return (gain * taps.outer(taps)).repeat(channels, 1, 1, 1).to(device, dtype, non_blocking=True)
