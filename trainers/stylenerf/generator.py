"""StyleNeRF's generator, under the original's key names."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyrank import untraced
from trainers.stylegan2.generator import StyleGenerator
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.resampling import upsample
from trainers.stylenerf.cameras import Rays, cast, draw_cameras
from trainers.stylenerf.fields import Background, Foreground, Values
from trainers.stylenerf.growth import Stage, faded, is_fading, stretched
from trainers.stylenerf.rendering import Renderer, Samples, Traced
from trainers.stylenerf.settings import StyleNeRFSettings
from trainers.stylenerf.upsampler import Block, Magnitudes


class Scene(NamedTuple):
    """Everything that decides a batch of pictures."""

    rows: Sequence[Tensor]
    cameras: Tensor
    backgrounds: Tensor
    stage: Stage


class Generator(StyleGenerator):
    synthesis: "Synthesis"

    def __init__(self, settings: StyleNeRFSettings, shapes: Shapes) -> None:
        super().__init__(settings.generator, shapes)
        self.synthesis = Synthesis(settings, shapes)
        self.rows = self.synthesis.fg_nerf.rows + 2 * len(self.synthesis.blocks) + 1


class Synthesis(nn.Module):
    """`alpha` is how far it has grown, from 0 to 1."""

    def __init__(self, settings: StyleNeRFSettings, shapes: Shapes) -> None:
        super().__init__()
        self.settings, network = settings, settings.generator
        self.alpha = nn.Buffer(torch.zeros(()))
        self.fg_nerf = Foreground(network, shapes.channels)
        self.bg_nerf = Background(network, shapes.channels)
        self.blocks = [
            Block(network, shapes, side) for side in shapes.sides if side > network.rendered
        ]
        for block in self.blocks:
            self.add_module(f"b{block.side}", block)

    def forward(
        self, ws: Tensor, cameras: Tensor | None = None, backgrounds: Tensor | None = None
    ) -> Tensor:
        """At the resolution that it has grown to. What is not given is drawn at random."""
        return self.picture(self.scene(ws, self.stage, cameras, backgrounds), {})

    @property
    def stage(self) -> Stage:
        return Stage.at(float(self.alpha), len(self.blocks))

    @property
    def renderer(self) -> Renderer:
        return Renderer(self.settings.camera, self.settings.rendering, jitters=self.training)

    def scene(
        self,
        ws: Tensor,
        stage: Stage,
        cameras: Tensor | None = None,
        backgrounds: Tensor | None = None,
    ) -> Scene:
        if cameras is None:
            cameras = untraced(self._draw_cameras, len(ws), ws.device)
        if backgrounds is None:
            backgrounds = torch.randn(
                len(ws), self.settings.generator.background_latent, device=ws.device
            )
        return Scene(ws.unbind(1), cameras.to(ws.device, non_blocking=True), backgrounds, stage)

    def picture(self, scene: Scene, magnitudes: Magnitudes) -> Tensor:
        color, x = self.rendered(scene)
        image = previous = color.permute(0, 3, 1, 2)
        for block, rows in self._active(scene):
            x, detail = block(x, rows, magnitudes)
            previous, image = image, detail.permute(0, 3, 1, 2) + upsample(image)
        fade = scene.stage.fade
        return faded(stretched(previous), image, fade) if is_fading(fade) else image

    def rendered(self, scene: Scene) -> Values:
        """As maps of [N, side, side, channels]."""
        side = self.settings.generator.rendered
        (coarse, fine, leftover), behind = self.trace(scene, cast(scene.cameras, side))
        near = self.fg_nerf.values(coarse.total() + fine.total(), scene.rows, 1 - leftover)
        far = self.bg_nerf.values(behind.total(), leftover)
        return Values(*((a + b).unflatten(1, (side, side)) for a, b in zip(near, far, strict=True)))

    def trace(self, scene: Scene, rays: Rays) -> tuple[Traced, Samples]:
        """The background's weights are already those of what the foreground leaves."""
        traced = self.renderer.foreground(partial(self.fg_nerf, rows=scene.rows), rays)
        behind = self.renderer.background(partial(self.bg_nerf, latent=scene.backgrounds), rays)
        return traced, behind._replace(weights=behind.weights * traced.leftover[..., None])

    def path_error(
        self, scene: Scene, images: Tensor, pixels: Tensor, magnitudes: Magnitudes
    ) -> Tensor:
        """For each picture: how far those of its pixels are from true volume rendering.

        There the blocks act on every point of a ray before it is summed, as a plain NeRF would.
        """
        (coarse, fine, _), behind = self.trace(scene, cast(scene.cameras, images.shape[-1], pixels))
        hidden = torch.cat([coarse.hidden.flatten(1, 2), fine.hidden.flatten(1, 2)], 1)
        near = self.fg_nerf.values(hidden, scene.rows)
        far = self.bg_nerf.values(behind.hidden.flatten(1, 2))
        colors, x = (torch.cat(pair, 1) for pair in zip(near, far, strict=True))
        for block, rows in self._active(scene):
            x, detail = block.of_points(x, rows, magnitudes)
            colors = colors + detail
        weights = [part.weights[..., None] for part in (coarse, fine, behind)]
        parts = colors.split([weight[0].numel() for weight in weights], 1)
        sums = [
            (w * part.unflatten(1, w.shape[1:3])).sum(2)
            for w, part in zip(weights, parts, strict=True)
        ]
        shown = images.flatten(2).gather(2, pixels[:, None].expand(-1, images.shape[1], -1)).mT
        return (torch.stack(sums).sum(0) - shown).square().sum(2).mean(1)

    def _draw_cameras(self, count: int, device: torch.device) -> Tensor:
        return draw_cameras(self.settings.camera, count).to(device, non_blocking=True)

    def _active(self, scene: Scene) -> list[tuple[Block, Sequence[Tensor]]]:
        rows = scene.rows[self.fg_nerf.rows :]
        return [(block, rows[2 * n :]) for n, block in enumerate(self.blocks[: scene.stage.blocks])]


def grid_of_pixels(offsets: Tensor, side: int, grid: int) -> Tensor:
    """[N, grid * grid] pixel numbers, spread evenly from each picture's offset (x, y)."""
    steps = torch.arange(0, side, side // grid, device=offsets.device)
    return (steps[:, None] * side + steps).flatten() + offsets[:, 1:] * side + offsets[:, :1]
