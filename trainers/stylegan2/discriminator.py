"""StyleGAN2's discriminator, under the original's key names."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import Refusal
from trainers.stylegan2.layers import Conv, Dense, channels_last
from trainers.stylegan2.mapping import Mapping
from trainers.stylegan2.network_settings import DiscriminatorSettings, Shapes
from trainers.stylegan2.resampling import downsample

_BRANCH_GAIN = math.sqrt(0.5)


class Trunk(nn.Module):
    """The blocks from a picture down to 4 x 4, which treat every sample alone."""

    def __init__(self, settings: DiscriminatorSettings, shapes: Shapes) -> None:
        super().__init__()
        self.blocks = [Block(settings, shapes, side) for side in shapes.sides[:0:-1]]
        for block in self.blocks:
            self.add_module(f"b{block.side}", block)

    def features(self, images: Tensor) -> Tensor:
        x = self.blocks[0].read(images)
        for block in self.blocks:
            x = block(x)
        return x.float()

    def layers(self) -> Iterator[nn.Module]:
        """From the input on, as Freeze-D counts them."""
        return (layer for block in self.blocks for layer in block.children())


class Discriminator(Trunk):
    """`shapes.classes` is the length of a label. Without labels, they are ignored."""

    def __init__(self, settings: DiscriminatorSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        width = settings.width(4)
        self.mapping = None
        if shapes.classes or shapes.features:
            self.mapping = Mapping(0, shapes.classes, width, settings.label_layers, shapes.features)
        self.b4 = Epilogue(
            settings, self.mapping.outputs if self.mapping else 1, math.prod(shapes.base)
        )
        self.freeze(settings.freeze)

    def freeze(self, count: int) -> None:
        layers = list(self.layers())
        if count > len(layers):
            raise Refusal(
                f"discriminator.freeze is {count}.", f"Only {len(layers)} layers can be frozen."
            )
        for layer in layers[:count]:
            layer.requires_grad_(False)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.logits(self.features(images), labels)

    def logits(self, features: Tensor, labels: Tensor | None, sets: int = 1) -> Tensor:
        """[N, 1]. `sets` batches lie one after another, and no deviation group spans two."""
        out = self.b4(features, sets)
        if not self.mapping:
            return out
        return (out * self.mapping(None, labels)).sum(1, keepdim=True) / math.sqrt(out.shape[1])


class Block(nn.Module):
    def __init__(self, settings: DiscriminatorSettings, shapes: Shapes, side: int) -> None:
        super().__init__()
        width, outputs, clamp = settings.width(side), settings.width(side // 2), settings.clamp
        residual = settings.architecture == "resnet"
        self.side = side
        self.dtype = settings.dtype(side, shapes)
        if side == shapes.resolution:
            self.fromrgb = Conv(shapes.channels, width, 1, clamp)
        self.conv0 = Conv(width, width, 3, clamp)
        self.conv1 = Conv(width, outputs, 3, clamp, down=True, gain=_BRANCH_GAIN if residual else 1)
        self.skip = Shortcut(width, outputs) if residual else None

    def read(self, images: Tensor) -> Tensor:
        return self.fromrgb(channels_last(images, self.dtype))

    def forward(self, x: Tensor) -> Tensor:
        x = channels_last(x, self.dtype)
        y = self.conv1(self.conv0(x))
        return y + self.skip(x) if self.skip else y


class Shortcut(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.scale = _BRANCH_GAIN / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(downsample(x), (self.weight * self.scale).to(x.dtype))


class Epilogue(nn.Module):
    def __init__(self, settings: DiscriminatorSettings, outputs: int, area: int = 16) -> None:
        super().__init__()
        width = settings.width(4)
        self.group = settings.group
        self.conv = Conv(width + 1, width, 3, settings.clamp)
        self.fc = Dense(area * width, width, activate=True)
        self.out = Dense(width, outputs)

    def forward(self, x: Tensor, sets: int) -> Tensor:
        x = torch.cat([x, self._deviation(x, sets)], 1)
        return self.out(self.fc(self.conv(x).flatten(1)))

    def _deviation(self, x: Tensor, sets: int) -> Tensor:
        """One channel: how much each sample's group varies. Groups are strided."""
        size = min(self.group, len(x) // sets)
        groups = x.unflatten(0, (sets, size, -1))
        variance = (groups - groups.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        deviation = (variance + 1e-8).sqrt().mean((3, 4, 5)).expand(-1, size, -1)
        return deviation.reshape(-1, 1, 1, 1).expand(-1, 1, *x.shape[2:])
