"""Frozen picture networks that give their maps at several depths, under timm's key names."""

import itertools
import re
from abc import abstractmethod
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import Refusal
from common.foreign.pretrained import find_on_hub
from common.foreign.weights import read_weights
from common.nn.constants import constant

BackboneName = Literal["efficientnet_lite0", "resnet18", "resnet50", "vgg16", "random"]

ON_THE_HUB = {
    "efficientnet_lite0": "timm/tf_efficientnet_lite0.in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "microsoft/resnet-50",
    "vgg16": "timm/vgg16.tv_in1k",
}
# Each stage's blocks, kernel, stride and width.
_LITE0 = ((1, 3, 1, 16), (2, 3, 2, 24), (2, 5, 2, 40), (3, 3, 2, 80))
_LITE0_LATER = ((3, 5, 1, 112), (4, 5, 2, 192), (1, 3, 1, 320))
_LITE0_TAPS = (1, 2, 4, 6)
_VGG16 = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))
# Where transformers' ResNet has a convolution or its norm.
_TRANSFORMERS_KEY = re.compile(
    r"(?:resnet\.)?(?:embedder\.embedder|encoder\.stages\.(\d)\.layers\.(\d+)\."
    r"(?:shortcut|layer\.(\d)))\.(convolution|normalization)\.(\w+)"
)


class Backbone(nn.Module):
    """Takes colour pictures in [-1, 1]. `widths` are those of its maps, finest first."""

    widths: tuple[int, ...]

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]: ...


def make_backbone(name: BackboneName) -> Backbone:
    """With random weights, which for `random` are all that it has."""
    network: Backbone
    if name == "efficientnet_lite0":
        network = EfficientNetLite0()
    elif name == "vgg16":
        network = VGG16()
    else:
        depths = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3), "random": (1, 1, 1, 1)}[name]
        network = ResNet(depths, 4 if name == "random" else 64, bottleneck=name == "resnet50")
    return network.requires_grad_(False)


def find_backbone(name: BackboneName, weights: str | None, setting: str) -> Path | None:
    """`weights` is a file, a folder or a name on Hugging Face. It is fetched if need be."""
    if weights and Path(weights).is_file():
        return Path(weights)
    return find_on_hub(weights or ON_THE_HUB[name], setting) if name != "random" else None


def load_backbone(network: Backbone, path: Path, setting: str) -> None:
    stored = {_timm_key(key): tensor for key, tensor in read_weights(path).items()}
    ours = network.state_dict()
    if misfits := [k for k, t in ours.items() if k not in stored or stored[k].shape != t.shape]:
        raise Refusal(
            f"{path} does not hold this network's weights: {misfits[0]} is missing or differs.",
            f"Check {setting}, and the network's name.",
        )
    network.load_state_dict({key: stored[key] for key in ours})


