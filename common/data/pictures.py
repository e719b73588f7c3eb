"""Labelled pictures: the user's own, or the bundled set."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.data import picture_cache
from common.data.dataset import Dataset
from common.data.decoding import fit
from common.data.picture_cache import Survey
from common.data.picture_settings import PictureSettings
from common.data.staging import stage, staged_path
from common.distributed.world import World
from common.errors import Refusal

_BUNDLED = Path(__file__).parent / "bundled" / "fashion-mnist-5k.npz"
_BUNDLED_CLASSES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
]


class PictureBatch(NamedTuple):
    pixels: Tensor
    labels: Tensor

    @property
    def images(self) -> Tensor:
        """The uint8 pixels as floats in [-1, 1]."""
        return self.pixels / 127.5 - 1


class Pictures(Dataset):
    """`pixels` is uint8 [N, C, H, W]. Without classes, every label is 0."""

    unit = "pictures"

    def __init__(
        self, pixels: np.ndarray, labels: np.ndarray, survey: Survey, origin: str, mirror: bool
    ) -> None:
        self.pixels = pixels
        self.labels = labels
        self.survey = survey
        self.origin = origin
        self.mirror = mirror

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> PictureBatch:
        pixels = np.array(self.pixels[indices])
        if self.mirror:
            flipped = rng.random(len(indices)) < 0.5
            pixels[flipped] = pixels[flipped, ..., ::-1]
        return PictureBatch(torch.from_numpy(pixels), torch.from_numpy(self.labels[indices]))

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "count": len(self),
            "channels": self.pixels.shape[1],
            "classes": self.survey.class_names,
            "fingerprint": self.survey.fingerprint,
        }

    @property
    def summary(self) -> str:
        _, channels, side, _ = self.pixels.shape
        kind, classes = "grey" if channels == 1 else "colour", len(self.survey.class_names) or "no"
        return f"{self.origin}: {len(self):,} {kind} pictures at {side} px, {classes} classes"


def open_pictures(settings: PictureSettings, world: World) -> Pictures:
    if not settings.path:
        return _bundled(settings)
    source = Path(settings.path)
    name = world.on_main(lambda: picture_cache.prepare(source, settings).name)
    cached = picture_cache.cache_root() / "pictures" / name
    local = world.together(
        lambda: staged_path(name, settings.stage_to) if settings.stage_to else cached
    )

    def provide() -> None:
        # Nodes that do not share rank 0's cache build their own.
        if (
            not (local.exists() or cached.exists())
            and picture_cache.prepare(source, settings) != cached
        ):
            raise Refusal(f"{source} differs between the nodes.", "Give every node the same files.")
        stage(cached, local)

    world.on_each_node(provide)
    return _load(local if local.exists() else cached, settings)


def _load(folder: Path, settings: PictureSettings) -> Pictures:
    try:
        survey = Survey.model_validate_json((folder / "survey.json").read_bytes())
        pixels, labels = (
            np.load(folder / "images.npy", mmap_mode="r"),
            np.load(folder / "labels.npy"),
        )
    except (OSError, ValueError, EOFError) as error:
        raise Refusal(
            f"The decoded pictures in {folder} cannot be read: {error}",
            "Delete that folder, and they will be decoded again.",
        ) from None
    return Pictures(pixels, labels, survey, str(settings.path), settings.mirror)


def _bundled(settings: PictureSettings) -> Pictures:
    with np.load(_BUNDLED) as arrays:
        images, labels = arrays["images"], arrays["labels"].astype(np.int64)
    fingerprint = hashlib.sha256(images.tobytes() + labels.astype("<i8").tobytes()).hexdigest()
    pixels = np.pad(images, ((0, 0), (2, 2), (2, 2)))[:, None]
    if settings.resolution != pixels.shape[-1]:
        pixels = np.stack([fit(Image.fromarray(p[0]), settings.resolution, 1) for p in pixels])
    if settings.channels == 3:
        pixels = pixels.repeat(3, axis=1)
    survey = Survey(fingerprint=fingerprint, all_grey=True, class_names=_BUNDLED_CLASSES)
    return Pictures(pixels, labels, survey, "bundled Fashion-MNIST", settings.mirror)
