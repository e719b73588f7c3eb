"""The features of real pictures: extracted across ranks, and cached by content."""

import numpy as np
import torch

from common.data.cache import cache
from common.data.cache.shared_rows import rows_in_chunks
from common.distributed.world import World
from common.pictures.data.dataset import Pictures
from common.pictures.scores.extractors import Extractor


def arithmetic_of(world: World) -> list[str]:
    """Part of a cache key. A deterministic run takes nothing that was rounded differently."""
    if not torch.are_deterministic_algorithms_enabled():
        return []
    return [str(torch.__version__), world.members[0].hardware]


def features_of(
    pictures: Pictures,
    extractor: Extractor,
    world: World,
    batch: int,
    indices: np.ndarray | None = None,
    mirrored: bool = False,
) -> np.memmap:
    """[pictures, dimensions], in a cache entry of its own."""
    chosen = np.arange(len(pictures)) if indices is None else indices

    def extract(chunk: range) -> np.ndarray:
        pixels = torch.from_numpy(pictures.take(chosen[chunk.start : chunk.stop]))
        return extractor(pixels.flip(3) if mirrored else pixels)[:, : extractor.dimensions]

    exact = arithmetic_of(world)
    which = [pictures.pixel_identity, cache.digest_of_array(chosen), mirrored]
    folder = cache.entry("features", which, extractor.method, exact and [*exact, batch])
    label = f"extracting features{' of mirror images' if mirrored else ''}"
    return rows_in_chunks(world, folder, label, len(chosen), batch, extract)
