"""ProjectedGAN's settings. The defaults are those of the published FastGAN model."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, model_validator
from typing_extensions import Self

from anyrank import FIXED, Section
from anyrank.pictures import PictureRunSettings, PictureSettings
from common.pictures.diffaugment import Policy
from common.settings.schema import PATH_OR_WORD
from trainers.stylegan2.settings import AverageSettings, OptimizerSettings

# From 4 px up, in eighths of `width`.
_EIGHTHS = (128, 64, 32, 16, 16, 8, 4, 2, 1)


class GeneratorSettings(Section):
    latent: PositiveInt = 256
    """Length of z."""
    width: PositiveInt = 128
    """Channels at 128 px. There are 16 times as many at 4 px."""
    lite: bool = False
    """One convolution at each resolution instead of two, and no noise."""

    def width_at(self, side: int) -> int:
        return self.width * _EIGHTHS[side.bit_length() - 3] // 8


class DiscriminatorSettings(Section):
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (64, 128, 256, 512)
    """Of the first discriminator's four blocks. Each further one lacks another at the front."""
    separable: bool = False
    """Depthwise and pointwise convolutions with pooling, in place of strided ones."""


class FeatureSettings(Section):
    network: Annotated[Literal["efficientnet_lite0", "resnet18", "resnet50", "random"], FIXED] = (
        "efficientnet_lite0"
    )
    """The frozen network that D looks through. random is a tiny one for tests."""
    weights: Annotated[str | None, PATH_OR_WORD] = None
    """A file, folder or Hugging Face name, in place of its usual weights. A new run reads it."""
    size: Annotated[int, Field(ge=32, multiple_of=32), FIXED] = 224
    """Smaller pictures are enlarged to this."""
    mixing: Annotated[PositiveInt, FIXED] = 64
    """Channels of the finest map after random mixing. Each coarser one is mixed to twice that."""


class ProjectedGANSettings(PictureRunSettings):
    data: PictureSettings = PictureSettings(mirror=True)
    conditional: Annotated[bool, FIXED] = False
    """Condition on the data's classes, if it has any."""
    start_at_mean: bool = False
    """Begin with pictures of the data's mean colour. From grey, short runs may learn negatives."""
    generator: Annotated[GeneratorSettings, FIXED] = GeneratorSettings()
    discriminator: Annotated[DiscriminatorSettings, FIXED] = DiscriminatorSettings()
    features: FeatureSettings = FeatureSettings()
    g_optimizer: OptimizerSettings = OptimizerSettings(lr=0.0002)
    d_optimizer: OptimizerSettings = OptimizerSettings(lr=0.0002)
    augment: tuple[Policy, ...] = ("color", "translation", "cutout")
    """DiffAugment policies for every input of D, in order."""
    ema: AverageSettings = AverageSettings(kimg=20, ramp=0.05)

    @model_validator(mode="after")
    def _check_networks(self) -> Self:
        side = self.data.resolution
        if not 32 <= side <= 1024 or side & (side - 1):
            raise ValueError(f"data.resolution is {side}, but must be a power of two, 32 to 1024")
        if not self.generator.width_at(side):
            raise ValueError(f"generator.width leaves no channel at {side} px; raise it")
        if self.micro_batch < 2:
            raise ValueError("micro_batch must be at least 2, for batch norm")
        return self
