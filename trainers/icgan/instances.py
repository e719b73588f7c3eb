"""Pictures with their features and neighbourhoods."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, World
from anyrank.pictures import Drawing, PictureBatch, Pictures, open_pictures
from common.data.cache import cache
from common.data.cache.rows import take_rows
from common.data.cache.shared_rows import digest_of_rows, rows_in_chunks, shared_rows
from common.pictures.data.balance import Frequencies
from common.pictures.scores.extraction import arithmetic_of, features_of
from common.pictures.scores.extractors import load_extractor
from common.pictures.scores.reference import evenly_chosen
from trainers.icgan import files, geometry
from trainers.icgan.settings import InstanceRunSettings


class Instances(Pictures):
    """Built on every rank. `kept` indexes the instances that checkpoints hold."""

    def __init__(self, pictures: Pictures, settings: InstanceRunSettings, world: World) -> None:
        super().__init__(pictures.pixels, pictures.inventory, pictures.settings, pictures.shards)
        self.source_of_names = pictures.whole.source_of_names
        self.rules = rules = settings.instances
        self.frequencies = settings.classes
        if rules.neighbours >= len(self):
            raise Refusal(
                f"{len(self)} picture(s) cannot each have {rules.neighbours} neighbours.",
                "Lower instances.neighbours, or add pictures.",
            )
        self.source, self.views = _features(pictures, settings, world)
        self.neighbours = self._find_neighbours(world)
        self.keep(self._select(world))

    @classmethod
    def open(cls, settings: InstanceRunSettings, world: World) -> "Instances":
        if settings.features.extractor != "file":
            world.on_main(settings.features.choice.find_weights)
        return cls(open_pictures(settings.data, world), settings, world)

    def keep(self, indices: np.ndarray) -> None:
        self.kept = indices
        if self.frequencies.real != "data" or self.rules.train_on_kept:
            self.drawing = self.drawing_for(self.frequencies.real)

    @property
    def features(self) -> np.memmap:
        return self.views[0]

    def drawing_for(self, frequencies: Frequencies) -> Drawing:
        among = self.kept if self.rules.train_on_kept else None
        return Drawing(self.labels, frequencies, self.frequencies.temperature, among)

    def pair(self, drawn: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, Tensor]:
        """Which pictures to show, and the features to condition them on."""
        choices = rng.integers(self.neighbours.shape[1], size=len(drawn))
        near = take_rows(self.neighbours, drawn)[np.arange(len(drawn)), choices]
        shown, described = (near, drawn) if self.rules.strategy == "instance" else (drawn, near)
        views = torch.stack([geometry.unit_rows(view, described) for view in self.views])
        return shown, views[rng.integers(len(views), size=len(drawn)), np.arange(len(drawn))]

    def shown(self, drawn: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.pair(drawn, rng)[0]

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> PictureBatch:
        shown, features = self.pair(indices, rng)
        return super().batch(shown, rng)._replace(features=features)

    @property
    def facts(self) -> dict[str, Any]:
        own = {"feature_size": self.features.shape[1], "feature_source": self.source}
        return super().facts | own

    @property
    def details(self) -> dict[str, str]:
        size, neighbours = self.features.shape[1], self.rules.neighbours
        text = f"{size} {self.source['extractor']} features, {neighbours} neighbours"
        return super().details | {"Instances": f"{text}; {len(self.kept):,} kept for sampling"}

    def _find_neighbours(self, world: World) -> np.ndarray:
        count, path = self.rules.neighbours, self.rules.neighbours_path
        if path:
            return world.together(lambda: files.read_neighbours(Path(path), len(self), count))

        def search(rows: range) -> np.ndarray:
            return geometry.neighbours_of(rows, self.features, count, world.device)

        entry, size = self._entry("neighbours", count, world), geometry.QUERY_BLOCK
        return rows_in_chunks(world, entry, "finding neighbours", len(self), size, search)

    def _select(self, world: World) -> np.ndarray:
        count, path = self.rules.keep, self.rules.selection_path
        if path:
            return world.together(lambda: files.read_selection(Path(path), len(self), count))
        if self.rules.selection == "random" or count >= len(self):
            return evenly_chosen(len(self), count)

        def choose() -> list[np.ndarray]:
            return [geometry.kmeans_instances(self.features, count, world.device)]

        return np.array(
            shared_rows(world, self._entry("kmeans", count, world), choose, jointly=False)
        )

    def _entry(self, kind: str, count: int, world: World) -> Path:
        return cache.entry(kind, digest_of_rows(self.features), count, arithmetic_of(world))


def _features(
    pictures: Pictures, settings: InstanceRunSettings, world: World
) -> tuple[dict[str, Any], list[np.memmap]]:
    """Where they come from; then those of the pictures, and perhaps of their mirror images."""
    own = settings.features
    mirrorings = [False, True] if own.mirror else [False]
    if own.extractor != "file":
        extractor = load_extractor(own.choice, world)
        views = [features_of(pictures, extractor, world, own.batch, mirrored=m) for m in mirrorings]
        return extractor.method, views
    if not own.path:
        raise Refusal("This model's features come from a file.", "Name it with features.path.")
    path = Path(own.path)
    views = [files.cached_features(path, len(pictures), m, world) for m in mirrorings]
    return {"extractor": "file", "sha256": world.on_main(lambda: cache.digest_of(path))}, views
