"""StyleGAN2's discriminator with a skip from the picture into every block, at any resolution."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.stylegan2.discriminator import Discriminator
from trainers.stylegan2.layers import Conv, channels_last
from trainers.stylegan2.network_settings import DiscriminatorSettings, Shapes
from trainers.stylegan2.resampling import downsample
from trainers.stylenerf.growth import Fade, faded, is_fading


class SkipDiscriminator(Discriminator):
    def __init__(self, settings: DiscriminatorSettings, shapes: Shapes) -> None:
        super().__init__(settings.model_copy(update={"freeze": 0}), shapes)
        for block in self.blocks[1:]:
            block.fromrgb = Conv(shapes.channels, settings.width(block.side), 1, settings.clamp)
        self.b4.fromrgb = Conv(shapes.channels, settings.width(4), 1, None)
        self.freeze(settings.freeze)

    def features(self, images: Tensor, fade: Fade = 1) -> Tensor:
        """With a `fade` below 1, the first block is only that share of what the second gets."""
        first, *later = (block for block in self.blocks if block.side <= images.shape[-1])
        # Below the full resolution, the original counts the picture twice.
        x = first(first.read(images) * (1 if first is self.blocks[0] else 2))
        smaller = downsample(images)
        if is_fading(fade):
            averaged = F.avg_pool2d(images, 2)
            smaller = faded(averaged, smaller, fade)
            x = later[0].read(averaged) * (1 - fade) + x * fade
        for block in later:
            x, smaller = block(x + block.read(smaller)), downsample(smaller)
        return x.float() + self.b4.get_submodule("fromrgb")(channels_last(smaller, torch.float32))

    def layers(self) -> Iterator[nn.Module]:
        names = ("fromrgb", "conv0", "conv1")
        return (getattr(b, name) for b in self.blocks for name in names if hasattr(b, name))
