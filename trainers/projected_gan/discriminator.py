"""Frozen features, mixed at random, and a small discriminator for each of their four scales."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.backbones import find_backbone, load_backbone, make_backbone
from common.nn.constants import constant
from trainers.projected_gan.generator import conv, embedded
from trainers.projected_gan.settings import DiscriminatorSettings, FeatureSettings

SCALES = 4
_CLASS_EMBEDDING, _CLASS_MAP = 128, 64


class Projector(nn.Module):
    """Nothing in it trains, but gradients pass through."""

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__()
        self.size = settings.size
        self.pretrained = make_backbone(settings.network)
        self.scratch = Mixing(self.pretrained.widths[-SCALES:], settings.mixing)
        self.requires_grad_(False)

    def load_pretrained(self, settings: FeatureSettings) -> None:
        if path := find_backbone(settings.network, settings.weights, "features.weights"):
            load_backbone(self.pretrained, path, "features.weights")

    def forward(self, images: Tensor) -> list[Tensor]:
        """Before the mixing."""
        if images.shape[-1] < self.size:
            images = enlarged(images, self.size, align_corners=False)
        images = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        return self.pretrained(images)[-SCALES:]


class Mixing(nn.Module):
    """Across each map's channels, then from the coarse maps into the fine."""

    def __init__(self, inputs: Sequence[int], finest: int) -> None:
        super().__init__()
        self.widths = [finest << max(n - 1, 0) for n in range(SCALES)]
        for n, (source, width) in enumerate(zip(inputs, self.widths, strict=True)):
            self.add_module(f"layer{n}_ccm", nn.Conv2d(source, finest << n, 1))
            across = nn.ModuleDict({"out_conv": nn.Conv2d(finest << n, width, 1)})
            self.add_module(f"layer{n}_csm", across)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        mixed: list[Tensor] = []
        for n in reversed(range(SCALES)):
            x = self.get_submodule(f"layer{n}_ccm")(maps[n])
            # Before the doubling, with which it commutes.
            x = self.get_submodule(f"layer{n}_csm.out_conv")(x + mixed[0] if mixed else x)
            mixed.insert(0, enlarged(x, 2 * x.shape[-1], align_corners=True))
        return mixed


class Discriminator(nn.Module):
    """`side` is that of the pictures which the feature network sees."""

    def __init__(
        self, settings: DiscriminatorSettings, inputs: Sequence[int], classes: int, side: int
    ) -> None:
        super().__init__()
        self.mini_discs = nn.ModuleList(
            ScaleDiscriminator([source, *settings.widths[n:]], settings.separable, classes, side)
            for n, source in enumerate(inputs)
        )

    def forward(self, maps: Sequence[Tensor], labels: Tensor | None = None) -> Tensor:
        """[N, logits]"""
        pairs = zip(self.mini_discs, maps, strict=True)
        return torch.cat([judge(x, labels).flatten(1) for judge, x in pairs], 1)


class ScaleDiscriminator(nn.Module):
    def __init__(self, widths: list[int], separable: bool, classes: int, side: int) -> None:
        super().__init__()
        self.main = nn.Sequential(*(Down(a, b, separable) for a, b in itertools.pairwise(widths)))
        last = conv(widths[-1], _CLASS_MAP if classes else 1, min(4, side // 32))
        self.embed = nn.Embedding(classes, _CLASS_EMBEDDING) if classes else None
        if classes:
            self.cls = last
            projection = nn.Linear(_CLASS_EMBEDDING, _CLASS_MAP)
            self.embed_proj = nn.Sequential(projection, nn.LeakyReLU(0.2))
        else:
            self.main.append(last)

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        if self.embed is None:
            return self.main(x)
        wanted = self.embed_proj(embedded(self.embed, labels))[..., None, None]
        return (self.cls(self.main(x)) * wanted).sum(1) / math.sqrt(_CLASS_MAP)


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int, separable: bool) -> None:
        super().__init__()
        rest = nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, inplace=True)
        if separable:
            depthwise = conv(inputs, inputs, 3, padding=1, groups=inputs)
            pair = OrderedDict(depthwise=depthwise, pointwise=conv(inputs, outputs, 1))
            self.main = nn.Sequential(nn.Sequential(pair), *rest, nn.AvgPool2d(2))
        else:
            self.main = nn.Sequential(conv(inputs, outputs, 4, True, stride=2, padding=1), *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x)


def enlarged(x: Tensor, side: int, align_corners: bool) -> Tensor:
    """Bilinearly, as two matrix products: CUDA has no deterministic gradient for torch's own."""
    matrix = _interpolation(x.shape[-1], side, align_corners, x.device).to(x.dtype)
    rows = matrix @ x.permute(0, 2, 3, 1).flatten(2)
    return (matrix @ rows.unflatten(2, (x.shape[-1], -1))).permute(0, 3, 1, 2)


@constant
def _interpolation(source: int, target: int, align_corners: bool, device: torch.device) -> Tensor:
    spread = F.interpolate(
        torch.eye(source)[None], target, mode="linear", align_corners=align_corners
    )
    return spread[0].T.contiguous().to(device, non_blocking=True)
