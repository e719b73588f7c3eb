"""BigGAN's settings. The defaults are those of the published 64 px model."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from anyrank import FIXED, Section
from anyrank.pictures import PictureRunSettings
from common.nn.spectral import SpectralNorm
from common.pictures.data.balance import ClassSettings
from common.pictures.diffaugment import Policy

Fraction = Annotated[float, Field(ge=0, lt=1)]

# G: the stem, then each block's output. D: each block's output.
_G_MULTIPLIERS = {
    32: (4, 4, 4, 4),
    64: (16, 16, 8, 4, 2),
    128: (16, 16, 8, 4, 2, 1),
    256: (16, 16, 8, 8, 4, 2, 1),
}
_D_MULTIPLIERS = {
    32: (4, 4, 4, 4),
    64: (1, 2, 4, 8, 16),
    128: (1, 2, 4, 8, 16, 16),
    256: (1, 2, 4, 8, 8, 16, 16),
}


class NetworkSettings(Section):
    architecture: Literal["plain", "deep"] = "plain"
    """BigGAN's blocks, or BigGAN-deep's bottlenecks, of which each resolution has several."""
    width: PositiveInt = 64
    """Every layer's channel count is a multiple of this."""
    multipliers: tuple[PositiveInt, ...] = ()
    """Those multiples, from input to output; empty for the published ones."""
    attention: tuple[PositiveInt, ...] = ()
    """Resolutions at which self-attention follows a block."""
    spectral_norm: bool = True
    """Divide each weight by its largest singular value."""
    spectral_iterations: PositiveInt = 1
    """Power iterations per phase."""
    spectral_eps: PositiveFloat = 1e-6
    """Floor of the norms in the power iteration."""
    init: Literal["ortho", "N02", "xavier"] = "ortho"
    """Initial weights: orthogonal, normal with deviation 0.02, or Xavier uniform."""

    @property
    def norm_of_weights(self) -> SpectralNorm | None:
        norm = SpectralNorm(self.spectral_iterations, self.spectral_eps)
        return norm if self.spectral_norm else None


class GeneratorSettings(NetworkSettings):
    latent: PositiveInt = 120
    """Length of z. With hierarchical, it is rounded down to a multiple of the chunk count."""
    hierarchical: bool = True
    """Split z into one chunk for the stem and one for each block."""
    shared_embedding: bool = True
    """Embed the class once for all blocks, instead of once for every gain and bias."""
    embedding: PositiveInt = 128
    """Width of the shared class embedding."""
    norm: Literal["batch", "instance", "group", "none"] = "batch"
    """Normalisation within the blocks."""
    norm_groups: PositiveInt = 16
    """Number of groups, with group normalisation."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the variance within the blocks."""

    def widths(self, resolution: int) -> list[int]:
        return [self.width * m for m in self.multipliers or _G_MULTIPLIERS[resolution]]

    def block_tags(self, resolution: int) -> list[int]:
        return [8 << block for block in range(len(_G_MULTIPLIERS[resolution]) - 1)]


class DiscriminatorSettings(NetworkSettings):
    wide: bool = True
    """Widen in a block's first convolution, not its second."""
    pooling_blocks: PositiveInt | None = None
    """How many blocks halve the resolution; null for the published number."""
    depth: PositiveInt = 2
    """For deep: bottlenecks at each resolution."""

    def widths(self, resolution: int) -> list[int]:
        return [self.width * m for m in self.multipliers or _D_MULTIPLIERS[resolution]]

    def block_tags(self, resolution: int) -> list[int]:
        # The published 32 px model calls all its blocks 16, whatever their real size.
        blocks = range(1, len(_D_MULTIPLIERS[resolution]) + (self.architecture == "plain"))
        if resolution == 32 and not self.pooling_blocks:
            return [16 for _ in blocks]
        return [resolution >> min(block, self.pooled(resolution)) for block in blocks]

    def pooled(self, resolution: int) -> int:
        published = 2 if resolution == 32 else len(_D_MULTIPLIERS[resolution]) - 1
        return self.pooling_blocks or published


