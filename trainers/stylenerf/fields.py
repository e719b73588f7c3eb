"""The foreground and background radiance fields, under the original's key names."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.stylegan2.layers import ToRGB
from trainers.stylenerf.layers import Linear, StyledLinear
from trainers.stylenerf.settings import FieldSettings


class Probe(NamedTuple):
    """What a field has at [N, rays, samples] points: raw densities, and its last hidden layer."""

    density: Tensor
    hidden: Tensor


class Values(NamedTuple):
    color: Tensor
    features: Tensor


def encoded(points: Tensor, frequencies: int) -> Tensor:
    """For each octave, the sines of all coordinates and then their cosines."""
    octaves = math.pi * 2.0 ** torch.arange(frequencies, device=points.device)
    # With the points along the last axis, these few channels are computed in long runs.
    angles = octaves[:, None, None, None] * points.flatten(0, -2).T.contiguous()
    return (
        torch.cat([angles.sin(), angles.cos()], 1).flatten(0, 2).T.unflatten(0, points.shape[:-1])
    )


class Foreground(nn.Module):
    """It reads `rows` rows of w: one for each layer, then for density, then for features."""

    def __init__(self, settings: FieldSettings, channels: int) -> None:
        super().__init__()
        width, w_width = settings.field_width, settings.w_width
        self.frequencies, self.rows = settings.frequencies, settings.field_layers + 2
        self.settings = settings
        self.fc_in = StyledLinear(6 * settings.frequencies, width, w_width)
        self.blocks = nn.ModuleList(
            StyledLinear(width, width, w_width) for _ in range(1, settings.field_layers)
        )
        self.sigma_out = ToRGB(width, 1, w_width, None)
        self.feat_out = ToRGB(width, settings.features, w_width, None)
        self.to_rgb = Linear(settings.features, channels)

    def forward(self, points: Tensor, rows: Sequence[Tensor]) -> Probe:
        hidden = encoded(points, self.frequencies).flatten(1, -2)
        for layer, w in zip([self.fc_in, *self.blocks], rows, strict=False):
            hidden = layer(hidden, w)
        learned = self.sigma_out.of_points(hidden, rows[self.rows - 2]).view(points.shape[:-1])
        density = self.settings.density_gain * learned
        if peak := self.settings.ball_density:
            density = density + peak * (1 - points.norm(dim=-1) / self.settings.ball_radius)
        return Probe(density, hidden.unflatten(1, points.shape[1:-1]))

    def values(
        self, hidden: Tensor, rows: Sequence[Tensor], opacity: Tensor | None = None
    ) -> Values:
        """Of [N, points, width]; or of sums along rays, whose weights add up to `opacity`."""
        features = self.feat_out.of_points(hidden, rows[self.rows - 1])
        return _with_color(features, self.feat_out.bias, self.to_rgb, opacity)


class Background(nn.Module):
    """It has a latent of its own, and no styles."""

    def __init__(self, settings: FieldSettings, channels: int) -> None:
        super().__init__()
        width, self.frequencies = settings.background_width, settings.frequencies
        self.fc_in = nn.Linear(8 * settings.frequencies + settings.background_latent, width)
        self.blocks = nn.ModuleList(
            nn.Linear(width, width) for _ in range(1, settings.background_layers)
        )
        self.sigma_out = nn.Linear(width, 1)
        self.feat_out = nn.Linear(width, settings.features)
        self.to_rgb = Linear(settings.features, channels)

    def forward(self, points: Tensor, latent: Tensor) -> Probe:
        of_points, of_latent = self.fc_in.weight.tensor_split([8 * self.frequencies], 1)
        offset = F.linear(latent, of_latent, self.fc_in.bias)[:, None, None]
        hidden = (F.linear(encoded(points, self.frequencies), of_points) + offset).relu()
        for layer in self.blocks:
            hidden = layer(hidden).relu()
        return Probe(self.sigma_out(hidden)[..., 0], hidden)

    def values(self, hidden: Tensor, opacity: Tensor | None = None) -> Values:
        return _with_color(self.feat_out(hidden), self.feat_out.bias, self.to_rgb, opacity)


def _with_color(features: Tensor, bias: Tensor, to_rgb: Linear, opacity: Tensor | None) -> Values:
    """Both heads are affine, so a ray can be summed first: only their biases need its opacity."""
    if opacity is None:
        return Values(to_rgb(features), features)
    lacking = opacity[..., None] - 1
    features = torch.addcmul(features, lacking, bias)
    return Values(torch.addcmul(to_rgb(features), lacking, to_rgb.bias), features)
