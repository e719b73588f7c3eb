"""Shards as training data for a script or a trainer."""

import copy
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from common.data.order import InOrder, SampleOrder
from common.data.shards.index import ShardIndex
from common.data.shards.reader import ShardReader
from common.data.shards.samples import (
    collate_with_pictures,
    from_parquet,
    from_tar,
    in_any_format,
    stand_ins_of,
)
from common.data.torch_data import ItemData
from common.distributed.world import World
from common.errors import Failure, Refusal

log = logging.getLogger("anyrank")


class Shards(ItemData):
    """WebDataset tar files or Parquet files: a folder, a pattern or an fsspec address.

    `transform` gets each sample as a dictionary, and may be random. With `decode=False` its files
    stay bytes. All ranks index the shards when training begins, or at once if given the `world`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Callable[[dict[str, Any]], Any] | None = None,
        collate: Callable[[list[Any]], Any] = collate_with_pictures,
        *,
        shuffle: bool = True,
        decode: bool = True,
        world: World | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Refusal(
                "Shards takes one path.", "Name a folder, or a pattern such as '{a,b}.tar'."
            )
        super().__init__(collate, transform=transform)
        self.path = path
        self.transform = transform
        self.shuffle = shuffle
        self.decode = decode
        self._reader: ShardReader | None = None
        self._lanes = 1
        self._stand_ins: dict[str, list[str]] = {}
        if world:
            self.open(world)

    def open(self, world: World) -> ShardReader:
        if not self._reader:
            index = ShardIndex(self.path, world, has_form=True)
            self._reader, self._stand_ins = ShardReader(index), stand_ins_of(index.form)
            if self._collates_itself:
                as_stored = not self.transform and (self.decode or index.files.are_parquet)
                self.collate = partial(
                    collate_with_pictures, stored=index.form, as_stored=as_stored
                )
            for notice in index.notices:
                log.warning("%s", notice)
        return self._reader

    @property
    def reader(self) -> ShardReader:
        return self._reader or self.open(World())

    def __len__(self) -> int:
        return len(self.reader.index)

    def order_for(self, lanes: int, own: int) -> SampleOrder:
        self._lanes = lanes
        return self.reader.order_for(lanes, own) if self.shuffle else InOrder()

    def for_worker(self, indices: np.ndarray) -> Any:
        """The bytes, so that no two workers of a rank read the same block."""
        return self.reader.samples(indices)

    def sample_names(self, indices: np.ndarray, rng: np.random.Generator) -> list[str]:
        return list(map(self.reader.name_of, indices.tolist()))

    def _items(self, wanted: Any) -> list[Any]:
        samples = self.for_worker(wanted) if isinstance(wanted, np.ndarray) else wanted
        items = map(self._decoded, samples)
        return list(map(self.transform, items) if self.transform else items)

    def _decoded(self, sample: dict[str, Any]) -> Any:
        are_parquet = self.reader.index.files.are_parquet
        if not self.decode:
            return copy.deepcopy(sample) if are_parquet else in_any_format(sample, self._stand_ins)
        try:
            if are_parquet:
                return from_parquet(sample)
            return in_any_format(from_tar(sample), self._stand_ins)
        except (OSError, ValueError, SyntaxError) as error:
            raise Failure(
                f"{sample.get('__key__', 'A sample')} in {self.path} cannot be decoded: {error}.",
                "Give Shards decode=False and a transform that deals with it, then resume.",
            ) from None

    @property
    def facts(self) -> dict[str, Any]:
        return super().facts | {"fingerprint": self.reader.index.fingerprint}

    @property
    def details(self) -> dict[str, str]:
        return {"Shards": self.reader.describe(self._lanes)}
