"""The blocks that enlarge the rendered feature map. Maps are [N, height, width, channels]."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import report
from trainers.stylegan2.layers import ACTIVATION_GAIN, ToRGB, clamped, leaky
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.resampling import blur
from trainers.stylenerf.layers import Linear, StyledLinear
from trainers.stylenerf.settings import FieldSettings

_RATE = 0.001
# What the layers' magnitudes have become so far in one forward pass, which stores nothing.
Magnitudes = dict[nn.Module, Tensor]


class SteadyLayer(StyledLinear):
    """Its input is divided by the root of a running mean square, which is called `w_avg`."""

    def __init__(self, inputs: int, outputs: int, settings: FieldSettings) -> None:
        super().__init__(inputs, outputs, settings.w_width)
        self.w_avg = nn.Buffer(torch.ones(()))
        self.clamp = settings.clamp

    def of_points(self, x: Tensor, w: Tensor, magnitudes: Magnitudes) -> Tensor:
        return clamped(self(x, w, self.input_gain(x, magnitudes)), self.clamp)

    def input_gain(self, x: Tensor, magnitudes: Magnitudes) -> Tensor:
        if not self.training:
            return self.w_avg.rsqrt()
        square = torch.linalg.vector_norm(x.detach(), dtype=torch.float32).square() / x.numel()
        report(self.move_magnitude_again if self in magnitudes else self.move_magnitude, square)
        magnitudes[self] = magnitudes.get(self, self.w_avg).lerp(square, _RATE)
        return magnitudes[self].rsqrt()

    def move_magnitude(self, squares: Tensor) -> None:
        self.w_avg.lerp_(squares.mean(), _RATE)

    def move_magnitude_again(self, squares: Tensor) -> None:
        """For the NeRF path. Reports are applied in the order of their names."""
        self.move_magnitude(squares)


class DoublingLayer(SteadyLayer):
    def __init__(self, inputs: int, outputs: int, settings: FieldSettings) -> None:
        super().__init__(inputs, outputs, settings)
        self.shuffles = settings.upsampling == "pixelshuffle"
        narrow = max(1, outputs // 4)
        self.adapter = nn.Sequential(
            Linear(outputs * (1 if self.shuffles else 2), narrow, activate=True),
            Linear(narrow, outputs * (4 if self.shuffles else 1)),
        )

    @property
    def narrowing(self) -> Linear:
        return cast(Linear, self.adapter[0])

    def doubled(self, x: Tensor, w: Tensor, magnitudes: Magnitudes) -> Tensor:
        matrices = self.matrices(w) * self.input_gain(x, magnitudes)
        x = (x.flatten(1, 2) @ matrices.to(x.dtype)).unflatten(1, x.shape[1:3])
        detail = self._shuffled(x) if self.shuffles else self._from_neighbours(x)
        fine = (detail + x[:, :, None, :, None]).flatten(3, 4).flatten(1, 2)
        y = blur(fine.permute(0, 3, 1, 2), 2, ACTIVATION_GAIN).permute(0, 2, 3, 1)[:, :-1, :-1]
        return clamped(leaky(y + (self.bias * ACTIVATION_GAIN).to(y.dtype)), self.clamp)

    def _shuffled(self, x: Tensor) -> Tensor:
        """[N, height, 2, width, 2, channels]"""
        return self.adapter(x).unflatten(-1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3)

    def _from_neighbours(self, x: Tensor) -> Tensor:
        """Likewise. The adapter's first product runs before the doubling, for the same result."""
        first, second = self.narrowing, self.adapter[1]
        own, other = first.scaled(x.dtype).chunk(2, 1)
        centre = F.linear(x, own, (first.bias * ACTIVATION_GAIN).to(x.dtype))
        beside = F.pad(F.linear(x, other / 2), (0, 0, 1, 1, 1, 1))
        vertical = torch.stack([beside[:, :-2, 1:-1], beside[:, 2:, 1:-1]], 2) + centre[:, :, None]
        horizontal = torch.stack([beside[:, 1:-1, :-2], beside[:, 1:-1, 2:]], 3)
        return second(leaky(vertical[:, :, :, :, None] + horizontal[:, :, None]))


class Block(nn.Module):
    """Returns its features, and the colour that it adds. It reads three rows of w."""

    def __init__(self, settings: FieldSettings, shapes: Shapes, side: int) -> None:
        super().__init__()
        width, is_first = settings.width(side), side == 2 * settings.rendered
        self.side, self.dtype = side, settings.dtype(side, shapes)
        self.conv0 = DoublingLayer(
            settings.features if is_first else settings.width(side // 2), width, settings
        )
        self.conv1 = SteadyLayer(width, width, settings)
        self.torgb = ToRGB(width, shapes.channels, settings.w_width, settings.clamp)

    def forward(
        self, x: Tensor, rows: Sequence[Tensor], magnitudes: Magnitudes
    ) -> tuple[Tensor, Tensor]:
        x = self.conv0.doubled(x.to(self.dtype), rows[0], magnitudes)
        features, color = self._finish(x.flatten(1, 2), rows, magnitudes)
        return features.view_as(x), color.unflatten(1, x.shape[1:3])

    def of_points(
        self, x: Tensor, rows: Sequence[Tensor], magnitudes: Magnitudes
    ) -> tuple[Tensor, Tensor]:
        """The same without the doubling, for [N, points, channels]."""
        return self._finish(
            self.conv0.of_points(x.to(self.dtype), rows[0], magnitudes), rows, magnitudes
        )

    def _finish(
        self, x: Tensor, rows: Sequence[Tensor], magnitudes: Magnitudes
    ) -> tuple[Tensor, Tensor]:
        x = self.conv1.of_points(x, rows[1], magnitudes)
        return x, self.torgb.of_points(x, rows[2])
