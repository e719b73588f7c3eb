"""What decides the shape of StyleGAN2's networks."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from anyrank import FIXED, Section


@dataclass(frozen=True)
class Shapes:
    """`classes` is 0 without labels. `half` is the type of the high resolutions' feature maps.

    `resolution` names the last block, as if the first were 4 x 4; `base` is its true size.
    `features` is the length of an instance's, which follow the label in a condition.
    """

    resolution: int
    channels: int
    classes: int = 0
    half: torch.dtype = torch.float32
    base: tuple[int, int] = (4, 4)
    features: int = 0

    @classmethod
    def of(cls, size: tuple[int, int], channels: int, classes: int = 0) -> "Shapes":
        (height, width), resolution = size, 4
        while max(height, width) >= 8 and not (height % 2 or width % 2):
            height, width, resolution = height // 2, width // 2, 2 * resolution
        return cls(resolution, channels, classes, base=(height, width))

    def size_at(self, side: int) -> tuple[int, int]:
        return self.base[0] * side // 4, self.base[1] * side // 4

    @property
    def sides(self) -> list[int]:
        return [1 << power for power in range(2, self.resolution.bit_length())]


class WidthSettings(Section):
    channel_base: Annotated[PositiveInt, FIXED] = 32768
    """A layer has this many channels divided by its resolution."""
    channel_max: Annotated[PositiveInt, FIXED] = 512
    """But no more than this."""
    clamp: Annotated[PositiveFloat | None, FIXED] = 256
    """Limit of every convolution's output, which fp16 needs; null for none."""
    half_blocks: NonNegativeInt = 4
    """How many of the highest resolutions compute in `precision`. The rest is always fp32."""

    def width(self, side: int) -> int:
        return min(self.channel_base // side, self.channel_max)

    def dtype(self, side: int, shapes: Shapes) -> torch.dtype:
        is_high = side >= max(2 * shapes.resolution >> self.half_blocks, 8)
        return shapes.half if is_high else torch.float32


class MappingSettings(Section):
    latent: Annotated[PositiveInt, FIXED] = 512
    """Length of z."""
    w_width: Annotated[PositiveInt, FIXED] = 512
    """Length of w."""
    mapping_layers: Annotated[PositiveInt, FIXED] = 8
    """Layers from z to w."""


class GeneratorSettings(WidthSettings, MappingSettings):
    pass


class DiscriminatorSettings(WidthSettings):
    architecture: Annotated[Literal["resnet", "orig"], FIXED] = "resnet"
    """With or without residual connections."""
    group: PositiveInt = 4
    """Samples that minibatch deviation compares; at most a micro-batch, which it must divide."""
    label_layers: Annotated[NonNegativeInt, FIXED] = 8
    """Layers between a label's embedding and the projection."""
    freeze: Annotated[NonNegativeInt, FIXED] = 0
    """Freeze-D: this many layers, counted from the input, do not train."""
