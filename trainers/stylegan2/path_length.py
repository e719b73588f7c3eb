"""The path-length penalty, and the running mean that it pulls towards."""

import math

import torch
from torch import Tensor, nn

from anyrank import report

_RATE = 0.01


class PathLength(nn.Module):
    follows_from_data = True

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(()))

    def forward(self, lengths: Tensor) -> Tensor:
        """The penalty of each sample."""
        report(self.move_mean, lengths)
        return (lengths - self.mean.lerp(lengths.mean(), _RATE)).square()

    @staticmethod
    def lengths(images: Tensor, ws: Tensor, noise: Tensor) -> Tensor:
        """`noise` is unit normal, in the shape of `images`."""
        probe = (images * noise).sum() / math.sqrt(images[0, 0].numel())
        (slopes,) = torch.autograd.grad(probe, ws, create_graph=True)
        return slopes.square().sum(2).mean(1).sqrt()

    def move_mean(self, lengths: Tensor) -> None:
        self.mean.lerp_(lengths.mean(), _RATE)
