"""FastGAN's generator, under the original's key names."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import spectral_norm

from common.nn.batch_norm import BatchStatistics
from trainers.projected_gan.settings import GeneratorSettings
from trainers.stylegan2.layers import normalized
from trainers.stylegan2.network_settings import Shapes

# Gives unit-normal planes of [N, 1, H, W] for a feature map.
Planes = Callable[[Tensor], Tensor]

_GATED_SIDES = (64, 128, 256, 512)


def conv(inputs: int, outputs: int, size: int, bias: bool = False, **options: int) -> nn.Module:
    return spectral_norm(nn.Conv2d(inputs, outputs, size, bias=bias, **options))  # type: ignore[arg-type]


def fresh_planes(x: Tensor) -> Tensor:
    return torch.randn(x.shape[0], 1, *x.shape[2:], device=x.device)


class Generator(nn.Module):
    def __init__(self, settings: GeneratorSettings, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.latent = settings.latent
        self.synthesis = Synthesis(settings, shapes)

    def forward(
        self, z: Tensor, labels: Tensor | None = None, planes: Planes = fresh_planes
    ) -> Tensor:
        """`labels` are class numbers, or rows of weights for the classes."""
        if self.shapes.classes and labels is None:
            raise TypeError(f"This generator needs labels; it has {self.shapes.classes} classes")
        return self.synthesis(z, labels, planes)


class Synthesis(nn.Module):
    def __init__(self, settings: GeneratorSettings, shapes: Shapes) -> None:
        super().__init__()
        width, self.sides = settings.width_at, shapes.sides[1:]
        self.embed = nn.Embedding(shapes.classes, settings.latent) if shapes.classes else None
        stem = spectral_norm(nn.ConvTranspose2d(settings.latent, 2 * width(4), 4, bias=False))
        self.init = nn.ModuleDict(
            {"init": nn.Sequential(stem, nn.BatchNorm2d(2 * width(4)), nn.GLU(1))}
        )
        block = ConditionalBlock if shapes.classes else Block
        for side in self.sides:
            self.add_module(f"feat_{side}", block(width(side // 2), width(side), settings))
            if side in _GATED_SIDES:
                self.add_module(f"se_{side}", Gate(width(side // 16), width(side)))
        self.to_big = conv(width(shapes.resolution), shapes.channels, 3, bias=True, padding=1)

    def forward(self, z: Tensor, labels: Tensor | None, planes: Planes) -> Tensor:
        embedding = embedded(self.embed, labels)
        x = self.init["init"](normalized(z)[..., None, None])
        maps = {4: x.contiguous(memory_format=torch.channels_last)}
        for side in self.sides:
            x = F.interpolate(maps[side // 2], scale_factor=2)
            x = self.get_submodule(f"feat_{side}")(x, embedding, planes)
            is_gated = side in _GATED_SIDES
            maps[side] = x * self.get_submodule(f"se_{side}")(maps[side // 16]) if is_gated else x
        return self.to_big(maps[self.sides[-1]])


class Noise(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, planes: Planes) -> Tensor:
        return x + (self.weight * planes(x)).to(x.dtype)


class Block(nn.ModuleList):
    """Place 0 is where the original doubles the resolution."""

    def __init__(self, inputs: int, outputs: int, settings: GeneratorSettings) -> None:
        super().__init__([nn.Identity()])
        for source in [inputs] if settings.lite else [inputs, outputs]:
            self.append(conv(source, 2 * outputs, 3, padding=1))
            self.extend([] if settings.lite else [Noise()])
            self.extend([nn.BatchNorm2d(2 * outputs), nn.GLU(1)])

    def forward(self, x: Tensor, _embedding: Tensor | None, planes: Planes) -> Tensor:
        for layer in self:
            x = layer(x, planes) if isinstance(layer, Noise) else layer(x)
        return x


class ConditionalNorm(BatchStatistics):
    def __init__(self, channels: int, embedding: int) -> None:
        super().__init__(channels)
        self.gain = spectral_norm(nn.Linear(embedding, channels))
        self.bias = spectral_norm(nn.Linear(embedding, channels))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        gain, bias = 1 + self.gain(embedding), self.bias(embedding)
        return torch.addcmul(bias[..., None, None], self.normalize(x), gain[..., None, None])


class ConditionalBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, settings: GeneratorSettings) -> None:
        super().__init__()
        self.endings = [""] if settings.lite else ["1", "2"]
        self.noise = None if settings.lite else Noise()
        for ending, source in zip(self.endings, (inputs, outputs), strict=False):
            self.add_module(f"conv{ending}", conv(source, 2 * outputs, 3, padding=1))
            self.add_module(f"bn{ending}", ConditionalNorm(2 * outputs, settings.latent))

    def forward(self, x: Tensor, embedding: Tensor, planes: Planes) -> Tensor:
        for ending in self.endings:
            x = self.get_submodule(f"conv{ending}")(x)
            x = self.noise(x, planes) if self.noise else x
            x = F.glu(self.get_submodule(f"bn{ending}")(x, embedding), 1)
        return x


class Gate(nn.Module):
    """Skip-layer excitation: a coarse map decides how much of each fine channel passes."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        layers = conv(inputs, outputs, 4), nn.SiLU(), conv(outputs, outputs, 1), nn.Sigmoid()
        self.main = nn.Sequential(nn.Identity(), *layers)

    def forward(self, coarse: Tensor) -> Tensor:
        return self.main(F.avg_pool2d(coarse, coarse.shape[-1] // 4))


def embedded(table: nn.Embedding | None, labels: Tensor | None) -> Tensor | None:
    if table is None or labels is None:
        return None
    return labels @ table.weight if labels.is_floating_point() else table(labels)
