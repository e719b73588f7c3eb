"""What ADA is to do to each picture. It is drawn on the host, so a GPU is never waited for."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

Pipeline = Literal[
    "blit", "geom", "color", "filter", "noise", "cutout", "bg", "bgc", "bgcf", "bgcfn", "bgcfnc"
]
# For each step that is enabled, a row for each picture. A row of zeros changes nothing.
Draws = dict[str, np.ndarray]

_GROUPS = {
    "blit": ("xflip", "rotate90", "xint"),
    "geom": ("scale", "rotate", "aniso", "rotate_again", "xfrac"),
    "color": ("brightness", "contrast", "lumaflip", "hue", "saturation"),
    "filter": ("band0", "band1", "band2", "band3"),
    "noise": ("noise",),
    "cutout": ("cutout",),
}


class _Step(NamedTuple):
    source: Literal["random", "standard_normal"]
    value: Callable[[np.ndarray], np.ndarray]
    columns: int = 1


_ANGLE = _Step("random", lambda u: math.pi * (2 * u - 1))
_COIN = _Step("random", lambda u: np.floor(2 * u))
_NORMAL = _Step("standard_normal", lambda n: n)
_FIFTH = _Step("standard_normal", lambda n: 0.2 * n)
# Factors are given by their logarithm to base 2, and shifts as shares of the picture's size.
_STEPS = {
    "xflip": _COIN,
    "rotate90": _Step("random", lambda u: np.floor(4 * u) * math.pi / 2),
    "xint": _Step("random", lambda u: 0.125 * (2 * u - 1), 2),
    "scale": _FIFTH,
    "rotate": _ANGLE,
    "aniso": _FIFTH,
    "rotate_again": _ANGLE,
    "xfrac": _Step("standard_normal", lambda n: 0.125 * n, 2),
    "brightness": _FIFTH,
    "contrast": _Step("standard_normal", lambda n: 0.5 * n),
    "lumaflip": _COIN,
    "hue": _ANGLE,
    "saturation": _NORMAL,
    **dict.fromkeys(_GROUPS["filter"], _NORMAL),
    "noise": _Step("standard_normal", lambda n: 0.1 * np.abs(n)),
    # The centre, then half the side.
    "cutout": _Step("random", lambda u: np.pad(u, ((0, 0), (0, 1)), constant_values=0.25), 2),
}


def steps_of(pipeline: Pipeline) -> list[str]:
    groups = [pipeline] if pipeline in _GROUPS else list(_GROUPS)[: len(pipeline)]
    return [step for group in groups for step in _GROUPS[group]]


def draw(steps: Sequence[str], p: float, count: int, rng: np.random.Generator) -> Draws:
    draws = {}
    for name in steps:
        step = _STEPS[name]
        # At least one of the two rotations then happens with probability p.
        chance = 1 - math.sqrt(1 - p) if name in ("rotate", "rotate_again") else p
        values = step.value(getattr(rng, step.source)((count, step.columns)))
        draws[name] = values * (rng.random((count, 1)) < chance)
    return draws