class OptimizerSettings(Section):
    lr: PositiveFloat = 1e-4
    """Adam's learning rate."""
    beta1: Fraction = 0.0
    """Decay of Adam's mean gradient."""
    beta2: Fraction = 0.999
    """Decay of Adam's mean squared gradient."""
    eps: PositiveFloat = 1e-6
    """Added to Adam's denominator."""
    ortho: NonNegativeFloat = 0.0
    """Strength of orthogonal regularisation."""


class AverageSettings(Section):
    decay: Fraction = 0.9999
    """Decay per step of the averaged generator; 0 turns averaging off."""
    start: NonNegativeInt = 20000
    """Before this step the average is a plain copy."""
    use: bool = True
    """Preview, sample, score and export the average. Otherwise the generator itself."""


class BigGANSettings(PictureRunSettings):
    conditional: Annotated[bool, FIXED] = True
    """Condition on the data's classes, if it has any."""
    generator: Annotated[GeneratorSettings, FIXED] = GeneratorSettings()
    discriminator: Annotated[DiscriminatorSettings, FIXED] = DiscriminatorSettings()
    g_optimizer: OptimizerSettings = OptimizerSettings()
    d_optimizer: OptimizerSettings = OptimizerSettings()
    d_steps: PositiveInt = 1
    """Discriminator updates per step, each on a new batch."""
    augment: tuple[Policy, ...] = ()
    """DiffAugment policies for every input of D, in order: color, translation, cutout."""
    classes: ClassSettings = ClassSettings()
    ema: AverageSettings = AverageSettings()
    standing_batches: NonNegativeInt = 0
    """Micro-batches over which sampling measures batch-norm statistics; 0 uses running ones."""
    latent_limit: PositiveFloat | None = None
    """Outside training, z is normal but truncated to this, before --truncation scales it."""

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        resolution, generator = self.data.resolution, self.generator
        if resolution not in _G_MULTIPLIERS:
            raise ValueError(f"data.resolution is {resolution}; BigGAN has 32, 64, 128 and 256")
        _check_network("generator", generator, resolution)
        _check_network("discriminator", self.discriminator, resolution)
        widths = generator.widths(resolution)
        if self.discriminator.pooled(resolution) > len(widths):
            raise ValueError(f"discriminator.pooling_blocks can be at most {len(widths)}")
        if generator.hierarchical and not generator.shared_embedding:
            raise ValueError("generator.hierarchical needs generator.shared_embedding")
        if generator.hierarchical and generator.latent < len(widths):
            raise ValueError(f"generator.latent must be at least {len(widths)}, one per chunk")
        if generator.architecture == "deep":
            if not generator.shared_embedding or widths != sorted(widths, reverse=True):
                raise ValueError(
                    "a deep generator needs shared_embedding, and widths that never rise"
                )
            widths = [*widths, *(width // 4 for width in widths[:-1])]
        if generator.norm == "group" and any(width % generator.norm_groups for width in widths):
            raise ValueError(f"generator.norm_groups must divide each of the widths {widths}")
        return self


def _check_network(
    name: str, network: GeneratorSettings | DiscriminatorSettings, resolution: int
) -> None:
    count = len(_G_MULTIPLIERS[resolution])
    if network.multipliers and len(network.multipliers) != count:
        raise ValueError(f"{name}.multipliers needs {count} values at {resolution} px")
    tags, widths = network.block_tags(resolution), network.widths(resolution)
    if (
        network.architecture == "deep"
        and min(widths[:-1] if name == "generator" else widths[1:]) < 4
    ):
        raise ValueError(f"a bottleneck needs 4 channels or more; raise {name}.width")
    if network.architecture == "deep" and name == "discriminator" and widths != sorted(widths):
        raise ValueError("the widths of a deep discriminator cannot fall")
    if not set(network.attention) <= set(tags):
        raise ValueError(
            f"{name}.attention is {list(network.attention)}, but at {resolution} px the blocks "
            f"have {sorted(set(tags))}; use [] for none"
        )
    for tag, width in zip(tags, network.widths(resolution)[-len(tags) :], strict=True):
        if tag in network.attention and width < 8:
            raise ValueError(f"attention at {tag} px needs 8 channels or more; raise {name}.width")
