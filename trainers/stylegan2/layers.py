"""Layers with an equalised learning rate. Each computes in the type of its input.

Leaky ReLU commutes with a positive factor, so gains go into the weights and never cost a pass over
the feature maps.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.stylegan2.resampling import blur

ACTIVATION_GAIN = math.sqrt(2)
Noise = Literal["random", "const", "none"]


def leaky(x: Tensor) -> Tensor:
    """In place."""
    return F.leaky_relu(x, 0.2, inplace=True)


def clamped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else F.hardtanh(x, -limit, limit)


def normalized(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-8).rsqrt()


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous(memory_format=torch.channels_last)


class Dense(nn.Module):
    """`rate` multiplies the learning rate."""

    def __init__(
        self, inputs: int, outputs: int, activate: bool = False, rate: float = 1, bias: float = 0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], float(bias)))
        self.activate = activate
        self.gain = rate * (ACTIVATION_GAIN if activate else 1)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.gain / math.sqrt(x.shape[1])
        y = torch.addmm(self.bias, x, self.weight.T, beta=self.gain, alpha=scale)
        return leaky(y) if self.activate else y


class Conv(nn.Module):
    """With bias and activation, and times `gain`. `down` blurs, then halves the resolution."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        clamp: float | None,
        down: bool = False,
        gain: float = 1,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.down = down
        self.padding = size // 2
        self.gain = gain * ACTIVATION_GAIN
        self.scale = self.gain / math.sqrt(inputs * size**2)
        self.clamp = clamp and clamp * gain

    def forward(self, x: Tensor) -> Tensor:
        weight = channels_last(self.weight * self.scale, x.dtype)
        bias = (self.bias * self.gain).to(x.dtype)
        if self.down:
            y = F.conv2d(blur(x, 2), weight, bias, stride=2)
        elif self.padding:
            y = F.conv2d(x, weight, bias, padding=self.padding)
        else:
            # With the few channels of a picture, a convolution would choose a slow layout.
            y = F.linear(x.permute(0, 2, 3, 1).flatten(0, 2), weight.flatten(1), bias)
            y = clamped(leaky(y), self.clamp)
            return y.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        return clamped(leaky(y), self.clamp)


class Modulated(nn.Module):
    """A weight whose input channels each sample scales by its style."""

    def __init__(self, inputs: int, outputs: int, size: int, w_width: int) -> None:
        super().__init__()
        self.affine = Dense(w_width, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def demodulated(self, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The factors [N, in] before the weight, the weight, and the factors [N, out] after it."""
        styles = self.affine(w)
        weight: Tensor = self.weight
        if dtype == torch.float16:
            # These keep the sums within float16's range. Demodulation undoes them, so no gradient
            # would pass through them.
            peaks = weight.detach().abs().amax((1, 2, 3), keepdim=True)
            weight = weight / (peaks * math.sqrt(weight[0].numel()))
            styles = styles / styles.detach().abs().amax(1, keepdim=True)
        energy = F.linear(styles.square(), weight.square().sum((2, 3)))
        return styles, weight, (energy + 1e-8).rsqrt()


class StyledConv(Modulated):
    noise_const: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        w_width: int,
        size: int | tuple[int, int],
        clamp: float | None,
        up: bool,
    ) -> None:
        super().__init__(inputs, outputs, 3, w_width)
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.noise_const = nn.Buffer(torch.randn((size, size) if isinstance(size, int) else size))
        self.clamp = clamp
        self.up = up

    def forward(self, x: Tensor, w: Tensor, noise: Noise) -> Tensor:
        before, weight, after = self.demodulated(w, x.dtype)
        x, weight = x * _per_channel(before, x), weight.transpose(0, 1) if self.up else weight
        weight = channels_last(weight, x.dtype)
        if self.up:
            y = blur(F.conv_transpose2d(x, weight, stride=2), 1, gain=4)
        else:
            y = F.conv2d(x, weight, padding=1)
        y = y * _per_channel(after * ACTIVATION_GAIN, y)
        y += _per_channel(self.bias * ACTIVATION_GAIN, y)
        if noise != "none":
            plane = self.noise_const if noise == "const" else _noise_for(y)
            y += (plane * (self.noise_strength * ACTIVATION_GAIN)).to(y.dtype)
        return clamped(leaky(y), self.clamp)


class ToRGB(Modulated):
    """Modulated but not demodulated. It has few outputs, so each sample gets its own matrix."""

    def __init__(self, inputs: int, outputs: int, w_width: int, clamp: float | None) -> None:
        super().__init__(inputs, outputs, 1, w_width)
        self.clamp = clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        y = self.of_points(x.permute(0, 2, 3, 1).flatten(1, 2), w)
        return y.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    def of_points(self, x: Tensor, w: Tensor) -> Tensor:
        """For [N, points, channels]."""
        styles = self.affine(w) / math.sqrt(x.shape[-1])
        matrices = (styles[:, :, None] * self.weight.flatten(1).T).to(x.dtype)
        return clamped(torch.baddbmm(self.bias.to(x.dtype), x, matrices), self.clamp).float()


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype)[..., None, None]


def _noise_for(x: Tensor) -> Tensor:
    return torch.randn(x.shape[0], 1, *x.shape[2:], device=x.device)
