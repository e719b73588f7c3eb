"""How different two pictures look to a pretrained network, in the manner of LPIPS."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.cache.cache import digest_of
from common.errors import Refusal
from common.foreign.weights import read_weights
from common.nn.backbones import find_backbone, load_backbone, make_backbone
from common.pictures.channels import as_colour
from common.settings.schema import PATH, PATH_OR_WORD, Section
from common.step.seeds import seeded

_LARGEST, _SMALLEST = 256, 32


class PerceptualSettings(Section):
    network: Literal["vgg16", "resnet18", "resnet50", "random"] = "vgg16"
    """Compares pictures, for projection and path length. random is a tiny one for tests."""
    weights: Annotated[str | None, PATH_OR_WORD] = None
    """A file, folder or Hugging Face name, in place of its usual weights."""
    lpips: Annotated[str | None, PATH] = None
    """LPIPS's file vgg.pth, which weights VGG16's channels. Without it, each counts the same."""

    def find_weights(self) -> Path | None:
        return find_backbone(self.network, self.weights, "perceptual.weights")


class PerceptualDistance:
    def __init__(self, settings: PerceptualSettings, device: torch.device) -> None:
        with seeded(torch.device("cpu"), "perceptual"):
            network = make_backbone(settings.network)
        if path := settings.find_weights():
            load_backbone(network, path, "perceptual.weights")
        self.network = network.to(device)
        self.name = "lpips" if settings.lpips else settings.network
        self.method: dict[str, Any] = {
            "network": self.name,
            "weights_sha256": path and digest_of(path),
        }
        self._roots = [
            weight.sqrt().to(device) for weight in _channel_weights(settings, network.widths)
        ]

    def embed(self, images: Tensor) -> Tensor:
        """[N, length] for pictures in [-1, 1]. The distance is the squared one between two rows."""
        images, (height, width) = as_colour(images.float()), images.shape[2:]
        if (factor := max(height, width) // _LARGEST) > 1:
            images = F.avg_pool2d(images, factor)
        elif min(height, width) < _SMALLEST:
            images = F.interpolate(images, scale_factor=-(-_SMALLEST // min(height, width)))
        rows = []
        for x, root in zip(self.network(images), self._roots, strict=True):
            unit = x * (x.square().sum(1, keepdim=True) + 1e-10).rsqrt()
            rows.append((unit * root / x[0, 0].numel() ** 0.5).flatten(1))
        return torch.cat(rows, 1)


def _channel_weights(settings: PerceptualSettings, widths: tuple[int, ...]) -> list[Tensor]:
    shapes = [(1, width, 1, 1) for width in widths]
    if not settings.lpips:
        return list(map(torch.ones, shapes))
    stored = read_weights(Path(settings.lpips))
    found = [stored.get(f"lin{n}.model.1.weight", torch.empty(0)) for n in range(len(widths))]
    if settings.network != "vgg16" or [weight.shape for weight in found] != shapes:
        raise Refusal(
            f"{settings.lpips} does not weight the channels of {settings.network}.",
            "Name weights/v0.1/vgg.pth of the lpips package, with perceptual.network=vgg16.",
        )
    return found
