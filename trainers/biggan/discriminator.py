"""BigGAN's projection discriminator. Attribute names follow the published checkpoints."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.spectral import Conv, Embedding, Linear
from trainers.biggan.layers import Attention, Shapes
from trainers.biggan.settings import DiscriminatorSettings


class DiscriminatorBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, settings: DiscriminatorSettings, first: bool, pools: bool
    ) -> None:
        super().__init__()
        norm, middle = settings.norm_of_weights, outputs if settings.wide else inputs
        self.first = first
        self.pools = pools
        self.conv1 = Conv(inputs, middle, 3, norm)
        self.conv2 = Conv(middle, outputs, 3, norm, resample="down" if pools else None)
        self.conv_sc = Conv(inputs, outputs, 1, norm) if pools or inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv2(self.conv1(x if self.first else x.relu()).relu_())
        shortcut = F.avg_pool2d(x, 2) if self.pools else x
        return h.add_(self.conv_sc(shortcut) if self.conv_sc else shortcut)


class DeepDiscriminatorBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, settings: DiscriminatorSettings, pools: bool
    ) -> None:
        super().__init__()
        norm, middle = settings.norm_of_weights, outputs // 4
        self.pool = nn.AvgPool2d(2) if pools else nn.Identity()
        self.conv1 = Conv(inputs, middle, 1, norm)
        self.conv2 = Conv(middle, middle, 3, norm)
        self.conv3 = Conv(middle, middle, 3, norm)
        self.conv4 = Conv(middle, outputs, 1, norm)
        self.conv_sc = Conv(inputs, outputs - inputs, 1, norm) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv3(self.conv2(self.conv1(x.relu()).relu_()).relu_()).relu_()
        h, x = self.conv4(self.pool(h)), self.pool(x)
        return h.add_(torch.cat([x, self.conv_sc(x)], dim=1) if self.conv_sc else x)


class Discriminator(nn.Module):
    def __init__(self, settings: DiscriminatorSettings, shapes: Shapes) -> None:
        super().__init__()
        norm, widths = settings.norm_of_weights, settings.widths(shapes.resolution)
        is_deep = settings.architecture == "deep"
        self.input_conv = Conv(shapes.channels, widths[0], 3, norm) if is_deep else nn.Identity()
        self.blocks = nn.Sequential()
        inputs = widths.pop(0) if is_deep else shapes.channels
        for index, tag in enumerate(settings.block_tags(shapes.resolution)):
            outputs, pools = widths[index], index < settings.pooled(shapes.resolution)
            if is_deep:
                stage = nn.Sequential(DeepDiscriminatorBlock(inputs, outputs, settings, pools))
                for _ in range(settings.depth - 1):
                    stage.append(DeepDiscriminatorBlock(outputs, outputs, settings, False))
            else:
                stage = nn.Sequential(
                    DiscriminatorBlock(inputs, outputs, settings, not index, pools)
                )
            if tag in settings.attention:
                stage.append(Attention(outputs, norm))
            self.blocks.append(stage)
            inputs = outputs
        self.linear = Linear(inputs, 1, norm)
        part = inputs // 2 if shapes.classes and shapes.features else inputs
        self.embed = Embedding(shapes.classes, part, norm) if shapes.classes else None
        self.linear_feat = Linear(shapes.features, part, norm) if shapes.features else None

    def forward(
        self, images: Tensor, labels: Tensor | None, features: Tensor | None = None
    ) -> Tensor:
        """One score per picture, as [N, 1]; higher means more real."""
        h = self.blocks(self.input_conv(images)).relu().sum((2, 3), dtype=self.linear.weight.dtype)
        embedded = [self.embed(labels)] if self.embed else []
        if self.linear_feat:
            embedded.append(self.linear_feat(features))
        return self.linear(h) + (h * torch.cat(embedded, dim=1)).sum(1, keepdim=True)
