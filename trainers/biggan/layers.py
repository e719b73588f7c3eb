"""What BigGAN's generator and discriminator have in common."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.averaging import Network
from common.nn.spectral import Conv, SpectralLayer, SpectralNorm


@dataclass(frozen=True)
class Shapes:
    """The sizes that the data decides. A count of 0 leaves that kind of condition out."""

    resolution: int
    channels: int
    classes: int
    features: int = 0
    feature_embedding: int = 0


class Attention(nn.Module):
    def __init__(self, channels: int, norm: SpectralNorm | None) -> None:
        super().__init__()
        self.theta = Conv(channels, channels // 8, 1, norm, bias=False)
        self.phi = Conv(channels, channels // 8, 1, norm, bias=False)
        self.g = Conv(channels, channels // 2, 1, norm, bias=False)
        self.o = Conv(channels // 2, channels, 1, norm, bias=False)
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        maps = self.theta(x), F.max_pool2d(self.phi(x), 2), F.max_pool2d(self.g(x), 2)
        queries, keys, values = (m.flatten(2).transpose(1, 2)[:, None] for m in maps)
        attended = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        update = self.o(attended[:, 0].transpose(1, 2).unflatten(2, x.shape[2:]))
        return x + self.gamma * update


def initialize(network: Network, style: str) -> Network:
    for layer in network.modules():
        if isinstance(layer, SpectralLayer):
            if style == "ortho":
                nn.init.orthogonal_(layer.weight)
            elif style == "xavier":
                nn.init.xavier_uniform_(layer.weight)
            else:
                nn.init.normal_(layer.weight, std=0.02)
    return network


def add_ortho_gradient(network: nn.Module, strength: float) -> None:
    """Push the rows of each weight towards being orthogonal, whatever their length."""
    if strength == 0:
        return
    for name, weight in network.named_parameters():
        if weight.ndim >= 2 and weight.grad is not None and name != "shared.weight":
            rows = weight.detach().flatten(1)
            overlaps = (rows @ rows.T).fill_diagonal_(0)
            weight.grad.add_((overlaps @ rows).view_as(weight), alpha=2 * strength)
