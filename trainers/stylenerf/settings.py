"""StyleNeRF's settings. The defaults are those of its model of faces."""

import math
from typing import Annotated, Literal

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from anyrank import FIXED, Section, Span
from trainers.stylegan2.network_settings import DiscriminatorSettings, GeneratorSettings, Shapes
from trainers.stylegan2.settings import Augmentation, StyleSettings


class CameraSettings(Section):
    distribution: Literal["normal", "uniform"] = "normal"
    """Of the poses in the data. For normal, each range is the mean and one deviation either way."""
    yaw: tuple[float, float] = (-0.3, 0.3)
    """Range of the angle around the vertical, in radians."""
    polar: tuple[float, float] = (math.pi / 2 - 0.155, math.pi / 2 + 0.155)
    """Range of the angle down from the vertical, in radians."""
    fov: Annotated[float, Field(gt=0, lt=120)] = 12
    """Field of view, in degrees."""
    depth: tuple[PositiveFloat, PositiveFloat] = (0.88, 1.12)
    """Where the foreground begins and ends. The camera is 1 away from the origin."""
    background_start: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The inverse of the radius at which the background begins."""

    @model_validator(mode="after")
    def _check_camera(self) -> Self:
        if self.depth[0] >= self.depth[1] or any(a > b for a, b in (self.yaw, self.polar)):
            raise ValueError("yaw, polar and depth each go from the lower value to the higher")
        if self.polar[0] < 0 or self.polar[1] > math.pi or max(map(abs, self.yaw)) > 7:
            raise ValueError("yaw and polar are in radians, and polar lies between 0 and pi")
        return self


class FieldSettings(GeneratorSettings):
    channel_max: Annotated[PositiveInt, FIXED] = 1024
    """But no more than this."""
    rendered: Annotated[int, Field(ge=8), FIXED] = 32
    """The resolution at which rays are cast. Blocks then double it up to the data's."""
    upsampling: Annotated[Literal["nn_cat", "pixelshuffle"], FIXED] = "nn_cat"
    """How a block doubles the resolution."""
    frequencies: Annotated[PositiveInt, FIXED] = 10
    """Octaves in the encoding of a point."""
    density_gain: Annotated[PositiveFloat, FIXED] = 1
    """Multiplies the foreground's density, so that a short run can reach opaque surfaces."""
    ball_density: Annotated[NonNegativeFloat, FIXED] = 0
    """Added at the origin, and falling away from it. From such a ball, shapes start out convex."""
    ball_radius: Annotated[PositiveFloat, FIXED] = 0.07
    """Where that addition turns negative."""
    features: Annotated[PositiveInt, FIXED] = 256
    """Channels that the fields hand to the first block."""
    field_width: Annotated[PositiveInt, FIXED] = 128
    """Channels within the foreground field."""
    field_layers: Annotated[PositiveInt, FIXED] = 8
    """Its layers."""
    background_width: Annotated[PositiveInt, FIXED] = 64
    """Channels within the background field."""
    background_layers: Annotated[PositiveInt, FIXED] = 4
    """Its layers."""
    background_latent: Annotated[PositiveInt, FIXED] = 32
    """Length of the background's own latent."""
    half_blocks: NonNegativeInt = 8
    """How many of the highest resolutions compute in `precision`. The first block never does."""

    def dtype(self, side: int, shapes: Shapes) -> torch.dtype:
        return super().dtype(side, shapes) if side > 2 * self.rendered else torch.float32


class SkipSettings(DiscriminatorSettings):
    architecture: Annotated[Literal["orig"], FIXED] = "orig"
    """StyleNeRF's has no residual connections; every block also reads the picture."""


class RenderingSettings(Section):
    samples: Annotated[int, Field(ge=3)] = 14
    """Evenly spread points on each ray. As many again go where those found something."""
    background_samples: Annotated[int, Field(ge=2)] = 4
    """Points on each ray in the background."""
    density_noise: NonNegativeFloat = 1
    """Deviation of the noise that training adds to densities."""


class GrowthSettings(Section):
    start: Span = "500 kimg"
    """Until then, only the rendered colour is trained."""
    end: Span = "5000 kimg"
    """By then, one block after another has faded in. Growth never goes back."""
    fade_discriminator: bool = True
    """D's new block fades in too. As released, it enters at full strength."""


class NerfPathSettings(Section):
    grid: NonNegativeInt = 16
    """Side of the grid of pixels that must agree with true volume rendering; 0 for none."""
    weight: NonNegativeFloat = 2
    """Weight of their squared difference."""


class MeshSettings(Section):
    level: float = 30
    """The density at which the surface lies."""
    resolution: Annotated[int, Field(ge=8, le=512)] = 128
    """Points along each side of the cube in which it is sought."""


class StyleNeRFSettings(StyleSettings):
    generator: FieldSettings = FieldSettings()
    discriminator: SkipSettings = SkipSettings()
    augment: Augmentation = "none"
    """For every input of D: none, diffaugment, or one of ADA's pipelines, such as bgc."""
    camera: Annotated[CameraSettings, FIXED] = CameraSettings()
    rendering: RenderingSettings = RenderingSettings()
    growth: GrowthSettings = GrowthSettings()
    unused_parameters: tuple[str, ...] = ("G.synthesis.*", "D.b*")
    """Growth brings these in late, and leaves some behind."""
    nerf_path: NerfPathSettings = NerfPathSettings()
    mesh: MeshSettings = MeshSettings()

    @model_validator(mode="after")
    def _check_rendering(self) -> Self:
        side, rendered, grid = self.data.resolution, self.generator.rendered, self.nerf_path.grid
        if rendered > side or rendered & (rendered - 1):
            raise ValueError(
                f"generator.rendered is {rendered}, but must be a power of two up to "
                f"data.resolution ({side})"
            )
        if self.sampling.noise != "const":
            raise ValueError("sampling.noise means nothing here: StyleNeRF's layers have no noise")
        if grid and 2 * rendered % grid:
            raise ValueError(f"nerf_path.grid must divide {2 * rendered}, the first block's side")
        if rendered < 32 and self.augment.startswith(("filter", "bgcf")):
            raise ValueError(f"augment={self.augment} needs generator.rendered of 32 or more")
        return self
