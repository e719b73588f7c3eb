"""A plain torch Dataset as training data."""

import os
import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch.utils._pytree import tree_leaves

from common.data.agreement import digest_of_batch
from common.data.changes import Glance
from common.data.collating import collated
from common.data.dataset import Dataset
from common.data.generators import generators_in, seeded_too
from common.data.host import on_the_host
from common.data.order import ByLength, InOrder, Weighted
from common.data.processes import ReadingProcesses
from common.data.shards.samples import collate_with_pictures
from common.errors import Failure, Refusal
from common.step.batches import Short
from common.step.seeds import seeded

_FILE = re.compile(r".{1,1000}\.[A-Za-z]\w{1,10}")
# A collate function may also keep a count in the dataset, and should not pay for that each time.
_MOST_REREADS = 32


class ItemData(Dataset):
    """Makes single items with a user's code, which is seeded, and collates them."""

    uses_default_generators = True
    # Whether it is known to need no card.
    _is_on_host: bool | None = True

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
        with self._seeded(seed):
            return self._collated(self._items(indices))

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        may_use_a_card = not self._is_on_host and torch.cuda.is_initialized()
        device = torch.device("cuda" if may_use_a_card else "cpu")
        place = nullcontext() if may_use_a_card else on_the_host()
        with place, seeded(device, seed), seeded_too(self._generators, seed):
            yield

    def _collated(self, items: Any) -> Any:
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
        self._is_on_host = None
        self._glance: Glance | None = None
        self._rereads_left, self._fault = _MOST_REREADS, ""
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

    @property
    def draws(self) -> bool:
        return not self._plain_tensors()

    def read_micro_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        if indices.dtype != np.int64 or indices.ndim > 1 or not (tensors := self._plain_tensors()):
            return super().read_micro_batch(indices, rng)
        rows = torch.from_numpy(indices)
        batch = [tensor[rows].contiguous() for tensor in tensors]
        return batch[0] if isinstance(self.dataset, torch.Tensor) else batch

    def _plain_tensors(self) -> Sequence[torch.Tensor]:
        """If rows of these are all there is to read, no code of the user's runs or needs a seed."""
        is_bundle = type(self.dataset) is torch.utils.data.TensorDataset
        tensors = self.dataset.tensors if is_bundle else [self.dataset]
        is_plain = self.collate is torch.utils.data.default_collate and all(
            type(t) is torch.Tensor and t.is_cpu and t.layout == torch.strided for t in tensors
        )
        return tensors if is_plain else ()

    def follow_changes(self) -> None:
        self._has_read, self._glance, self._rereads_left = False, None, _MOST_REREADS

    def workers_for(self, asked: int) -> int:
        if self._is_on_host is None:
            self._is_on_host = not (torch.cuda.is_initialized() and self._needs_a_card())
        return asked if self._is_on_host else 0

    def _needs_a_card(self) -> bool:
        """A fork cannot use CUDA. It is tried in one, since an item may leave a file open."""
        rows = self.sample_order.some_rows(len(self), 0, 1)
        with closing(ReadingProcesses(self, 1)) as reader:
            try:
                reader.read(rows, np.random.default_rng(0))
            except Exception as error:
                return "cuda" in str(error).lower()
        return False

    def _read(self, indices: np.ndarray, seed: int) -> Any:
        """If collating has touched the dataset, the batch must come out the same once more."""
        if self.collate is torch.utils.data.default_collate or not self._rereads_left:
            return super()._read(indices, seed)
        glance = self._glance = self._glance or Glance(self.dataset, samples=True)
        with self._seeded(seed):
            items = self._items(indices)
            glance.has_changed()
            batch = self._collated(items)
        if not self._fault and glance.has_changed():
            differs = digest_of_batch(batch) != digest_of_batch(super()._read(indices, seed))
            # Items that are random in a way that cannot be seeded prove nothing.
            if differs and len({self._digest_of_items(indices, seed) for _ in range(2)}) == 1:
                self._fault = getattr(self.collate, "__name__", type(self.collate).__name__)
            else:
                self._rereads_left -= 1
        # It is raised at each read from then on, since the first may have been only a look.
        if self._fault:
            raise Failure(
                f"The collate function {self._fault} changes the dataset, so that a batch depends "
                "on what its reader has read before.",
                "Make that change at the top of an epoch, as by dataset.set_epoch(epoch), and let "
                "the function only join its items.",
            )
        return batch

    def _digest_of_items(self, indices: np.ndarray, seed: int) -> str:
        with self._seeded(seed):
            return digest_of_batch(self._items(indices))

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
