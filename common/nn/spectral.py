"""Linear, embedding and convolution layers with optional spectral normalisation.

Resampling by 2 is folded into the convolution's kernel, which more than halves its arithmetic.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.step.effects import on_commit, once_per_phase


@dataclass(frozen=True)
class SpectralNorm:
    iterations: int = 1
    eps: float = 1e-6


class SpectralLayer(nn.Module):
    """Holds a weight that is divided by its largest singular value, unless `norm` is None."""

    u0: Tensor
    sv0: Tensor

    def __init__(self, shape: tuple[int, ...], bias: bool, norm: SpectralNorm | None) -> None:
        super().__init__()
        self.norm = norm
        self.weight = nn.Parameter(torch.empty(shape))
        bound = self.weight[0].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        self.bias = nn.Parameter(torch.empty(shape[0]).uniform_(-bound, bound)) if bias else None
        if norm:
            self.register_buffer("u0", torch.randn(1, shape[0]))
            self.register_buffer("sv0", torch.ones(1))

    def normalized(self) -> Tensor:
        if self.norm is None:
            return self.weight
        matrix, u = self.weight.flatten(1), self.u0[0]
        for _ in range(self.norm.iterations if self.training else 1):
            v = F.normalize(u @ matrix.detach(), dim=0, eps=self.norm.eps)
            image = matrix @ v
            u = F.normalize(image.detach(), dim=0, eps=self.norm.eps)
        sigma = u @ image
        if self.training:
            on_commit(lambda: (self.u0.copy_(u), self.sv0.copy_(sigma)))
        return self.weight / sigma

    def shared_weight(self) -> Tensor:
        return once_per_phase(self.normalized) if self.norm else self.weight


class Linear(SpectralLayer):
    def __init__(
        self, inputs: int, outputs: int, norm: SpectralNorm | None, bias: bool = True
    ) -> None:
        super().__init__((outputs, inputs), bias, norm)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.shared_weight(), self.bias)


class Embedding(SpectralLayer):
    def __init__(self, count: int, width: int, norm: SpectralNorm | None) -> None:
        super().__init__((count, width), False, norm)

    def forward(self, labels: Tensor) -> Tensor:
        """`labels` are numbers, or rows of weights with which to mix the embeddings."""
        weight = self.shared_weight()
        return labels @ weight if labels.is_floating_point() else F.embedding(labels, weight)


class Conv(SpectralLayer):
    """`up` is nearest-neighbour doubling before a 3x3 convolution, `down` 2x2 averaging after."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        norm: SpectralNorm | None,
        bias: bool = True,
        resample: Literal["up", "down"] | None = None,
    ) -> None:
        super().__init__((outputs, inputs, size, size), bias, norm)
        if resample and size != 3:
            raise ValueError("Only 3x3 convolutions can resample")
        self.resample = resample

    def kernel(self) -> Tensor:
        kernel = self.normalized()
        if self.resample == "up":
            kernel = 4 * kernel.flip(2, 3).transpose(0, 1)
        kernel = kernel.clone(memory_format=torch.channels_last)
        if not self.resample:
            return kernel
        # The mean of the kernel's four one-pixel shifts, as a 4x4 kernel for stride 2. On CUDA,
        # the pooling's own padding gives wrong gradients in channels_last (pytorch#188344).
        return F.avg_pool2d(F.pad(kernel, (1, 1, 1, 1)), 2, stride=1)

    def forward(self, x: Tensor) -> Tensor:
        kernel = once_per_phase(self.kernel)
        if self.resample == "up":
            return F.conv_transpose2d(x, kernel, self.bias, stride=2, padding=1)
        stride = 2 if self.resample else 1
        return F.conv2d(x, kernel, self.bias, stride, padding=self.weight.shape[-1] // 2)
