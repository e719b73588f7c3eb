"""Networks that turn pictures into feature vectors."""

import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.data.cache.cache import digest_of
from common.distributed.world import World
from common.errors import Refusal
from common.extras import import_extra
from common.foreign.pretrained import OFFICIAL_FILES, find_weights, load_pretrained
from common.foreign.weights import read_weights
from common.pictures.channels import as_colour
from common.pictures.scores.settings import resolve_extractor

_LIBRARIES = {
    "inception": ("torch_fidelity.feature_extractor_inceptionv3", "fid"),
    "torchvision-inception": ("torchvision.models", "fid"),
    "dinov2": ("transformers", "features"),
    "resnet50": ("transformers", "features"),
}
_USUAL_SIZES = {"inception": 299, "torchvision-inception": 299, "dinov2": 224, "resnet50": 224}
_PIXEL_SIZES = (8, 32)
_MODEL_TYPES = {"dinov2": ("dinov2", "dinov2_with_registers"), "resnet50": ("resnet",)}


@dataclass(frozen=True)
class ExtractorChoice:
    """`section` is where these were set, for messages."""

    name: str
    weights: str | None
    size: int | None
    section: str

    @property
    def resolved_name(self) -> str:
        return resolve_extractor(self.name, self.weights)

    def find_weights(self) -> Path | None:
        """Refuses whatever would keep the extractor from loading."""
        name = self.resolved_name
        fixed = name in OFFICIAL_FILES and self.size not in (None, _USUAL_SIZES[name])
        low, high = {"pixels": (1, _PIXEL_SIZES[1]), "dinov2": (14, 1024)}.get(name, (32, 1024))
        if fixed or not low <= (self.size or low) <= high:
            allowed = "299" if fixed else f"{low} to {high}"
            raise Refusal(f"{self.section}.size is {self.size}.", f"{name} takes {allowed}.")
        if name == "pixels":
            return None
        import_extra(*_LIBRARIES[name], f"The extractor {name}")
        return find_weights(name, self.weights, f"{self.section}.weights")


@dataclass(frozen=True)
class Extractor:
    """A row holds `dimensions` features, then class logits if the network has any."""

    method: dict[str, Any]
    dimensions: int
    has_logits: bool
    device: torch.device
    network: Callable[[Tensor], Tensor]

    def __call__(self, pixels: Tensor) -> np.ndarray:
        """From uint8 [N, C, H, W]."""
        with torch.no_grad():
            rows = self.network(as_colour(pixels.to(self.device)).contiguous())
        if not rows.isfinite().all():
            raise Refusal("The extractor's features are not finite.", "Check its weights.")
        return rows.float().cpu().numpy()


def load_extractor(choice: ExtractorChoice, world: World) -> Extractor:
    """Call this on every rank. Rank 0 goes first, so that weights are fetched only once."""
    world.on_main(choice.find_weights)
    return world.together(lambda: _load(choice, world.device))


def _load(choice: ExtractorChoice, device: torch.device) -> Extractor:
    name, weights = choice.resolved_name, choice.find_weights()
    size = choice.size or _USUAL_SIZES.get(name, _PIXEL_SIZES[0])
    if weights is None:
        method = {"extractor": name, "weights_sha256": None, "resizing": f"area to {size}"}
        return Extractor(method, 3 * size**2, False, device, lambda x: _thumbnails(x, size))
    method = {"extractor": name, "weights_sha256": digest_of(weights)}
    try:
        if name in _MODEL_TYPES:
            dimensions, network = _from_transformers(name, weights.parent, size, device)
            method["resizing"] = f"antialiased bicubic to {size}"
            return Extractor(method, dimensions, False, device, network)
        if name == "inception":
            method["resizing"] = f"TensorFlow 1 bilinear to {size}"
            return Extractor(method, 2048, True, device, _tensorflow_inception(weights, device))
        method["resizing"] = f"bilinear with aligned corners to {size}"
        return Extractor(method, 2048, True, device, _torchvision_inception(weights, device))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, OSError) as error:
        raise Refusal(
            f"{weights} does not hold the weights of {name}: {str(error)[:200]}",
            f"Check {choice.section}.weights and {choice.section}.extractor.",
        ) from None


def _thumbnails(pixels: Tensor, size: int) -> Tensor:
    return F.adaptive_avg_pool2d(pixels / 127.5 - 1, size).flatten(1)


def _like_imagenet(pixels: Tensor) -> Tensor:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).to(pixels.device)
    return (pixels / 255 - mean[:, None, None]) / deviation[:, None, None]


def _from_transformers(
    name: str, folder: Path, size: int, device: torch.device
) -> tuple[int, Callable[[Tensor], Tensor]]:
    model = load_pretrained(folder, _MODEL_TYPES[name], device)
    config = model.config

    def network(pixels: Tensor) -> Tensor:
        resized = F.interpolate(
            _like_imagenet(pixels), (size, size), mode="bicubic", antialias=True
        )
        return model(resized).pooler_output.flatten(1)

    return config.hidden_sizes[-1] if name == "resnet50" else config.hidden_size, network


def _tensorflow_inception(weights: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    library = importlib.import_module(_LIBRARIES["inception"][0])
    # torch-fidelity unpickles its file without restriction, so it only gets one that we wrote.
    with tempfile.NamedTemporaryFile() as vetted:
        torch.save(read_weights(weights), vetted.name)
        model = library.FeatureExtractorInceptionV3(
            "inception", ["2048", "logits_unbiased"], vetted.name
        ).to(device)
    return lambda pixels: torch.cat(model(pixels), dim=1)


def _torchvision_inception(weights: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    model = importlib.import_module("torchvision.models").inception_v3(init_weights=False)
    model.load_state_dict(read_weights(weights))
    classifier = model.to(device).eval().fc
    model.fc = nn.Identity()

    def network(pixels: Tensor) -> Tensor:
        resized = F.interpolate(_like_imagenet(pixels), 299, mode="bilinear", align_corners=True)
        features = model(resized)
        return torch.cat([features, classifier(features)], dim=1)

    return network
