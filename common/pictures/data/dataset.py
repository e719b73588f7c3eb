"""Labelled pictures as training reads them."""

import logging
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from common.credentials import without_credentials
from common.data.cache import cache
from common.data.cache.rows import is_sound, take_rows
from common.data.cache.shared_rows import copy_from_main, mapped
from common.data.cache.staging import stage, staged_path
from common.data.dataset import Dataset
from common.data.order import SampleOrder
from common.data.shards.reader import ShardReader
from common.distributed.world import World
from common.errors import Refusal
from common.pictures.data import bundled_pictures
from common.pictures.data.balance import Drawing
from common.pictures.data.inventory import Inventory, take_inventory_jointly
from common.pictures.data.on_demand import DecodedOnDemand
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.shared import SharedSource
from common.text import some_of

_SKIP = "--set data.skip_unreadable=true"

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


class Pictures(Dataset):
    """`pixels` is uint8 [N, C, H, W]. Without classes, every label is 0."""

    unit = "pictures"

    def __init__(
        self,
        pixels: Pixels,
        inventory: Inventory,
        settings: PictureSettings,
        shards: ShardReader | None = None,
        source: PictureSource | None = None,
    ) -> None:
        self.pixels = pixels
        # Rank 0 has it, unless the pictures are the bundled ones.
        self.source_of_names = source
        self.shards = shards
        self.inventory = inventory
        self.settings = settings
        self.labels = inventory.labels.numbers
        self.class_names = inventory.labels.names
        self.origin = without_credentials(settings.path) or bundled_pictures.ORIGIN
        # If set, this decides which pictures are read, in place of shuffled epochs.
        self.drawing: Drawing | None = None
        self._lanes = 1

    def __len__(self) -> int:
        return len(self.labels)

    def order_for(self, lanes: int, own: int) -> SampleOrder:
        """By the shards' blocks even from the cache, which then changes no result."""
        if not self.shards:
            return self.sample_order
        self._lanes, ends = lanes, self.shards.index.ends
        sizes = np.diff(self._places().searchsorted(ends), prepend=0)
        return self.shards.order_for(lanes, own, sizes)

    def _places(self) -> np.ndarray:
        """Of these pictures, in their source."""
        unreadable = list(self.inventory.survey.unreadable)
        return np.delete(np.arange(self.inventory.count + len(unreadable)), unreadable)

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> PictureBatch:
        return self.batch(self.drawing.draw(len(indices), rng) if self.drawing else indices, rng)

    def sample_names(self, indices: np.ndarray, rng: np.random.Generator) -> list[str]:
        drawn = self.drawing.draw(len(indices), rng) if self.drawing else indices
        places = self._places()[self.shown(drawn, rng)].tolist()
        if (source := self.whole.source_of_names) is not None:
            return list(map(source.name, places))
        return [f"picture {place}" for place in places]

    def shown(self, drawn: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The pictures that `batch` gives for these."""
        return drawn

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> PictureBatch:
        pixels = self.take(indices)
        if self.settings.mirror:
            flipped = rng.random(len(indices)) < 0.5
            pixels[flipped] = pixels[flipped, ..., ::-1]
        return PictureBatch(torch.from_numpy(pixels), torch.from_numpy(self.labels[indices]))

    def take(self, indices: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(take_rows(self.pixels, indices))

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
        kind = {1: "grey", 3: "colour", 4: "RGBA"}[self.inventory.survey.channels]
        (height, width), classes = self.settings.height_and_width, len(self.class_names) or "no"
        side = height if height == width else f"{width} x {height}"
        return f"{self.origin}: {len(self):,} {kind} pictures at {side} px, {classes} classes"

    @property
    def details(self) -> dict[str, str]:
        shards = {"Shards": self.shards.describe(self._lanes)} if self.shards else {}
        return self.inventory.describe() | shards if self.settings.path else {}


class Subset(Pictures):
    def __init__(self, whole: Pictures, kept: np.ndarray) -> None:
        super().__init__(whole.pixels, whole.inventory, whole.settings, whole.shards)
        self.origin = whole.origin
        self._whole = whole
        self._kept = kept
        self.labels = whole.labels[kept]

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._whole.take(self._kept[indices])

    def _places(self) -> np.ndarray:
        return self._whole._places()[self._kept]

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
    """Call this on every rank. All decode, and nodes that cannot see rank 0's cache get a copy."""
    if not settings.path:
        return Pictures(*bundled_pictures.load(settings), settings)
    shared = SharedSource.open(settings, world)
    world.on_main(lambda: _require_any_order(shared.source))
    inventory, folder = take_inventory_jointly(shared)
    world.on_main(
        lambda: inventory.require_readable(shared.source.path, settings.skip_unreadable, _SKIP)
    )
    for warning in inventory.warnings:
        log.warning("%s", warning)
    if skipped := [name for name, _ in inventory.unreadable]:
        log.warning("Left out %d unreadable file(s): %s.", len(skipped), some_of(skipped))
    pixels: Pixels
    if settings.cache:
        pixels = _mapped_on_every_node(folder, settings, world)
    else:
        shared.join()
        pixels = world.together(lambda: DecodedOnDemand(shared.source, inventory))
    return Pictures(
        pixels, inventory, settings, shared.own.shards if shared.own else None, shared.own
    )


def _mapped_on_every_node(folder: Path, settings: PictureSettings, world: World) -> np.ndarray:
    cached, scratch = cache.cache_root() / "pictures" / folder.name, settings.stage_to
    local = world.together(lambda: staged_path(folder.name, scratch) if scratch else cached)

    def is_lacking() -> bool:
        # Rank 0 has checked its cache.
        places = [place for place in {local, cached} if not (world.is_main and place == cached)]
        sound = [is_sound(place) for place in places if world.placement.local_rank == 0]
        return not (world.is_main or any(sound))

    copy_from_main(world, folder, cached, world.together(is_lacking))
    world.on_each_node(lambda: stage(cached, local))
    return mapped(world, local if local.exists() else cached)


def _require_any_order(source: PictureSource) -> None:
    if not (source.settings.cache or source.reads_in_any_order):
        raise Refusal(
            f"{source.path} can only be read from front to back, so it needs the cache.",
            "Leave data.cache on, or store the pictures as .npy, HDF5 or zip.",
        )
