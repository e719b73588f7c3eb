"""Differentiable augmentation of a discriminator's inputs (Zhao et al., 2020)."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Policy = Literal["color", "translation", "cutout"]


def diff_augment(images: Tensor, policies: Sequence[Policy], cutout_side: float = 0.5) -> Tensor:
    """Apply the policies in order, with separate draws for each image."""
    count, (height, width), device = len(images), images.shape[2:], images.device

    def draw(rows: tuple[int, int], columns: tuple[int, int]) -> Tensor:
        if rows == columns:
            return torch.randint(*rows, (2, count), device=device)
        return torch.stack(
            [torch.randint(*ends, (count,), device=device) for ends in (rows, columns)]
        )

    for policy in policies:
        if policy == "color":
            colours = recolor(images[:, :3], *torch.rand(3, count, device=device))
            images = torch.cat([colours, images[:, 3:]], 1) if images.shape[1] > 3 else colours
        elif policy == "translation":
            down, across = (int(side / 8 + 0.5) for side in (height, width))
            images = translate(images, *draw((-down, down + 1), (-across, across + 1)))
        else:
            size = int(min(height, width) * cutout_side + 0.5)
            rows, columns = draw((0, height + 1 - size % 2), (0, width + 1 - size % 2))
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
    for axis, shift in ((2, rows), (3, columns)):
        pixels = torch.arange(side := images.shape[axis], device=images.device)
        source = (pixels + shift[:, None])[:, None].unsqueeze(5 - axis)
        inside = source.clamp(0, side - 1)
        images = images.gather(axis, inside.expand_as(images)) * (source == inside)
    return images


def cut_out(images: Tensor, rows: Tensor, columns: Tensor, size: int) -> Tensor:
    """Zero a square of `size` around each image's centre point, clipped at the borders."""
    pixels = torch.arange(max(images.shape[2:]), device=images.device)
    offsets = pixels - (torch.stack([rows, columns])[..., None] - size // 2)
    in_rows, in_columns = (offsets >= 0) & (offsets < size)
    height, width = images.shape[2:]
    return images * ~(in_rows[:, None, :height, None] & in_columns[:, None, None, :width])
