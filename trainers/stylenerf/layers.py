"""Layers on points, [N, points, channels]. Their 1 x 1 weights only ever enter matrix products.

cuDNN, given such a weight, may change its strides in place, and with them one rank's layout.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.stylegan2.layers import ACTIVATION_GAIN, Modulated, leaky


class Linear(nn.Module):
    """With an equalised learning rate."""

    def __init__(self, inputs: int, outputs: int, activate: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.activate = activate
        self.gain = ACTIVATION_GAIN if activate else 1

    def scaled(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs], with the activation's gain."""
        return (self.weight.flatten(1) * (self.gain / math.sqrt(self.weight.shape[1]))).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x.flatten(0, -2), self.scaled(x.dtype), (self.bias * self.gain).to(x.dtype))
        return (leaky(y) if self.activate else y).unflatten(0, x.shape[:-1])


class StyledLinear(Modulated):
    """Points far outnumber channels, so each sample's styles go into a matrix of its own."""

    def __init__(self, inputs: int, outputs: int, w_width: int) -> None:
        super().__init__(inputs, outputs, 1, w_width)

    def matrices(self, w: Tensor) -> Tensor:
        """[N, inputs, outputs], demodulated."""
        before, weight, after = self.demodulated(w, torch.float32)
        return before[:, :, None] * weight.flatten(1).T * after[:, None]

    def forward(self, x: Tensor, w: Tensor, input_gain: Tensor | float = 1) -> Tensor:
        matrices = self.matrices(w) * (ACTIVATION_GAIN * input_gain)
        bias = self.bias * ACTIVATION_GAIN
        return leaky(torch.baddbmm(bias.to(x.dtype), x, matrices.to(x.dtype)))
