"""The bundled pictures: toy heads made of shaded balls, which are ray-traced when they are read.

Runs know this set by its fingerprint, so nothing here may change what it renders.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from anyrank.pictures import Pictures, PictureSettings
from common.data.cache import cache
from common.pictures.data.inventory import Inventory
from common.pictures.data.sources.labels import Labels
from common.pictures.data.survey import Survey
from trainers.stylenerf.cameras import cast, draw_cameras
from trainers.stylenerf.settings import CameraSettings

_COUNT = 5000
_KEPT_BYTES = 64 << 20
_LIGHT = np.array([0.6, 0.3, 0.74], np.float32)
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


class Toys:
    """Stands in for the array of pixels."""

    def __init__(self, settings: PictureSettings, camera: CameraSettings) -> None:
        self.side, self.camera = settings.resolution, camera
        self.channels = 1 if settings.channels == 1 else 3
        self._picture = lru_cache(_KEPT_BYTES // (3 * self.side**2))(self._render)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return np.stack([self._picture(index) for index in indices.tolist()])

    def _render(self, index: int) -> np.ndarray:
        # Small pictures get four rays a pixel.
        fineness = 2 if self.side < 128 else 1
        pose = draw_cameras(self.camera, 1, torch.Generator().manual_seed(index))
        colors, _ = trace_toy(index, self.camera, pose, fineness * self.side)
        colors = colors if self.channels == 3 else colors @ _LUMA
        pixels = colors.reshape(self.side, fineness, self.side, fineness, -1).mean((1, 3))
        return (255 * pixels.transpose(2, 0, 1)).round().astype(np.uint8)


def trace_toy(
    index: int, camera: CameraSettings, pose: Tensor, side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each ray's colour from 0 to 1, and its depth, which is infinite where it meets nothing."""
    origin, directions = (part[0].numpy() for part in cast(pose, side))
    rng = np.random.RandomState(index)
    backdrop = rng.uniform(0, 0.6) + rng.uniform(0, 0.15, 3)
    colors = np.tile(backdrop.astype(np.float32), (len(directions), 1))
    speeds = np.linalg.norm(directions, axis=1)
    distances = _paint(colors, origin, directions / speeds[:, None], _toy_head(rng, camera))
    return colors, distances / speeds


def _toy_head(rng: np.random.RandomState, camera: CameraSettings) -> np.ndarray:
    """A row for each ball: centre, radius and colour. It faces +x, and fills most of the view."""
    size, ear, nose, snout = rng.uniform([0.52, 0.2, 0.16, 1.0], [0.66, 0.3, 0.24, 1.2])
    fur, ears, tip = (
        rng.uniform(0.35, 1, 3),
        rng.uniform(0.3, 1, 3),
        (1, rng.uniform(0.1, 0.6), 0.1),
    )
    balls = [[0, 0, -0.1, size, *fur], [snout * size, 0, -0.2, nose, *tip]]
    for side in (-1, 1):
        balls.append([-0.1, side * 0.8 * size, 0.8 * size - 0.1, ear, *ears])
        balls.append([0.8 * size, side * 0.42 * size, 0.35 * size - 0.1, 0.11, 0.02, 0.02, 0.02])
    near, far = camera.depth
    unit = min(np.tan(np.radians(camera.fov) / 2), (far - near) / 2)
    return (np.array(balls) * ([unit] * 4 + [1] * 3)).astype(np.float32)


def _paint(
    colors: np.ndarray, origin: np.ndarray, directions: np.ndarray, balls: np.ndarray
) -> np.ndarray:
    nearest = np.full(len(directions), np.inf, np.float32)
    for ball in balls:
        offset, radius = ball[:3] - origin, ball[3]
        along = directions @ offset
        inside = radius**2 - offset @ offset + along**2
        distance = along - np.sqrt(inside.clip(0))
        hit = np.flatnonzero((inside > 0) & (distance < nearest))
        normals = (distance[hit, None] * directions[hit] - offset) / radius
        nearest[hit] = distance[hit]
        colors[hit] = ball[4:] * (0.3 + 0.7 * (normals @ _LIGHT).clip(0, 1))[:, None]
    return nearest


def open_toys(settings: PictureSettings, camera: CameraSettings) -> Pictures:
    toys = Toys(settings, camera)
    numbers = (*camera.yaw, *camera.polar, camera.fov, *camera.depth)
    contents = cache.key_of("toy heads", camera.distribution, list(map(float, numbers)))
    survey = Survey(contents=contents, channels=toys.channels, conversions={}, unreadable={})
    pictures = Pictures(toys, Inventory(Labels.absent(_COUNT), survey, [], [], []), settings)
    pictures.origin = "bundled synthetic toy heads"
    return pictures
