"""The instances that a checkpoint holds, so that sampling needs no training data."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from trainers.icgan.geometry import unit_rows
from trainers.icgan.instances import Instances


class Bank(nn.Module):
    """Each instance comes with its neighbours' classes: those it was trained to go with."""

    # --init-from leaves such a part alone.
    follows_from_data = True

    features: Tensor
    neighbour_labels: Tensor
    # One member of each class, for a class that no kept instance has a neighbour in.
    class_features: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.cpu())

    @classmethod
    def of(cls, data: Instances) -> "Bank":
        members = np.zeros(len(data.class_names) or 1, np.int64)
        present, first = np.unique(data.labels, return_index=True)
        members[present] = first
        return cls(
            {
                "features": unit_rows(data.features, data.kept),
                "neighbour_labels": torch.from_numpy(data.labels[data.neighbours[data.kept]]),
                "class_features": unit_rows(data.features, members),
            }
        )

    def features_for(self, label: int | None, source: torch.Generator) -> Tensor:
        if label is None:
            return _any_of(self.features, source)
        rows = (self.neighbour_labels == label).nonzero()[:, 0]
        return self.features[_any_of(rows, source)] if len(rows) else self.class_features[label]

    def label_for(self, features: Tensor, source: torch.Generator) -> int:
        return int(_any_of(self.neighbour_labels[(self.features @ features).argmax()], source))


def _any_of(rows: Tensor, source: torch.Generator) -> Tensor:
    return rows[int(torch.randint(len(rows), (), generator=source))]
