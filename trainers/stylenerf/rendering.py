"""Volume rendering: where rays are sampled, and how much each sample counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.nn.constants import constant
from trainers.stylenerf.cameras import Rays
from trainers.stylenerf.fields import Probe
from trainers.stylenerf.settings import CameraSettings, RenderingSettings

Field = Callable[[Tensor], Probe]

_FLOOR = 1e-5


class Samples(NamedTuple):
    """One pass of a field, [N, rays, samples, ...]. `places` are depths, or inverse radii."""

    places: Tensor
    hidden: Tensor
    weights: Tensor

    def total(self) -> Tensor:
        return (self.weights[..., None] * self.hidden).sum(2)


class Traced(NamedTuple):
    """`leftover` is the share of each ray that passes through the foreground."""

    coarse: Samples
    fine: Samples
    leftover: Tensor

    @property
    def depth(self) -> Tensor:
        """Not divided by the opacity."""
        coarse, fine, _ = self
        return (coarse.weights * coarse.places + fine.weights * fine.places).sum(2)


@dataclass(frozen=True)
class Renderer:
    """`jitters`, as in training, makes the places random and adds noise to the densities."""

    camera: CameraSettings
    settings: RenderingSettings
    jitters: bool = False

    def foreground(self, field: Field, rays: Rays) -> Traced:
        speed = rays.directions.norm(dim=-1, keepdim=True)
        depths = self.spread(*self.camera.depth, self.settings.samples, rays)
        coarse = self._probe(field, rays.at(depths))
        with torch.no_grad():
            rough = weights_of(coarse.density, depths.diff() * speed)
            finer = important_depths(depths, rough, self.jitters)
        fine = self._probe(field, rays.at(finer))
        # ONNX's sort is stable without being asked.
        stability: dict[str, Any] = {} if torch.compiler.is_exporting() else {"stable": True}
        merged, order = torch.cat([depths, finer], 2).sort(**stability)
        density = torch.cat([coarse.density, fine.density], 2).gather(2, order)
        weights = weights_of(density, merged.diff() * speed)
        # The weights go back to their samples, which spares sorting the far larger hidden layers.
        of_coarse, of_fine = F.pad(weights[..., :-1], (0, 1)).gather(2, order.argsort()).chunk(2, 2)
        return Traced(
            Samples(depths, coarse.hidden, of_coarse),
            Samples(finer, fine.hidden, of_fine),
            weights[..., -1],
        )

    def background(self, field: Field, rays: Rays) -> Samples:
        places = self.spread(
            self.camera.background_start, 0, self.settings.background_samples, rays
        )
        probe = self._probe(field, rays.beyond(places))
        return Samples(places, probe.hidden, weights_of(probe.density, -places.diff()))

    def spread(self, first: float, last: float, count: int, rays: Rays) -> Tensor:
        """Evenly, ends included; or each anywhere between the midpoints to its neighbours."""
        shape, device = (*rays.directions.shape[:2], count), rays.directions.device
        even = torch.linspace(first, last, count, device=device)
        if not self.jitters:
            return even.expand(shape)
        edges = torch.cat([even[:1], _midpoints(even), even[-1:]])
        return edges[:-1].lerp(edges[1:], torch.rand(shape, device=device))

    def _probe(self, field: Field, points: Tensor) -> Probe:
        density, hidden = field(points)
        if self.jitters:
            density = density + self.settings.density_noise * torch.randn_like(density)
        return Probe(density.relu(), hidden)


def weights_of(density: Tensor, intervals: Tensor) -> Tensor:
    """Of ordered samples. The last has no interval, and gets whatever is left of the ray."""
    reaching = _running_sums(-density[..., :-1] * intervals).exp()
    return reaching - F.pad(reaching[..., 1:], (0, 1))


def important_depths(depths: Tensor, weights: Tensor, random: bool) -> Tensor:
    """As many again, distributed like the weights of all but the outermost."""
    count, edges, masses = depths.shape[-1], _midpoints(depths), weights[..., 1:-1] + _FLOOR
    below = _running_sums(masses / masses.sum(-1, keepdim=True))
    even = torch.linspace(0, 1, count, device=depths.device).expand_as(depths)
    shares = torch.rand(depths.shape, device=depths.device) if random else even.contiguous()
    if torch.compiler.is_exporting():
        found = (below[..., None, :] < shares[..., None]).sum(-1)  # ONNX has no searchsorted.
    else:
        found = torch.searchsorted(below, shares)
    low, high = (found - 1).clamp(min=0), found.clamp(max=count - 2)
    mass = below.gather(-1, high) - below.gather(-1, low)
    within = (shares - below.gather(-1, low)) / torch.where(mass < _FLOOR, 1, mass)
    return edges.gather(-1, low).lerp(edges.gather(-1, high), within)


def _midpoints(values: Tensor) -> Tensor:
    return (values[..., 1:] + values[..., :-1]) / 2


def _running_sums(values: Tensor) -> Tensor:
    """From a leading 0 on. As a product, since cumsum is not deterministic on CUDA."""
    return values @ _triangle(values.shape[-1], values.dtype, values.device)


@constant
def _triangle(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(count, count + 1, dtype=dtype, device=device).triu(1)
