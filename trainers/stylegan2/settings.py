"""StyleGAN2-ADA's settings."""

import math
from typing import Annotated, Any, ClassVar, Literal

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
from anyrank.pictures import PictureRunSettings
from common.pictures.scores.perceptual import PerceptualSettings
from trainers.stylegan2.ada.draws import Pipeline
from trainers.stylegan2.auto import resolve_auto
from trainers.stylegan2.layers import Noise
from trainers.stylegan2.network_settings import (
    DiscriminatorSettings,
    GeneratorSettings,
    MappingSettings,
    Shapes,
    WidthSettings,
)

Probability = Annotated[float, Field(ge=0, le=1)]
Augmentation = Literal[Pipeline, "diffaugment", "none"]


class OptimizerSettings(Section):
    lr: PositiveFloat = 0.002
    """Adam's learning rate, before the correction for lazy regularisation."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """Decay of Adam's mean squared gradient, likewise."""


class R1Settings(Section):
    gamma: NonNegativeFloat = 10
    """Weight of the gradient penalty on real pictures. The setting most worth tuning."""
    interval: PositiveInt = 16
    """Steps between its phases."""


class PathLengthSettings(Section):
    weight: NonNegativeFloat = 2
    """Weight of the path-length penalty; 0 turns it off."""
    interval: PositiveInt = 4
    """Steps between its phases."""


class AverageSettings(Section):
    kimg: NonNegativeFloat = 10
    """Half-life of the averaged generator, in thousands of pictures; 0 turns averaging off."""
    ramp: NonNegativeFloat = 0
    """Keeps the half-life below this share of the pictures so far. Off at 0 or with init_from."""
    use: bool = True
    """Preview, sample, score and export the average. Otherwise the generator itself."""

    @property
    def is_used(self) -> bool:
        return self.use and self.kimg > 0

    def decay(self, batch: int, samples_seen: int, ramps: bool) -> float:
        half_life = 1000 * self.kimg
        if self.ramp and ramps:
            half_life = min(half_life, self.ramp * samples_seen)
        return 0.5 ** (batch / max(half_life, 1e-8))


class StrengthSettings(Section):
    control: Literal["adaptive", "fixed", "linear"] = "adaptive"
    """The strength p follows D's overfitting, stays at `p`, or rises evenly to `target`."""
    p: Probability = 0
    """Its fixed value, or the one at which an adaptive run starts."""
    target: Probability = 0.6
    """Adaptive: the mean sign of real logits to hold. Linear: the last value of p."""
    limit: Probability = 1
    """p never exceeds this. A warning says when it stays there."""
    interval: PositiveInt = 4
    """Steps between updates of p."""
    kimg: PositiveFloat | None = None
    """Adaptive: thousands of pictures in which p can rise by 1; null is 500, 100 with init_from."""
    ramp: Span = 0
    """Linear: the length of the rise; 0 takes `steps`, so that raising those lowers p."""

    @model_validator(mode="after")
    def _check_strength(self) -> Self:
        if self.p > self.limit:
            raise ValueError(f"p is {self.p:g}, which is above the limit of {self.limit:g}")
        return self


class SamplingSettings(Section):
    noise: Noise = "const"
    """The layers' noise outside training: const (stored), random (as for published FID) or none."""
    truncation_cutoff: PositiveInt | None = None
    """Truncation acts on the rows of w below this; null for all."""


class PPLSettings(Section):
    count: NonNegativeInt = 0
    """Samples for the perceptual path length, as a further score; 0 for none. Published: 50000."""
    space: Literal["w", "z"] = "w"
    """Where the path runs."""
    points: Literal["end", "full"] = "end"
    """Measure at its start, or anywhere along it."""
    crop: bool = False
    """Keep only the middle, where an aligned face is."""


class StyleSettings(PictureRunSettings):
    """What every trainer with StyleGAN2's step has."""

    smallest_resolution: ClassVar[int] = 8

    conditional: Annotated[bool, FIXED] = False
    """Condition on the data's classes, if it has any."""
    subset: Annotated[PositiveInt | None, FIXED] = None
    """Train on only this many pictures, chosen by the seed. Scores still compare with all."""
    generator: MappingSettings = MappingSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    g_optimizer: OptimizerSettings = OptimizerSettings()
    d_optimizer: OptimizerSettings = OptimizerSettings()
    r1: R1Settings = R1Settings()
    path_length: PathLengthSettings = PathLengthSettings()
    style_mixing: Probability = 0.9
    """How often a micro-batch takes its later rows of w from second latents."""
    ema: AverageSettings = AverageSettings()
    augment: Augmentation = "bgc"
    """For every input of D: none, diffaugment, or ADA with blit, geom, color, filter, noise,
    cutout or several of them by their initials (bg, bgc, bgcf, bgcfn, bgcfnc)."""
    augment_limit: Probability = 1
    """ADA's probability is the strength p, but at most this."""
    strength: StrengthSettings = StrengthSettings()
    sampling: SamplingSettings = SamplingSettings()
    perceptual: PerceptualSettings = PerceptualSettings()
    ppl: PPLSettings = PPLSettings()

    @property
    def scores_path_length(self) -> bool:
        """A program may have had a `ppl` of its own before there was this one."""
        return isinstance(self.ppl, PPLSettings) and self.ppl.count > 0

    @model_validator(mode="before")
    @classmethod
    def _resolve_auto(cls, values: Any) -> Any:
        return resolve_auto(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check_style(self) -> Self:
        (side, width), group = self.data.height_and_width, self.discriminator.group
        if side != width:
            shapes = Shapes.of(self.data.height_and_width, 3)
            if shapes.resolution < self.smallest_resolution or math.prod(shapes.base) > 256:
                raise ValueError(
                    f"pictures of {width} x {side} cannot be halved to 256 pixels or fewer; choose "
                    "a data.resolution that makes both sides multiples of a larger power of two"
                )
            side = shapes.resolution
        elif side < self.smallest_resolution or side & (side - 1):
            raise ValueError(
                f"data.resolution is {side}, but must be a power of two, "
                f"from {self.smallest_resolution} up"
            )
        for name, network in (("generator", self.generator), ("discriminator", self.discriminator)):
            if isinstance(network, WidthSettings) and network.width(side) == 0:
                raise ValueError(f"{name}.channel_base must be at least {side}, the resolution")
        if self.micro_batch % min(group, self.micro_batch):
            raise ValueError(
                f"discriminator.group {group} does not divide micro_batch {self.micro_batch}; "
                f"--set discriminator.group={self.micro_batch} would"
            )
        if min(self.data.height_and_width) < 32 and self.augment.startswith(("filter", "bgcf")):
            raise ValueError(f"augment={self.augment} needs 32 px or more, for its filter")
        return self


class StyleGAN2Settings(StyleSettings):
    takes_any_picture = True

    generator: GeneratorSettings = GeneratorSettings()
