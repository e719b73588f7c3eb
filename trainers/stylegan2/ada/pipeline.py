"""ADA's augmentations, in their order. Gradients pass through all of them, to any order."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import numpy_generator
from trainers.stylegan2.ada.draws import Draws, Pipeline, draw, steps_of
from trainers.stylegan2.ada.geometry import transform_of, warp
from trainers.stylegan2.ada.interpolation import beside, reflected

_BAND_POWERS = np.array([10, 1, 1, 1]) / 13


def augment(images: Tensor, pipeline: Pipeline, p: float) -> Tensor:
    """Each step of the pipeline acts on each picture with probability `p`."""
    return apply(images, draw(steps_of(pipeline), p, len(images), numpy_generator()))


def apply(images: Tensor, draws: Draws) -> Tensor:
    if (transform := transform_of(draws, *images.shape[2:])) is not None:
        images = warp(images, transform)
    if (matrix := _color_matrix(draws, images.shape[1])) is not None:
        colors = beside(images, matrix)
        images = torch.baddbmm(colors[..., -1:], colors[..., :-1], images.flatten(2)).view_as(
            images
        )
    if "band0" in draws:
        images = _filtered(images, np.hstack([draws[f"band{n}"] for n in range(4)]))
    if "noise" in draws:
        images = images + torch.randn_like(images) * beside(images, draws["noise"][..., None, None])
    if "cutout" in draws:
        images = _cut_out(images, *draws["cutout"].T[..., None])
    return images


def _color_matrix(draws: Draws, channels: int) -> np.ndarray | None:
    """[N, channels, channels + 1], to multiply a pixel that has a 1 appended."""
    names = steps_of("color")
    if not (present := [draws[name] for name in names if name in draws]):
        return None
    brightness, contrast, flip, hue, saturation = (
        draws.get(name, 0 * present[0])[..., None] for name in names
    )
    # A pixel is its mean plus its chroma. Each step acts on one of the two, or alike on both.
    mean = np.full((channels, channels), 1 / channels)
    matrix = (1 - 2 * flip) * mean
    if channels == 3:
        quarter_turn = np.cross(np.eye(3), np.full(3, 1 / math.sqrt(3)))
        chroma = np.cos(hue) * (np.eye(3) - mean) + np.sin(hue) * quarter_turn
        matrix = matrix + 2**saturation * chroma
    offset = ((1 - 2 * flip) * brightness).repeat(channels, 1)
    return 2**contrast * np.concatenate([matrix, offset], 2)


@cache
def band_filters() -> np.ndarray:
    """Four filters that sum to the identity, lowest band first."""
    low, high = np.array([[-1, 0, 9, 16, 9, 0, -1], [1, 0, -9, 16, -9, 0, 1]]) / 32
    bank = [np.ones(1)]
    for _ in range(3):
        bank = [np.convolve(np.kron(taps, [1, 0])[:-1], low) for taps in bank]
        bank.append(np.pad(high, (len(bank[0]) - len(high)) // 2))
    return np.stack(bank)


def _filtered(images: Tensor, log_gains: np.ndarray) -> Tensor:
    gains = 2**log_gains
    # Each band's change is scaled so as to keep the expected power.
    powers = 1 + _BAND_POWERS * (gains**2 - 1)
    filters = gains / np.sqrt(powers.prod(1, keepdims=True)) @ band_filters()
    taps = beside(images, filters.repeat(images.shape[1], 0))[:, None, None]
    planes, reach = images.flatten(0, 1)[None], taps.shape[-1] // 2
    for _ in range(2):
        planes = F.conv2d(reflected(planes, reach, reach), taps, groups=len(taps)).mT
    return planes.reshape(images.shape)


def _cut_out(images: Tensor, x: np.ndarray, y: np.ndarray, half_side: np.ndarray) -> Tensor:
    rows, columns = (
        beside(images, np.abs((np.arange(size) + 0.5) / size - centre) < half_side)
        for size, centre in zip(images.shape[2:], (y, x), strict=True)
    )
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])
