"""ADA's geometric steps: one affine map for each picture, sampled at twice the resolution."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers.stylegan2.ada.draws import Draws
from trainers.stylegan2.ada.interpolation import (
    LONGEST_FOR_MATRIX,
    REACH,
    Form,
    beside,
    bilinear,
    doubled,
    halved,
)

Numbers = np.ndarray | float

_SIZES = 8


def transform_of(draws: Draws, height: int, width: int) -> np.ndarray | None:
    """[N, 3, 3], from centred output coordinates to those of the input. None without any step."""
    factors: dict[str, Callable[..., np.ndarray]] = {
        "xflip": lambda flip: _scaling(1 - 2 * flip, 1),
        "rotate90": _rotation,
        "xint": lambda x, y: _shift(-np.round(x * width), -np.round(y * height)),
        "scale": lambda power: _scaling(2**-power, 2**-power),
        "rotate": _rotation,
        "aniso": lambda power: _scaling(2**-power, 2**power),
        "rotate_again": _rotation,
        "xfrac": lambda x, y: _shift(-x * width, -y * height),
    }
    matrices = [make(*draws[name].T) for name, make in factors.items() if name in draws]
    return reduce(np.matmul, matrices) if matrices else None


class Warp(NamedTuple):
    """`margins` are left, top, right and bottom."""

    margins: list[int]
    matrices: Tensor


def warp(images: Tensor, transform: np.ndarray) -> Tensor:
    return warped(images, plan_warp(Form.of(images), transform))


def plan_warp(form: Form, transform: np.ndarray, widest: bool = False) -> Warp:
    """The `widest` margins give the same pictures, by shapes that never change."""
    height, width = form.shape[2:]
    margins = [width - 1, height - 1] * 2 if widest else _margins(transform, height, width)
    left, top, right, bottom = margins
    rows, columns = 2 * (height + REACH), 2 * (width + REACH)
    # From the centred pixels of the fine output to the fine input's coordinates in [-1, 1].
    matrix = (
        _scaling(1 / (left + width + right), 1 / (top + height + bottom))
        @ _shift(left - right - 0.5, top - bottom - 0.5)
        @ _scaling(2, 2)
        @ transform
        @ _scaling(0.5, 0.5)
        @ _shift(1 - columns / 2, 1 - rows / 2)
    )
    return Warp(margins, beside(form, matrix[:, :2, None, None]))


def warped(images: Tensor, plan: Warp) -> Tensor:
    left, top, right, bottom = plan.margins
    fine = doubled(images, (top, bottom), (left, right))
    rows, columns = (2 * (size + REACH) for size in images.shape[2:])
    along_x, along_y, origin = plan.matrices.unbind(-1)
    # The outermost pixels are left out: the filter that follows does not read them.
    x, y = (torch.arange(1, count - 1, device=images.device) for count in (columns, rows))
    grid = (y[:, None] * along_y + origin) + x * along_x
    return halved(bilinear(fine, grid.permute(0, 2, 3, 1)))


def _margins(transform: np.ndarray, height: int, width: int) -> list[int]:
    """Left, top, right and bottom: how far beyond the border any of the pictures is read."""
    half = np.array([width - 1, height - 1]) / 2
    reach, centres = np.abs(transform[:, :2, :2]) @ half, transform[:, :2, 2]
    extremes = np.stack([(reach - centres).max(0), (reach + centres).max(0)])
    # Rounding first keeps the error of cos(90 degrees) from adding a pixel.
    margins = np.ceil((extremes + REACH - half).round(6).clip(0, 2 * half))
    if max(height, width) > LONGEST_FOR_MATRIX:
        margins = _widened(margins, 2 * half)
    return margins.astype(int).flatten().tolist()


def _widened(margins: np.ndarray, most: np.ndarray) -> np.ndarray:
    """To one of a few sizes, since cuDNN makes a plan for each new shape."""
    share = np.ceil((margins.mean(0) / most).max() * _SIZES) / _SIZES
    total = np.ceil(share * 2 * most)
    after = np.minimum(total - margins[0], most)
    return np.stack([total - after, after])


def _scaling(x: Numbers, y: Numbers) -> np.ndarray:
    return _affine(x, 0, 0, 0, y, 0)


def _shift(x: Numbers, y: Numbers) -> np.ndarray:
    return _affine(1, 0, x, 0, 1, y)


def _rotation(angle: np.ndarray) -> np.ndarray:
    return _affine(np.cos(angle), -np.sin(angle), 0, np.sin(angle), np.cos(angle), 0)


def _affine(*entries: Numbers) -> np.ndarray:
    matrices = np.zeros((max(map(np.size, entries)), 9))
    for position, entry in enumerate((*entries, 0, 0, 1)):
        matrices[:, position] = entry
    return matrices.reshape(-1, 3, 3)