class FrozenNorm(nn.Module):
    """Batch norm in eval mode, whatever mode the network is put in."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.running_mean = nn.Buffer(torch.zeros(channels))
        self.running_var = nn.Buffer(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class SameConv(nn.Conv2d):
    """With TensorFlow's padding, whose odd pixel is at the end."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__(
            inputs, outputs, size, stride, size // 2 * (stride == 1), groups=groups, bias=False
        )

    def forward(self, x: Tensor) -> Tensor:
        size, stride = self.kernel_size[0], self.stride[0]
        if stride > 1:
            totals = (max(size - (side % stride or stride), 0) for side in x.shape[:1:-1])
            x = F.pad(x, [part for total in totals for part in (total // 2, total - total // 2)])
        return super().forward(x)


class SeparableBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = SameConv(inputs, inputs, size, 1, inputs), FrozenNorm(inputs, 1e-3)
        self.conv_pw, self.bn2 = SameConv(inputs, outputs, 1), FrozenNorm(outputs, 1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pw(F.relu6(self.bn1(self.conv_dw(x)))))


class InvertedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        wide = 6 * inputs
        self.adds = inputs == outputs
        self.conv_pw, self.bn1 = SameConv(inputs, wide, 1), FrozenNorm(wide, 1e-3)
        self.conv_dw, self.bn2 = SameConv(wide, wide, size, stride, wide), FrozenNorm(wide, 1e-3)
        self.conv_pwl, self.bn3 = SameConv(wide, outputs, 1), FrozenNorm(outputs, 1e-3)

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu6(self.bn2(self.conv_dw(F.relu6(self.bn1(self.conv_pw(x))))))
        h = self.bn3(self.conv_pwl(h))
        return x + h if self.adds else h


class EfficientNetLite0(Backbone):
    def __init__(self) -> None:
        super().__init__()
        stages = (*_LITE0, *_LITE0_LATER)
        self.widths = tuple(stages[tap][3] for tap in _LITE0_TAPS)
        self.conv_stem, self.bn1 = SameConv(3, 32, 3, 2), FrozenNorm(32, 1e-3)
        self.blocks = nn.ModuleList([nn.Sequential(SeparableBlock(32, 16, 3))])
        for (*_, inputs), (count, size, stride, width) in itertools.pairwise(stages):
            later = (InvertedBlock(width, width, size, 1) for _ in range(count - 1))
            self.blocks.append(nn.Sequential(InvertedBlock(inputs, width, size, stride), *later))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [F.relu6(self.bn1(self.conv_stem(images)))]
        for stage in self.blocks:
            maps.append(stage(maps[-1]))
        return [maps[tap + 1] for tap in _LITE0_TAPS]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        narrow = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        plain = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.layers: list[tuple[nn.Module, nn.Module]] = []
        for n, (source, outputs, size, step) in enumerate(narrow if bottleneck else plain, 1):
            self.layers.append((_conv(source, outputs, size, step), FrozenNorm(outputs)))
            self.add_module(f"conv{n}", self.layers[-1][0])
            self.add_module(f"bn{n}", self.layers[-1][1])
        self.outputs = outputs
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.extend([_conv(inputs, outputs, 1, stride), FrozenNorm(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for n, (conv, norm) in enumerate(self.layers):
            h = norm(conv(h.relu() if n else h))
        return (h + self.downsample(x)).relu()


class ResNet(Backbone):
    """Its first map is the stem's."""

    def __init__(self, depths: tuple[int, ...], width: int, bottleneck: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, width, 7, 2), FrozenNorm(width)
        self.widths, self.stages = (width,), [nn.Sequential() for _ in depths]
        for n, (stage, depth) in enumerate(zip(self.stages, depths, strict=True)):
            inputs = self.widths[-1]
            for stride in [2 if n else 1] + [1] * (depth - 1):
                stage.append(block := ResidualBlock(inputs, width << n, stride, bottleneck))
                inputs = block.outputs
            self.widths += (inputs,)
            self.add_module(f"layer{n + 1}", stage)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.bn1(self.conv1(_like_imagenet(images))).relu()]
        for n, stage in enumerate(self.stages):
            maps.append(stage(maps[-1] if n else F.max_pool2d(maps[-1], 3, 2, 1)))
        return maps


class VGG16(Backbone):
    """The last map before each pooling, as LPIPS takes them."""

    def __init__(self) -> None:
        super().__init__()
        self.widths, self.features, inputs = tuple(w for _, w in _VGG16), nn.Sequential(), 3
        for count, width in _VGG16:
            for source in [inputs] + [width] * (count - 1):
                self.features.extend([nn.Conv2d(source, width, 3, padding=1), nn.ReLU()])
            self.features.append(nn.MaxPool2d(2))
            inputs = width

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = _like_imagenet(images), []
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                maps.append(x)
            x = layer(x) if len(maps) < len(self.widths) else x
        return maps


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return conv


def _like_imagenet(images: Tensor) -> Tensor:
    mean, deviation = _imagenet_statistics(images.device)
    return ((images + 1) / 2 - mean) / deviation


@constant
def _imagenet_statistics(device: torch.device) -> Tensor:
    statistics = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return statistics[..., None, None].to(device, non_blocking=True)


def _timm_key(key: str) -> str:
    if not (found := _TRANSFORMERS_KEY.fullmatch(key)):
        return key
    stage, block, layer, kind, name = found.groups()
    word, place = ("conv", 0) if kind == "convolution" else ("bn", 1)
    if stage is None:
        return f"{word}1.{name}"
    own = f"downsample.{place}" if layer is None else f"{word}{int(layer) + 1}"
    return f"layer{int(stage) + 1}.{block}.{own}.{name}"
