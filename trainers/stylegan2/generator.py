"""StyleGAN2's generator, under the original's key names."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.stylegan2.layers import Noise, StyledConv, ToRGB, channels_last
from trainers.stylegan2.mapping import StyleMapping
from trainers.stylegan2.network_settings import GeneratorSettings, MappingSettings, Shapes
from trainers.stylegan2.resampling import upsample


class StyleGenerator(nn.Module):
    """A mapping to w, and a `synthesis` that reads `rows` copies of it."""

    synthesis: nn.Module
    rows: int

    def __init__(self, settings: MappingSettings, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.latent = settings.latent
        self.mapping = StyleMapping(
            settings.latent,
            shapes.classes,
            settings.w_width,
            settings.mapping_layers,
            shapes.features,
        )

    def forward(
        self,
        z: Tensor,
        labels: Tensor | None = None,
        truncation: float = 1.0,
        features: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`labels` are class numbers or one-hot rows. `options` go to `synthesis`."""
        ws = self.mapping.truncated(self.styles(z, labels, features), truncation)
        return self.synthesis(ws, **options)

    def styles(
        self, z: Tensor, labels: Tensor | None = None, features: Tensor | None = None
    ) -> Tensor:
        """[N, rows, width]. An instance's `features` may also follow each one-hot row."""
        classes = self.shapes.classes
        if classes and labels is None:
            raise TypeError(f"This generator needs labels; it has {classes} classes")
        if classes and labels is not None and labels.ndim == 1:
            labels = F.embedding(labels, torch.eye(classes, device=labels.device))
        if features is not None:
            labels = (
                torch.cat([labels, features], 1) if classes and labels is not None else features
            )
        if self.shapes.features and (labels is None or labels.shape[-1] <= classes):
            raise TypeError("This generator needs the features of an instance")
        return self.mapping(z, labels)[:, None].expand(-1, self.rows, -1)


class Generator(StyleGenerator):
    def __init__(self, settings: GeneratorSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.synthesis = Synthesis(settings, shapes)
        self.rows = 2 * len(shapes.sides)


class Synthesis(nn.Module):
    def __init__(self, settings: GeneratorSettings, shapes: Shapes) -> None:
        super().__init__()
        self.blocks = [Block(settings, shapes, side) for side in shapes.sides]
        for side, block in zip(shapes.sides, self.blocks, strict=True):
            self.add_module(f"b{side}", block)

    def forward(self, ws: Tensor, noise: Noise | None = None) -> Tensor:
        """Noise is random in training, and otherwise the stored one."""
        noise = noise or ("random" if self.training else "const")
        rows = ws.unbind(1)
        first, *later = self.blocks
        x, image = first(first.const.expand(ws.shape[0], -1, -1, -1), rows[:2], noise)
        for n, block in enumerate(later):
            x, detail = block(x, rows[2 * n + 1 : 2 * n + 4], noise)
            image = detail + upsample(image)
        return image


class Block(nn.Module):
    def __init__(self, settings: GeneratorSettings, shapes: Shapes, side: int) -> None:
        super().__init__()
        width, w_width, clamp = settings.width(side), settings.w_width, settings.clamp
        self.dtype, size = settings.dtype(side, shapes), shapes.size_at(side)
        self.conv0 = None
        if side == 4:
            self.const = nn.Parameter(torch.randn(width, *size))
        else:
            self.conv0 = StyledConv(settings.width(side // 2), width, w_width, size, clamp, up=True)
        self.conv1 = StyledConv(width, width, w_width, size, clamp, up=False)
        self.torgb = ToRGB(width, shapes.channels, w_width, clamp)

    def forward(self, x: Tensor, rows: Sequence[Tensor], noise: Noise) -> tuple[Tensor, Tensor]:
        x = channels_last(x, self.dtype)
        if self.conv0:
            x = self.conv0(x, rows[0], noise)
        x = self.conv1(x, rows[-2], noise)
        return x, self.torgb(x, rows[-1])
