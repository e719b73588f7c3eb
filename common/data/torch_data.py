"""A plain torch Dataset as training data."""

import os
import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch.utils._pytree import tree_leaves

from common.data.collating import collated
from common.data.dataset import Dataset
from common.data.generators import generators_in, seeded_too
from common.data.order import ByLength, InOrder, Weighted
from common.data.shards.samples import collate_with_pictures
from common.errors import Refusal
from common.step.batches import Short
from common.step.seeds import seeded

_FILE = re.compile(r".{1,1000}\.[A-Za-z]\w{1,10}")


class ItemData(Dataset):
    """Makes single items with a user's code, which is seeded, and collates them."""

    uses_default_generators = True

    def __init__(self, collate: Callable[[list[Any]], Any], **makers: object) -> None:
        self.collate = collate
        self._collates_itself = collate is collate_with_pictures
        self._makers = makers
        self._generators: dict[str, Any] = {}
        self._has_read = False

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        batch = self.read_micro_batch(indices, rng)
        return batch.data if isinstance(batch, Short) else batch

    def read_micro_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        seed = int(rng.integers(2**62))
        if self._has_read:
            return self._read(indices, seed)
        self._has_read, self._generators = True, self._find_generators()
        batch, known = self._read(indices, seed), self._generators
        # Some are made with the first item, which must then be read again.
        self._generators = self._find_generators()
        return batch if known.keys() == self._generators.keys() else self._read(indices, seed)

    def _find_generators(self) -> dict[str, Any]:
        return generators_in(self._makers | {"collate": self.collate})

    def _read(self, indices: np.ndarray, seed: int) -> Any:
        with seeded(torch.device("cpu"), seed), seeded_too(self._generators, seed):
            items = self._items(indices)
            # Ours drops no item, though a ragged column's short tensors make it look so.
            return self.collate(items) if self._collates_itself else collated(items, self.collate)

    @abstractmethod
    def _items(self, wanted: Any) -> Any:
        """From indices, or from what `for_worker` has made of them."""


class TorchData(ItemData):
    """Its items may use the random functions of torch, NumPy and Python, as transforms do.

    `facts` are JSON values that identify the contents, besides their count. `weights` draws
    samples that often, with replacement. `lengths` puts samples of like length in a micro-batch.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] = torch.utils.data.default_collate,
        facts: dict[str, Any] | None = None,
        *,
        shuffle: bool = True,
        weights: Any = None,
        lengths: Any = None,
    ) -> None:
        streams = isinstance(dataset, torch.utils.data.IterableDataset)
        if streams or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise Refusal(
                f"{type(dataset).__name__} cannot be read by index.",
                "Give something with __len__ and __getitem__, or use anyrank.Stream.",
            )
        super().__init__(collate, dataset=dataset)
        self.dataset = dataset
        self._facts = facts or {}
        if (not shuffle) + (weights is not None) + (lengths is not None) > 1:
            raise Refusal("shuffle=False, weights and lengths exclude each other.", "Give one.")
        if weights is not None:
            self.sample_order = Weighted(weights, len(dataset))
        elif lengths is not None:
            self.sample_order = ByLength(lengths, len(dataset))
        elif not shuffle:
            self.sample_order = InOrder()

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def changeable(self) -> dict[str, object]:
        return self._makers | {"collate": self.collate}

    def follow_changes(self) -> None:
        self._has_read = False

    def _items(self, wanted: Any) -> Any:
        if read_several := getattr(self.dataset, "__getitems__", None):
            return read_several(wanted.tolist())
        return [self.dataset[index] for index in wanted.tolist()]

    def sample_names(self, indices: np.ndarray, rng: np.random.Generator) -> list[str]:
        return [_name_in(self.dataset, index) for index in indices.tolist()]

    @property
    def facts(self) -> dict[str, Any]:
        return super().facts | self._facts


def _name_in(dataset: Any, index: Any) -> str:
    """From any list of a path for each item that the dataset keeps, as ImageFolder's `samples`."""
    if not isinstance(index, int):
        return f"item {index!r}"
    if isinstance(dataset, torch.utils.data.Subset):
        return _name_in(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        number = bisect_right(ends := dataset.cumulative_sizes, index)
        return _name_in(dataset.datasets[number], index - (ends[number - 1] if number else 0))
    for held in (dataset, *getattr(dataset, "__dict__", {}).values()):
        is_list = isinstance(held, list | tuple) or (isinstance(held, np.ndarray) and held.ndim)
        for part in tree_leaves(held[index]) if is_list and len(held) == len(dataset) else ():
            if isinstance(part, os.PathLike) or (isinstance(part, str) and _FILE.fullmatch(part)):
                return f"{os.fspath(part)} (item {index})"
    return f"item {index}"
