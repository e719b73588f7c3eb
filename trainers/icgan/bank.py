"""The instances that a checkpoint holds, so that sampling needs no training data."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from trainers.icgan.geometry import unit_rows
from trainers.icgan.instances import Instances

_MEMBERS = 5


class Bank(nn.Module):
    """Each instance comes with its neighbours' classes: those it was trained to go with."""

    # --init-from leaves such a part alone.
    follows_from_data = True

    indices: Tensor
    features: Tensor
    neighbour_labels: Tensor
    # A few members of each class, since a rare one may have no neighbour among the instances.
    class_features: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.cpu())

    @classmethod
    def of(cls, data: Instances, classes: int) -> "Bank":
        members = np.zeros((classes, _MEMBERS), np.int64)
        for label in range(classes):
            if len(rows := np.flatnonzero(data.labels == label)):
                members[label] = rows[np.arange(_MEMBERS) * len(rows) // _MEMBERS]
        class_features = unit_rows(data.features, members.ravel()).unflatten(0, members.shape)
        return cls(
            {
                "indices": torch.tensor(data.kept),
                "features": unit_rows(data.features, data.kept),
                "neighbour_labels": torch.from_numpy(data.labels[data.neighbours[data.kept]]),
                "class_features": class_features,
            }
        )

    @classmethod
    def for_training(cls, data: Instances, classes: int) -> "Bank":
        """On other hardware k-means may choose differently, but a resumed run keeps its own."""
        bank = cls.of(data, classes)
        bank.register_load_state_dict_post_hook(  # type: ignore[no-untyped-call]
            lambda loaded, _: data.keep(loaded.indices.numpy())
        )
        return bank

    def features_for(self, label: int | None, source: torch.Generator) -> Tensor:
        if label is None:
            return _any_of(self.features, source)
        rows = (self.neighbour_labels == label).nonzero()[:, 0]
        choice = int(torch.randint(len(rows) + _MEMBERS, (), generator=source)) - _MEMBERS
        return self.class_features[label, choice] if choice < 0 else self.features[rows[choice]]

    def label_for(self, features: Tensor, source: torch.Generator) -> int:
        return int(_any_of(self.neighbour_labels[(self.features @ features).argmax()], source))


def _any_of(rows: Tensor, source: torch.Generator) -> Tensor:
    return rows[int(torch.randint(len(rows), (), generator=source))]
