"""StyleNeRF: StyleGAN2's step, with networks that grow and a term that keeps pictures 3D."""

import math
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from anyrank import (
    Layer,
    Method,
    MicroBatch,
    Refusal,
    SampleRequest,
    Step,
    StoredModel,
    Tensors,
    World,
    is_tracing,
    samples_in,
    untraced,
)
from anyrank.pictures import PictureBatch, Pictures, write_samples
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.snapshots import Snapshot
from trainers.stylegan2.trainer import Fakes, StyleGAN2
from trainers.stylenerf.cameras import camera_at
from trainers.stylenerf.discriminator import SkipDiscriminator
from trainers.stylenerf.flags import ViewFlags
from trainers.stylenerf.generator import Generator, grid_of_pixels
from trainers.stylenerf.growth import Stage, is_fading, shrunk
from trainers.stylenerf.importing import snapshot_settings
from trainers.stylenerf.mesh import write_mesh
from trainers.stylenerf.projection import NeRFProjection
from trainers.stylenerf.sampling import NeRFSampler
from trainers.stylenerf.settings import StyleNeRFSettings
from trainers.stylenerf.toys import open_toys
from trainers.stylenerf.upsampler import Magnitudes
from trainers.stylenerf.views import write_preview, write_views


class StyleNeRF(StyleGAN2[StyleNeRFSettings]):
    """Train a generator that can be seen from any side, on ordinary pictures."""

    name = "stylenerf"
    traceable = True
    schema = StyleNeRFSettings
    inherits_presets = False
    import_preset = "ffhq"
    sampler_class = NeRFSampler
    projection_class = NeRFProjection
    sample_flags = ViewFlags
    G: Generator
    D: SkipDiscriminator

    def __init__(self, settings: StyleNeRFSettings, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        # The host's copy of G's alpha, which is read from the device only once.
        self._grown: float | None = None
        growth = settings.growth
        self.growing = [
            samples_in(s, settings.batch, len(data)) for s in (growth.start, growth.end)
        ]
        if self.growing[0] > self.growing[1]:
            raise Refusal(
                f"growth.start ({growth.start}) is after growth.end ({growth.end}).", "Set both."
            )

    def step(self, step: Step) -> None:
        synthesis = self.G.synthesis
        if self._grown is None:
            self._grown = float(synthesis.alpha)
        # A model that was imported or is being fine-tuned may be further than the schedule.
        self._grown = max(self._grown, float(np.float32(self._scheduled_growth(step.samples_seen))))
        synthesis.alpha.fill_(self._grown)
        self.stage = Stage.at(self._grown, len(synthesis.blocks))
        step.log("growth", self._grown)
        super().step(step)

    def g_loss(self, micro: MicroBatch) -> dict[str, Tensor]:
        synthesis, path, (z, labels) = (
            self.G.synthesis,
            self.settings.nerf_path,
            self.draw(micro.size),
        )
        scene, magnitudes = synthesis.scene(self.styles(z, labels), self._stage()), Magnitudes()
        images = synthesis.picture(scene, magnitudes)
        terms = self.g_terms(Fakes(images, z, labels), self.judge(images, labels))
        if path.grid and path.weight and self.stage.blocks:
            offsets = torch.randint(self.side // path.grid, (micro.size, 2), device=self.device)
            pixels = grid_of_pixels(offsets, self.side, path.grid)
            terms["nerf_path"] = (
                path.weight * synthesis.path_error(scene, images, pixels, magnitudes).mean()
            )
        return terms

    def synthesize(self, ws: Tensor) -> Tensor:
        return self.G.synthesis.picture(self.G.synthesis.scene(ws, self._stage()), {})

    def features(self, images: Tensor) -> Tensor:
        return self.D.features(
            images, self._stage().fade if self.settings.growth.fade_discriminator else 1
        )

    def reals(self, batch: PictureBatch) -> tuple[Tensor, Tensor]:
        return super().reals(batch._replace(pixels=shrunk(batch.pixels, self.side)))

    def methods_to_compile(self) -> list[Method]:
        synthesis = self.G.synthesis
        return [synthesis.fg_nerf.forward, synthesis.bg_nerf.forward, self.D.features]

    def trace_variant(self) -> tuple[int, bool]:
        return self.stage.blocks, is_fading(self.stage.fade)

    def _stage(self) -> Stage:
        if is_tracing() and is_fading(self.stage.fade):
            return self.stage._replace(fade=untraced(self._fade_on_device))
        return self.stage

    def _fade_on_device(self) -> Tensor:
        return torch.full((), float(self.stage.fade), device=self.device)

    @property
    def side(self) -> int:
        return self.settings.generator.rendered << self.stage.blocks

    def _scheduled_growth(self, samples: int) -> float:
        start, end = self.growing
        return 1.0 if samples >= end else max(samples - start, 0) / (end - start or 1)

    def fit_weights(self, offered: Tensors) -> Tensors:
        """A model of another resolution stays at the one that it had reached."""
        offered = dict(super().fit_weights(offered))
        for part in offered.keys() & {"G", "G_ema"}:
            if "synthesis.alpha" in (weights := offered[part]):
                theirs = sum(key.endswith(".torgb.bias") for key in weights)
                alpha = weights["synthesis.alpha"] * theirs / max(len(self.G.synthesis.blocks), 1)
                offered[part] = weights | {"synthesis.alpha": alpha.clamp(max=1)}
        return offered

    def preview(self, stem: Path) -> Path:
        return write_preview(
            cast(NeRFSampler, self.live_sampler(1.0)), self.settings.seed, stem.with_suffix(".png")
        )

    @classmethod
    def make_generator(cls, settings: StyleNeRFSettings, shapes: Shapes) -> Generator:
        return Generator(settings, shapes)

    @classmethod
    def make_discriminator(cls, settings: StyleNeRFSettings, shapes: Shapes) -> SkipDiscriminator:
        return SkipDiscriminator(settings.discriminator, shapes)

    @classmethod
    def real_pictures(cls, settings: StyleNeRFSettings, world: World) -> Pictures:
        if settings.data.path:
            return super().real_pictures(settings, world)
        return open_toys(settings.data, settings.camera)

    @classmethod
    def sample(
        cls, settings: StyleNeRFSettings, model: StoredModel, request: SampleRequest
    ) -> None:
        request.allow_only(*cls.sample_options, *cls.sample_flags.model_fields)
        flags = request.own(ViewFlags)
        sampler = cast(
            NeRFSampler, cls.stored_sampler(settings, model, request.device, request.truncation)
        )
        sampler.take_request(request)
        if flags.camera:
            usual = (0, 0, settings.camera.fov, 0)
            yaw, pitch, fov, roll = flags.camera + usual[len(flags.camera) :]
            sampler.camera = camera_at(
                math.radians(yaw), math.radians(90 - pitch), fov, math.radians(roll)
            )
        if flags.mesh:
            write_mesh(
                sampler, sampler.inputs(request.seed, 0, sampler.subjects(request)[0]), flags.mesh
            )
        write_samples(sampler, request)
        write_views(sampler, request)

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        return any(key.startswith("synthesis.fg_nerf.") for key in snapshot.generator.state_dict())

    @classmethod
    def weights_from(cls, snapshot: Snapshot) -> Tensors:
        """The original's D keeps a copy of the growth, and a negative one means fully grown."""
        weights = snapshot.weights()
        weights.get("D", {}).pop("alpha", None)
        for of_network in weights.values():
            if of_network.get("synthesis.alpha", 0) < 0:
                of_network["synthesis.alpha"] = torch.ones(())
        return weights

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        return snapshot_settings(snapshot)
