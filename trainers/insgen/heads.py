"""The contrastive heads, and their queues of negatives."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import follow, frozen_copy, report

EMBEDDING = 128


class Head(nn.Module):
    """Takes 4 x 4 feature maps to unit vectors: queries by `mlp`, keys by its slow copy."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, EMBEDDING))
        self.momentum_mlp = frozen_copy(self.mlp)

    def query(self, features: Tensor) -> Tensor:
        return F.normalize(self.mlp(features.mean((2, 3))))

    @torch.no_grad()
    def key(self, features: Tensor) -> Tensor:
        return F.normalize(self.momentum_mlp(features.mean((2, 3))))

    def catch_up(self, momentum: float) -> None:
        follow(self.momentum_mlp, self.mlp, momentum)


class Queue(nn.Module):
    follows_from_data = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.keys = nn.Buffer(F.normalize(torch.randn(EMBEDDING, size), dim=0))
        self.pointer = nn.Buffer(torch.zeros(1, dtype=torch.int64))

    def loss(self, queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
        """InfoNCE: each query is to pick its own key from among those in the queue."""
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.keys], 1)
        return -(logits / temperature).log_softmax(1)[:, 0].mean()

    def offer(self, keys: Tensor) -> None:
        report(self.push, keys)

    def push(self, keys: Tensor) -> None:
        size = self.keys.shape[1]
        if len(keys) > size:
            self.keys.copy_(keys[:size].T)
            return
        places = (self.pointer + torch.arange(len(keys), device=keys.device)) % size
        self.keys.index_copy_(1, places, keys.T)
        self.pointer.add_(len(keys)).remainder_(size)
