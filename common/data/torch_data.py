"""A plain torch Dataset as training data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.data

from common.data.dataset import Dataset
from common.errors import Refusal
from common.step.seeds import seeded


class TorchData(Dataset):
    """Its items may use the random functions of torch, NumPy and Python, as transforms do.

    `facts` are JSON values that identify the contents, besides their count.
    """

    uses_default_generators = True

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] = torch.utils.data.default_collate,
        facts: dict[str, Any] | None = None,
    ) -> None:
        streams = isinstance(dataset, torch.utils.data.IterableDataset)
        if streams or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise Refusal(
                f"{type(dataset).__name__} cannot be read by index, which resuming needs.",
                "Have open_data return a Dataset with __len__ and __getitem__, not a DataLoader.",
            )
        self.dataset = dataset
        self.collate = collate
        self._facts = facts or {}

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        with seeded(torch.device("cpu"), int(rng.integers(2**62))):
            return self.collate([self.dataset[index] for index in indices.tolist()])

    @property
    def facts(self) -> dict[str, Any]:
        return super().facts | self._facts


def as_dataset(data: object) -> Dataset:
    return data if isinstance(data, Dataset) else TorchData(data)
