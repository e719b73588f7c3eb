"""Finding the w whose picture looks most like a photo."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import ProjectRequest, Refusal, seeded
from anyrank.pictures import Subject, save_animation, save_picture
from common.pacing import Pace
from common.pictures.data.decoding import Unreadable, decode
from common.pictures.sampling.sampler import as_pixels
from common.pictures.scores.perceptual import PerceptualDistance
from trainers.stylegan2.projections import Projected, write_projected
from trainers.stylegan2.sampling import StyleSampler
from trainers.stylegan2.settings import StyleSettings

_LATENTS, _LATENT_SEED = 10_000, 123
_NOISE_WEIGHT = 1e5
_MOST_FRAMES = 1000

log = logging.getLogger("anyrank")


class Projection:
    """StyleGAN2's: one w for all layers. The noise is fitted with it, and then thrown away."""

    def __init__(
        self,
        sampler: StyleSampler,
        distance: PerceptualDistance,
        pixels: Tensor,
        subjects: list[Subject],
    ) -> None:
        self.sampler = sampler
        self.distance = distance
        self.pixels = pixels
        self.target = pixels[None].to(sampler.device) / 127.5 - 1
        self.wanted = distance.embed(self.target)
        self.subjects = subjects

    def begin(self) -> Projected:
        """At the mean w. Of several classes, at that which looks most like the photo."""
        means = [self.mean_of(subject, 64)[0] for subject in self.subjects[1:] and self.subjects]
        best = np.argmin([self.gap(self.render(mean)) for mean in means] or [0])
        start, self.spread = self.mean_of(self.subjects[best], _LATENTS)
        return start

    def steps(self, start: Projected, count: int) -> Iterator[Projected]:
        G, w = self.sampler.generator, start["w"][:1].clone().requires_grad_()
        own = {name: b for name, b in G.synthesis.named_buffers() if name.endswith("noise_const")}
        planes = {name: torch.randn_like(b).requires_grad_() for name, b in own.items()}
        optimizer = torch.optim.Adam([w, *planes.values()])
        for t in np.arange(count) / count:
            optimizer.param_groups[0]["lr"] = learning_rate(t)
            jitter = 0.05 * self.spread * max(0, 1 - t / 0.75) ** 2 * torch.randn_like(w)
            with torch.enable_grad():
                ws = (w + jitter).expand(1, G.rows, -1)
                images = torch.func.functional_call(G.synthesis, planes, (ws, "const"))
                roughness = sum(map(correlation_in, planes.values()))
                optimizer.zero_grad()
                (self.loss(images) + _NOISE_WEIGHT * roughness).backward()
            optimizer.step()
            for plane in planes.values():
                plane.sub_(plane.mean()).mul_(plane.square().mean().rsqrt())
            yield {"w": w.detach().clone().expand(G.rows, -1)}

    def write_more(self, found: Projected, folder: Path, video: bool) -> None:
        return

    def mean_of(self, subject: Subject, count: int) -> tuple[Projected, float]:
        """And how far a w lies from it, typically."""
        sampler, G = self.sampler, self.sampler.generator
        z = torch.from_numpy(np.random.RandomState(_LATENT_SEED).randn(count, G.latent)).float()
        some = torch.stack([sampler.condition(0, n, subject) for n in range(min(count, 100))])
        conditions = some[torch.arange(count) % len(some)]
        w = G.styles(z.to(sampler.device), conditions.to(sampler.device))[:, 0]
        spread = float((w - w.mean(0)).square().sum(1).mean().sqrt())
        return {"w": w.mean(0).expand(G.rows, -1)}, spread

    def render(self, found: Projected) -> Tensor:
        others = (found[name][None] for name in self.sampler.other_inputs if name in found)
        return self.sampler.from_styles(found["w"][None], "const", *others)

    def loss(self, images: Tensor) -> Tensor:
        return (self.distance.embed(images) - self.wanted).square().sum()

    def gap(self, images: Tensor) -> float:
        return float(Projection.loss(self, images))


def learning_rate(t: float) -> float:
    """When a share `t` of the steps is done."""
    return 0.1 * min(1, t / 0.05) * (1 - math.cos(math.pi * min(1, (1 - t) / 0.25))) / 2


def correlation_in(plane: Tensor) -> Tensor:
    """Between neighbours at every scale, which keeps the picture from hiding in the noise."""
    x = plane[None, None]
    here = sum((x * x.roll(1, axis)).mean().square() for axis in (2, 3))
    is_last = min(plane.shape) <= 8
    return cast(Tensor, here) + (0 if is_last else correlation_in(F.avg_pool2d(x, 2)[0, 0]))


@torch.no_grad()
def project(
    kind: type[Projection], settings: StyleSettings, sampler: StyleSampler, request: ProjectRequest
) -> None:
    targets = {out: _read(photo, settings, sampler) for out, photo in request.photos.items()}
    subjects = sampler.classes(request.classes)
    distance = PerceptualDistance(settings.perceptual, sampler.device)
    for folder, pixels in targets.items():
        projection, frames = kind(sampler, distance, pixels, subjects), []
        pace, every = Pace("Projecting", request.steps), -(-request.steps // _MOST_FRAMES)
        with seeded(sampler.device, request.seed, "projection"):
            found = start = projection.begin()
            for step, found in enumerate(projection.steps(start, request.steps)):
                pace.reached(step)
                if request.video and step % every == 0:
                    frames.append(found)
        save_picture(pixels, folder / "target.png")
        save_picture(as_pixels(projection.render(found))[0], folder / "proj.png")
        write_projected(found, folder)
        if request.video:
            pairs = (torch.cat([pixels, as_pixels(projection.render(f))[0]], 2) for f in frames)
            save_animation(pairs, folder / "proj.mp4", fps=10)
        projection.write_more(found, folder, request.video)
        before, after = (projection.gap(projection.render(point)) for point in (start, found))
        log.info(
            "%s: distance %.4g by %s, from %.4g at the mean.", folder, after, distance.name, before
        )


def _read(photo: Path, settings: StyleSettings, sampler: StyleSampler) -> Tensor:
    data = settings.data.model_copy(update={"filter": "lanczos"})
    try:
        return torch.tensor(
            decode(photo.read_bytes(), data, sampler.generator.shapes.channels).pixels
        )
    except (OSError, Unreadable) as error:
        raise Refusal(f"Cannot read {photo}: {error}.", "Name pictures to project.") from None
