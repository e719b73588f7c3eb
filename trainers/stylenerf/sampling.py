"""Pictures, depths and normals from a trained StyleNeRF."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import seed_for
from anyrank.pictures import Inputs, Subject
from trainers.stylegan2.layers import Noise
from trainers.stylegan2.sampling import StyleSampler
from trainers.stylenerf.cameras import Rays, cast, draw_cameras
from trainers.stylenerf.generator import Generator, Scene, Synthesis
from trainers.stylenerf.growth import Stage
from trainers.stylenerf.rendering import Traced

_RAYS_AT_ONCE = 4096


class NeRFSampler(StyleSampler):
    """After StyleGAN2's inputs come the background's latent and the camera."""

    generator: Generator
    other_inputs = ("background", "camera")
    # If set, every picture is taken with it.
    camera: Tensor | None = None

    @property
    def synthesis(self) -> Synthesis:
        return self.generator.synthesis

    def inputs(self, seed: int, index: int, subject: Subject) -> Inputs:
        settings = self.synthesis.settings
        source = torch.Generator().manual_seed(seed_for(seed + index, "scene"))
        background = torch.randn(settings.generator.background_latent, generator=source)
        usual = self.truncation * background, draw_cameras(settings.camera, 1, source)[0]
        given = self.projected[index] if index < len(self.projected) else {}
        background, camera = map(given.get, self.other_inputs, usual)
        camera = camera if self.camera is None else self.camera
        return *super().inputs(seed, index, subject), background, camera

    def from_styles(self, ws: Tensor, noise: Noise, *others: Tensor) -> Tensor:
        """At the data's resolution, however far the model has grown."""
        images = self.synthesis.picture(self.synthesis.scene(ws, self.stage, *others[::-1]), {})
        return F.interpolate(images, self.generator.shapes.resolution, mode="bilinear")

    @cached_property
    def stage(self) -> Stage:
        return self.synthesis.stage

    def scene(self, *inputs: Tensor) -> Scene:
        *of_styles, backgrounds, cameras = inputs
        return self.synthesis.scene(
            self.styles(*of_styles), self.synthesis.stage, cameras, backgrounds
        )

    def blend(self, first: Inputs, second: Inputs, share: float) -> Inputs:
        # A straight line between two latents would shorten them.
        background = first[3].lerp(second[3], share) / math.hypot(share, 1 - share)
        return *super().blend(first, second, share), background, first[4].lerp(second[4], share)

    def mix(self, first: Inputs, second: Inputs, rows: Sequence[int] | None) -> Inputs:
        return *super().mix(first, second, rows), *first[3:]

    @property
    def coarse_rows(self) -> range:
        """All that the density reads, and so the geometry."""
        return range(self.synthesis.fg_nerf.rows - 1)

    @torch.no_grad()
    def depth(self, inputs: Inputs, side: int) -> tuple[Tensor, Tensor]:
        """[side, side] each: the depth times the opacity, and the opacity."""
        scene = self.scene(*self.stacked([inputs]))
        traced = (self._trace(scene, rays) for rays in _few_at_a_time(scene, side))
        parts = [torch.cat([part.depth, 1 - part.leftover]) for part in traced]
        depth, opacity = torch.cat(parts, 1).view(2, side, side).cpu()
        return depth, opacity

    @torch.no_grad()
    def normals(self, inputs: Inputs, side: int) -> Tensor:
        """[3, side, side], in the world's axes. Where a ray meets nothing, they are 0."""
        scene = self.scene(*self.stacked([inputs]))
        parts = [self.normals_along(scene, rays) for rays in _few_at_a_time(scene, side)]
        return torch.cat(parts, 1)[0].T.reshape(3, side, side).cpu()

    def normals_along(self, scene: Scene, rays: Rays) -> Tensor:
        coarse, fine, _ = self._trace(scene, rays)
        points = rays.at(torch.cat([coarse.places, fine.places], 2)).detach().requires_grad_()
        weights = torch.cat([coarse.weights, fine.weights], 2).detach()
        with torch.enable_grad():
            density = self.synthesis.fg_nerf(points, scene.rows).density
            (slopes,) = torch.autograd.grad(density, points, weights)
        return -F.normalize(slopes.sum(2), dim=-1)

    def _trace(self, scene: Scene, rays: Rays) -> Traced:
        return self.synthesis.renderer.foreground(
            partial(self.synthesis.fg_nerf, rows=scene.rows), rays
        )


def _few_at_a_time(scene: Scene, side: int) -> list[Rays]:
    origin, directions = cast(scene.cameras, side)
    return [Rays(origin, part) for part in directions.split(_RAYS_AT_ONCE, 1)]


def seen_by(camera: Tensor, inputs: Inputs) -> Inputs:
    return *inputs[:-1], camera
