"""ADA's augmentations, in their order. Gradients pass through all of them, to any order."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import is_tracing, numpy_generator, untraced
from trainers.stylegan2.ada.draws import Draws, Pipeline, draw, steps_of
from trainers.stylegan2.ada.geometry import Warp, plan_warp, transform_of, warped
from trainers.stylegan2.ada.interpolation import Form, beside, reflected

_BAND_POWERS = np.array([10, 1, 1, 1]) / 13


class Plan(NamedTuple):
    """What the host has made of the draws. None stands for a step that is not in the pipeline."""

    warp: Warp | None
    colors: Tensor | None
    taps: Tensor | None
    noise: Tensor | None
    cutout: tuple[Tensor, Tensor] | None


def augment(images: Tensor, pipeline: Pipeline, p: float | Callable[[], float]) -> Tensor:
    """Each step of the pipeline acts on each picture with probability `p`.

    In a traced phase, a `p` that changes must be a method.
    """
    return _perform(images, untraced(_draw_plan, Form.of(images), pipeline, p, is_tracing()))


def apply(images: Tensor, draws: Draws) -> Tensor:
    return _perform(images, _plan(Form.of(images), draws, widest=False))


def _draw_plan(
    form: Form, pipeline: Pipeline, p: float | Callable[[], float], widest: bool
) -> Plan:
    draws = draw(steps_of(pipeline), p() if callable(p) else p, form.shape[0], numpy_generator())
    return _plan(form, draws, widest)


def _plan(form: Form, draws: Draws, widest: bool) -> Plan:
    transform, colors = transform_of(draws, *form.shape[2:]), _color_matrix(draws, form.shape[1])
    return Plan(
        None if transform is None else plan_warp(form, transform, widest),
        None if colors is None else beside(form, colors),
        _band_taps(form, draws) if "band0" in draws else None,
        beside(form, draws["noise"][..., None, None]) if "noise" in draws else None,
        _cutout_masks(form, *draws["cutout"].T[..., None]) if "cutout" in draws else None,
    )


def _perform(images: Tensor, plan: Plan) -> Tensor:
    if plan.warp:
        images = warped(images, plan.warp)
    if (colors := plan.colors) is not None:
        pixels = torch.baddbmm(colors[..., -1:], colors[..., :-1], images.flatten(2))
        images = pixels.view_as(images)
    if plan.taps is not None:
        images = _filtered(images, plan.taps)
    if plan.noise is not None:
        images = images + torch.randn_like(images) * plan.noise
    if plan.cutout:
        rows, columns = plan.cutout
        images = images * (1 - rows[:, None, :, None] * columns[:, None, None, :])
    return images


def _color_matrix(draws: Draws, channels: int) -> np.ndarray | None:
    """[N, channels, channels + 1], to multiply a pixel that has a 1 appended."""
    if channels == 4 and (colors := _color_matrix(draws, 3)) is not None:
        matrix = np.insert(np.insert(colors, 3, 0, axis=2), 3, 0, axis=1)
        matrix[:, 3, 3] = 1
        return matrix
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


def _band_taps(form: Form, draws: Draws) -> Tensor:
    gains = 2 ** np.hstack([draws[f"band{n}"] for n in range(4)])
    # Each band's change is scaled so as to keep the expected power.
    powers = 1 + _BAND_POWERS * (gains**2 - 1)
    filters = gains / np.sqrt(powers.prod(1, keepdims=True)) @ band_filters()
    return beside(form, filters.repeat(form.shape[1], 0))[:, None, None]


def _filtered(images: Tensor, taps: Tensor) -> Tensor:
    planes, reach = images.flatten(0, 1)[None], taps.shape[-1] // 2
    for _ in range(2):
        planes = F.conv2d(reflected(planes, reach, reach), taps, groups=len(taps)).mT
    return planes.reshape(images.shape)


def _cutout_masks(
    form: Form, x: np.ndarray, y: np.ndarray, half_side: np.ndarray
) -> tuple[Tensor, Tensor]:
    rows, columns = (
        beside(form, np.abs((np.arange(size) + 0.5) / size - centre) < half_side)
        for size, centre in zip(form.shape[2:], (y, x), strict=True)
    )
    return rows, columns
