"""Labelled pictures as training reads them."""

import logging
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from common.data import cache
from common.data.dataset import Dataset
from common.data.staging import stage, staged_path
from common.distributed.world import World
from common.errors import Failure, Refusal
from common.pictures.data import bundled_pictures
from common.pictures.data.balance import Drawing
from common.pictures.data.decoding import Unreadable, decode
from common.pictures.data.inventory import PIXELS, Inventory, take_inventory
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.opening import open_source
from common.text import some_of

log = logging.getLogger("anyrank")


class PictureBatch(NamedTuple):
    pixels: Tensor
    labels: Tensor
    # What a model is conditioned on besides the class, if anything.
    features: Tensor | None = None

    @property
    def images(self) -> Tensor:
        """The uint8 pixels as floats in [-1, 1]."""
        return self.pixels / 127.5 - 1


class Pixels(Protocol):
    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class DecodedOnDemand:
    """Stands in for the cache's array."""

    def __init__(self, settings: PictureSettings, inventory: Inventory) -> None:
        self.source = open_source(Path(str(settings.path)), settings)
        self.channels = inventory.survey.channels
        self.readable = np.delete(np.arange(len(self.source)), list(inventory.survey.unreadable))
        if len(self.readable) != inventory.count:
            raise _differs_between_nodes(settings)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return np.stack([self._decode(index) for index in self.readable[indices].tolist()])

    def _decode(self, index: int) -> np.ndarray:
        try:
            return decode(self.source.read(index), self.source.settings, self.channels).pixels
        except (Unreadable, OSError) as error:
            raise Failure(
                f"{self.source.name(index)} in {self.source.path} is no longer readable: {error}.",
                "Restore it, then resume.",
            ) from None


class Pictures(Dataset):
    """`pixels` is uint8 [N, C, H, W]. Without classes, every label is 0."""

    unit = "pictures"

    def __init__(self, pixels: Pixels, inventory: Inventory, settings: PictureSettings) -> None:
        self.pixels = pixels
        self.inventory = inventory
        self.settings = settings
        self.labels = inventory.labels.numbers
        self.class_names = inventory.labels.names
        self.origin = settings.path or bundled_pictures.ORIGIN
        # If set, this decides which pictures are read, in place of shuffled epochs.
        self.drawing: Drawing | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> PictureBatch:
        return self.batch(self.drawing.draw(len(indices), rng) if self.drawing else indices, rng)

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> PictureBatch:
        pixels = self.take(indices)
        if self.settings.mirror:
            flipped = rng.random(len(indices)) < 0.5
            pixels[flipped] = pixels[flipped, ..., ::-1]
        return PictureBatch(torch.from_numpy(pixels), torch.from_numpy(self.labels[indices]))

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(cache.take_rows(self.pixels, indices))

    def subset(self, count: int, seed: int) -> "Pictures":
        """The same ones that StyleGAN2-ADA's `subset` keeps."""
        if count > len(self):
            raise Refusal(
                f"subset is {count:,}, but {self.origin} has only {len(self):,} pictures.",
                "Lower it, or leave it out.",
            )
        order = np.random.RandomState(seed % 2**32).permutation(len(self))
        return Subset(self, np.sort(order[:count]))

    @property
    def whole(self) -> "Pictures":
        """All the pictures, of which these may be a subset."""
        return self

    @property
    def pixel_identity(self) -> list[object]:
        """Equal for two sets only if their pixels are."""
        survey = self.inventory.survey
        return [survey.contents, survey.channels, self.settings.appearance]

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "count": len(self),
            "channels": self.inventory.survey.channels,
            "class_count": len(self.class_names),
            "classes": self.class_names,
            "class_sizes": self.inventory.labels.counts.tolist(),
            "bundled": not self.settings.path,
            "fingerprint": self.inventory.fingerprint,
        }

    @property
    def summary(self) -> str:
        kind = "grey" if self.inventory.survey.channels == 1 else "colour"
        side, classes = self.settings.resolution, len(self.class_names) or "no"
        return f"{self.origin}: {len(self):,} {kind} pictures at {side} px, {classes} classes"

    @property
    def details(self) -> dict[str, str]:
        return self.inventory.describe() if self.settings.path else {}


class Subset(Pictures):
    def __init__(self, whole: Pictures, kept: np.ndarray) -> None:
        super().__init__(whole.pixels, whole.inventory, whole.settings)
        self.origin = whole.origin
        self._whole = whole
        self._kept = kept
        self.labels = whole.labels[kept]

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._whole.take(self._kept[indices])

    @property
    def whole(self) -> Pictures:
        return self._whole

    @property
    def pixel_identity(self) -> list[object]:
        return [*super().pixel_identity, cache.digest_of_array(self._kept)]

    @property
    def summary(self) -> str:
        return f"{self._whole.summary}; training on {len(self):,} of them"


def open_pictures(settings: PictureSettings, world: World) -> Pictures:
    """Call this on every rank. Rank 0 decodes, and so does each node that cannot see its cache."""
    if not settings.path:
        return Pictures(*bundled_pictures.load(settings), settings)
    inventory, name = world.on_main(lambda: _prepare(settings))
    for warning in inventory.warnings:
        log.warning("%s", warning)
    if skipped := [name for name, _ in inventory.unreadable]:
        log.warning("Left out %d unreadable file(s): %s.", len(skipped), some_of(skipped))
    if not settings.cache:
        on_demand = world.together(lambda: DecodedOnDemand(settings, inventory))
        return Pictures(on_demand, inventory, settings)
    cached = cache.cache_root() / "pictures" / name
    local = world.together(
        lambda: staged_path(name, settings.stage_to) if settings.stage_to else cached
    )

    def provide() -> None:
        if not (local.exists() or cached.exists()) and _prepare(settings)[1] != name:
            raise _differs_between_nodes(settings)
        stage(cached, local)

    world.on_each_node(provide)
    pixels = world.together(lambda: _mapped(local if local.exists() else cached))
    return Pictures(pixels, inventory, settings)


def _mapped(folder: Path) -> np.ndarray:
    with cache.reading(folder):
        return np.load(folder / PIXELS, mmap_mode="r")


def _prepare(settings: PictureSettings) -> tuple[Inventory, str]:
    source = open_source(Path(str(settings.path)), settings)
    if not (settings.cache or source.reads_in_any_order):
        raise Refusal(
            f"{source.path} can only be read from front to back, so it needs the cache.",
            "Leave data.cache on, or store the pictures as .npy, HDF5 or zip.",
        )
    inventory, folder = take_inventory(source)
    skip = settings.skip_unreadable
    inventory.require_readable(source.path, skip, "--set data.skip_unreadable=true")
    return inventory, folder.name


def _differs_between_nodes(settings: PictureSettings) -> Refusal:
    return Refusal(f"{settings.path} differs between the nodes.", "Give every node the same files.")
