"""What generated pictures are compared with: real pictures, or only their moments."""

import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data.cache import cache
from common.data.cache.rows import take_rows
from common.data.cache.shared_rows import digest_of_rows, shared_rows
from common.data.order import sample_indices
from common.distances import Moments
from common.distributed.world import World
from common.errors import Refusal
from common.pictures.data.dataset import Pictures
from common.pictures.data.sources.stacks import explaining_damage
from common.pictures.scores.extraction import arithmetic_of, features_of
from common.pictures.scores.extractors import Extractor
from common.pictures.scores.settings import PictureScoreSettings

_BLOCK = 4096
_ORIGINALS_NAME = re.compile(r"(.*)_inception_moments\.npz")
_ORIGINALS_GROUPS = {"many": "many", "medium": "low", "few": "few"}


class Reference(ABC):
    """Its methods are called on every rank."""

    method: dict[str, Any]
    warnings: list[str]

    @abstractmethod
    def moments(
        self, group: str | None = None, classes: np.ndarray | None = None
    ) -> Moments | None:
        """Of everything, or of a named group of classes. None if that has too few pictures."""


class PictureReference(Reference):
    def __init__(
        self, pictures: Pictures, extractor: Extractor, settings: PictureScoreSettings, world: World
    ) -> None:
        if len(pictures) < 2:
            raise Refusal(f"{pictures.origin} holds a single picture.", "Scores need at least two.")
        self.pictures = pictures
        self.extractor = extractor
        self.batch = settings.batch
        self.world = world
        self.indices = evenly_chosen(len(pictures), settings.reference_count)
        self.labels = pictures.labels[self.indices]
        self.warnings = []
        self.method = {
            "kind": "pictures",
            "fingerprint": pictures.inventory.fingerprint,
            "count": len(self.indices),
            "available": len(pictures),
            **pictures.settings.appearance,
        }

    def features(self) -> np.memmap:
        return features_of(self.pictures, self.extractor, self.world, self.batch, self.indices)

    def moments(
        self, group: str | None = None, classes: np.ndarray | None = None
    ) -> Moments | None:
        rows = np.arange(len(self.labels))
        rows = rows if classes is None else rows[np.isin(self.labels, classes)]
        if len(rows) < 2:
            return None
        features = self.features()

        def compute() -> Iterator[np.ndarray]:
            parts = (rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK))
            blocks = (torch.from_numpy(take_rows(features, part)) for part in parts)
            moments = Moments.of(block.to(self.world.device) for block in blocks)
            yield np.vstack([moments.mean.numpy(), moments.covariance.numpy()])

        basis = [digest_of_rows(features), cache.digest_of_array(rows), arithmetic_of(self.world)]
        table = shared_rows(self.world, cache.entry("moments", basis), compute, jointly=False)
        stored = torch.from_numpy(np.array(table))
        return Moments(stored[0], stored[1:])


class MomentsFile(Reference):
    """The originals keep the moments of each group of classes in a file beside this one."""

    def __init__(self, path: Path, extractor: Extractor, by_shots: bool) -> None:
        self.method = {"kind": "moments", "fingerprint": cache.digest_of(path)}
        self.warnings = []
        name, named = extractor.method["extractor"], _ORIGINALS_NAME.fullmatch(path.name)
        if named and name != "torchvision-inception":
            self.warnings.append(
                f"{path.name} is named as BigGAN-PyTorch and IC-GAN name moments of torchvision's "
                f"Inception. If it is theirs, this distance from {name} features means nothing: "
                "use the extractor torchvision-inception."
            )
        if by_shots and not named:
            raise Refusal(f"{path} has no moments by class.", "scores.by_shots needs pictures.")
        files: dict[str | None, Path] = {None: path}
        for group, theirs in _ORIGINALS_GROUPS.items() if by_shots and named else ():
            files[group] = path.with_name(path.name.replace("_inception_", f"_{theirs}_inception_"))
        self._moments = {group: _read(file, extractor) for group, file in files.items()}

    def moments(
        self, group: str | None = None, classes: np.ndarray | None = None
    ) -> Moments | None:
        return self._moments[group]


def holds_moments(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return {"mu.npy", "sigma.npy"} <= set(archive.namelist())
    return False


def evenly_chosen(available: int, most: int | None) -> np.ndarray:
    """Sorted indices of a random subset that is always the same."""
    return np.sort(sample_indices(0, available, range(min(most or available, available))))


def _read(path: Path, extractor: Extractor) -> Moments:
    with explaining_damage(path), np.load(path, allow_pickle=False) as file:
        mean, covariance = (torch.from_numpy(file[key].astype(float)) for key in ("mu", "sigma"))
    size = extractor.dimensions
    if mean.shape != (size,) or covariance.shape != (size, size):
        raise Refusal(
            f"{path} has moments of {mean.numel()} features, but "
            f"{extractor.method['extractor']} gives {size}.",
            "Choose the extractor that made the file.",
        )
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        raise Refusal(f"The moments in {path} are not finite.", "Compare with pictures instead.")
    return Moments(mean, covariance)
