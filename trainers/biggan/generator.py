"""BigGAN's generator. Attribute names follow the published checkpoints."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.batch_norm import BatchNorm, BatchStatistics
from common.nn.spectral import Conv, Embedding, Linear
from trainers.biggan.layers import Attention, Shapes
from trainers.biggan.settings import GeneratorSettings

# Makes a map from a block's condition to one value per channel.
Projection = Callable[[int], nn.Module]


class ConditionalNorm(BatchStatistics):
    def __init__(self, channels: int, project: Projection, settings: GeneratorSettings) -> None:
        super().__init__(channels, settings.norm_eps)
        self.gain = project(channels)
        self.bias = project(channels)
        self.style = settings.norm
        self.groups = channels if settings.norm == "instance" else settings.norm_groups

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        if self.style == "batch":
            x = self.normalize(x)
        elif self.style != "none":
            x = F.group_norm(x, self.groups, eps=self.eps)
        gain, bias = 1 + self.gain(condition), self.bias(condition)
        return torch.addcmul(bias[:, :, None, None], x, gain[:, :, None, None])


class GeneratorBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, project: Projection, settings: GeneratorSettings
    ) -> None:
        super().__init__()
        norm = settings.norm_of_weights
        self.bn1 = ConditionalNorm(inputs, project, settings)
        self.conv1 = Conv(inputs, outputs, 3, norm, resample="up")
        self.bn2 = ConditionalNorm(outputs, project, settings)
        self.conv2 = Conv(outputs, outputs, 3, norm)
        self.conv_sc = Conv(inputs, outputs, 1, norm)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(self.bn1(x, condition).relu_())
        h = self.conv2(self.bn2(h, condition).relu_())
        return h.add_(F.interpolate(self.conv_sc(x), scale_factor=2))


class DeepGeneratorBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, project: Projection, settings: GeneratorSettings, up: bool
    ) -> None:
        super().__init__()
        norm, middle = settings.norm_of_weights, inputs // 4
        self.outputs = outputs
        self.up = up
        self.conv1 = Conv(inputs, middle, 1, norm)
        self.conv2 = Conv(middle, middle, 3, norm, resample="up" if up else None)
        self.conv3 = Conv(middle, middle, 3, norm)
        self.conv4 = Conv(middle, outputs, 1, norm)
        self.bn1, self.bn2, self.bn3, self.bn4 = (
            ConditionalNorm(width, project, settings) for width in (inputs, middle, middle, middle)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(self.bn1(x, condition).relu_())
        h = self.conv2(self.bn2(h, condition).relu_())
        h = self.conv3(self.bn3(h, condition).relu_())
        h = self.conv4(self.bn4(h, condition).relu_())
        x = x[:, : self.outputs]
        return h.add_(F.interpolate(x, scale_factor=2) if self.up else x)


class Generator(nn.Module):
    def __init__(self, settings: GeneratorSettings, shapes: Shapes) -> None:
        super().__init__()
        norm, widths = settings.norm_of_weights, settings.widths(shapes.resolution)
        self.shapes = shapes
        self.is_deep = settings.architecture == "deep"
        self.chunks = len(widths) if settings.hierarchical and not self.is_deep else 1
        chunk = settings.latent // self.chunks
        self.latent = chunk * self.chunks

        condition = chunk if settings.hierarchical or self.is_deep else 0
        self.shared: nn.Module | None = None
        self.shared_feat: nn.Module | None = None
        if shapes.classes and settings.shared_embedding:
            self.shared = Embedding(shapes.classes, settings.embedding, None)
            condition += settings.embedding
        if shapes.features:
            width = shapes.feature_embedding
            self.shared_feat = Linear(shapes.features, width, norm) if width else nn.Identity()
            condition += width or shapes.features

        def project(channels: int) -> nn.Module:
            if settings.shared_embedding:
                return Linear(condition, channels, norm, bias=False)
            return Embedding(shapes.classes, channels, None)

        self.linear = Linear(condition if self.is_deep else chunk, widths[0] * 16, norm)
        self.blocks = nn.ModuleList()
        tags = settings.block_tags(shapes.resolution)
        for (inputs, outputs), tag in zip(itertools.pairwise(widths), tags, strict=True):
            stage = nn.ModuleList()
            if self.is_deep:
                first = DeepGeneratorBlock(inputs, inputs, project, settings, up=False)
                self.blocks.append(nn.ModuleList([first]))
                stage.append(DeepGeneratorBlock(inputs, outputs, project, settings, up=True))
            else:
                stage.append(GeneratorBlock(inputs, outputs, project, settings))
            if tag in settings.attention:
                stage.append(Attention(outputs, norm))
            self.blocks.append(stage)
        self.output_layer = nn.Sequential(
            BatchNorm(widths[-1]),
            nn.ReLU(inplace=True),
            Conv(widths[-1], shapes.channels, 3, norm),
        )

    def forward(self, z: Tensor, labels: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Pictures in [-1, 1]. `labels` are class numbers, or rows of weights for the classes."""
        if (self.shapes.classes and labels is None) or (self.shapes.features and features is None):
            raise TypeError(f"This generator needs labels or features that suit {self.shapes}")
        embedded = [self.shared(labels)] if self.shared else []
        if self.shared_feat:
            embedded.append(self.shared_feat(features))
        stem, *chunks = z.chunk(self.chunks, dim=1)
        if self.is_deep:
            embedded = [stem := torch.cat([*embedded, z], dim=1)]
        x = self.linear(stem).unflatten(1, (-1, 4, 4)).contiguous(memory_format=torch.channels_last)
        for index, stage in enumerate(self.blocks):
            parts = embedded + chunks[index : index + 1]
            condition = torch.cat(parts, dim=1) if parts else labels
            for layer in stage.children():
                x = layer(x, condition)
        return torch.tanh(self.output_layer(x))
