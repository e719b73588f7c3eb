"""Differentiable augmentation of a discriminator's inputs (Zhao et al., 2020)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Policy = Literal["color", "translation", "cutout"]


def diff_augment(images: Tensor, policies: Sequence[Policy], cutout_side: float = 0.5) -> Tensor:
    """Apply the policies in order to square images, with separate draws for each image."""
    count, side, device = len(images), images.shape[-1], images.device
    for policy in policies:
        if policy == "color":
            images = recolor(images, *torch.rand(3, count, device=device))
        elif policy == "translation":
            reach = int(side / 8 + 0.5)
            images = translate(images, *torch.randint(-reach, reach + 1, (2, count), device=device))
        else:
            size = int(side * cutout_side + 0.5)
            rows, columns = torch.randint(side + 1 - size % 2, (2, count), device=device)
            images = cut_out(images, rows, columns, size)
    return images


def recolor(images: Tensor, brightness: Tensor, saturation: Tensor, contrast: Tensor) -> Tensor:
    """Each strength is one draw per image from [0, 1)."""
    images = images + (brightness - 0.5).view(-1, 1, 1, 1)
    grey = images.mean(1, keepdim=True)
    images = grey + (images - grey) * (2 * saturation).view(-1, 1, 1, 1)
    mean = images.mean((1, 2, 3), keepdim=True)
    return mean + (images - mean) * (contrast + 0.5).view(-1, 1, 1, 1)


def translate(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Pixel (i, j) becomes that at (i + rows, j + columns), or zero where there is none."""
    side = images.shape[-1]
    pixels = torch.arange(side, device=images.device)
    for axis, shift in ((2, rows), (3, columns)):
        source = (pixels + shift[:, None])[:, None].unsqueeze(5 - axis)
        inside = source.clamp(0, side - 1)
        images = images.gather(axis, inside.expand_as(images)) * (source == inside)
    return images


def cut_out(images: Tensor, rows: Tensor, columns: Tensor, size: int) -> Tensor:
    """Zero a square of `size` around each image's centre point, clipped at the borders."""
    pixels = torch.arange(images.shape[-1], device=images.device)
    offsets = pixels - (torch.stack([rows, columns])[..., None] - size // 2)
    in_rows, in_columns = (offsets >= 0) & (offsets < size)
    return images * ~(in_rows[:, None, :, None] & in_columns[:, None, None, :])
