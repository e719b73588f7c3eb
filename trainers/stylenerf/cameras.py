"""Cameras on the unit sphere that face the origin, and their rays. Up is +z."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trainers.stylenerf.settings import CameraSettings


class Rays(NamedTuple):
    """`origin` is [N, 3] and `directions` [N, rays, 3], scaled so that t is the depth."""

    origin: Tensor
    directions: Tensor

    def at(self, depths: Tensor) -> Tensor:
        """[N, rays, samples, 3]"""
        return self.origin[:, None, None] + depths[..., None] * self.directions[:, :, None]

    def beyond(self, inverse_radii: Tensor) -> Tensor:
        """[N, rays, samples, 4]: where the rays leave spheres, as a direction and 1 / radius."""
        unit = self.directions / self.directions.norm(dim=-1, keepdim=True)
        nearest = self.origin[:, None] - (self.origin[:, None] * unit).sum(-1, keepdim=True) * unit
        across = inverse_radii[..., None] * nearest[:, :, None]
        along = (1 - across.square().sum(-1, keepdim=True)).clamp(min=0).sqrt() * unit[:, :, None]
        return torch.cat([across + along, inverse_radii[..., None]], -1)


def camera_at(yaw: float, polar: float, fov: float, roll: float = 0) -> Tensor:
    """A camera is these four numbers. The field of view is in degrees, and the rest in radians."""
    return torch.tensor([yaw, polar, fov, roll], dtype=torch.float32)


def draw_cameras(
    settings: CameraSettings, count: int, source: torch.Generator | None = None
) -> Tensor:
    """[count, 4], on the host."""
    low, high = torch.tensor([settings.yaw, settings.polar]).T
    if settings.distribution == "normal":
        shares = (1 + torch.randn(count, 2, generator=source)) / 2
    else:
        shares = torch.rand(count, 2, generator=source)
    lens = torch.tensor([settings.fov, 0.0]).expand(count, -1)
    return torch.cat([low.lerp(high, shares), lens], 1)


def axes_of(cameras: Tensor) -> Tensor:
    """[N, 3, 3]: right, up and backward, as rows. The last is also the camera's position."""
    yaw, polar, _, roll = cameras[..., None].unbind(1)
    back = torch.cat([polar.sin() * yaw.cos(), polar.sin() * yaw.sin(), polar.cos()], 1)
    right = torch.cat([-yaw.sin(), yaw.cos(), 0 * yaw], 1)
    up = torch.linalg.cross(back, right)
    rolled = [roll.cos() * right + roll.sin() * up, roll.cos() * up - roll.sin() * right]
    return torch.stack([*rolled, back], 1)


def screen_points(pixels: Tensor, side: int) -> Tensor:
    """(x, y) in [-1, 1] of the centres of pixels, which are numbered row by row."""
    x, y = (2 * (pixels % side) + 1) / side - 1, 1 - (2 * (pixels // side) + 1) / side
    return torch.stack([x, y], -1)


def cast(cameras: Tensor, side: int, pixels: Tensor | None = None) -> Rays:
    """Through every pixel of a picture of that side, or through each camera's own [N, rays]."""
    if pixels is None:
        pixels = torch.arange(side**2, device=cameras.device)[None]
    axes = axes_of(cameras)
    screen = screen_points(pixels, side) * (cameras[:, 2, None, None] * math.pi / 360).tan()
    return Rays(axes[:, 2], screen @ axes[:, :2] - axes[:, 2:])
