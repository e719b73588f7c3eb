"""Finding the styles, the background and the camera whose picture looks most like a photo."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import write_atomically
from anyrank.pictures import Subject, save_animation
from common.pictures.sampling.sampler import as_pixels
from trainers.stylegan2.projection import Projection, learning_rate
from trainers.stylegan2.projections import Projected
from trainers.stylenerf.cameras import camera_at
from trainers.stylenerf.sampling import NeRFSampler
from trainers.stylenerf.views import orbit

_YAWS, _POLARS, _ORBIT_FRAMES = 9, 3, 60


class NeRFProjection(Projection):
    """Each layer gets a w of its own."""

    sampler: NeRFSampler

    def begin(self) -> Projected:
        """With the camera from which the mean looks most like the photo."""
        start, camera = super().begin(), self.sampler.synthesis.settings.camera
        poses = itertools.product(
            np.linspace(*camera.yaw, _YAWS), np.linspace(*camera.polar, _POLARS)
        )
        cameras = (camera_at(*pose, camera.fov).to(self.sampler.device) for pose in poses)
        views = (start | {"camera": each} for each in cameras)
        return min(views, key=lambda view: float(self.loss(self.render(view))))

    def steps(self, start: Projected, count: int) -> Iterator[Projected]:
        w, background = (start[name].clone().requires_grad_() for name in ("w", "background"))
        pose, lens = start["camera"][:2].clone().requires_grad_(), start["camera"][2:]
        optimizer = torch.optim.Adam([{"params": [w, background]}, {"params": [pose]}])
        for t in np.arange(count) / count:
            for group, share in zip(optimizer.param_groups, (0.3, 0.1), strict=True):
                group["lr"] = share * learning_rate(t)
            with torch.enable_grad():
                found = {"w": w, "background": background, "camera": torch.cat([pose, lens])}
                optimizer.zero_grad()
                self.loss(self.render(found)).backward()
            optimizer.step()
            yield {name: tensor.detach().clone() for name, tensor in found.items()}

    def write_more(self, found: Projected, folder: Path, video: bool) -> None:
        np.save(file := io.BytesIO(), found["w"][None].cpu().numpy())
        write_atomically(folder / "latent_last.npy", file.getvalue())
        if video:
            camera = self.sampler.synthesis.settings.camera
            views = (
                found | {"camera": orbit(camera, n / _ORBIT_FRAMES)} for n in range(_ORBIT_FRAMES)
            )
            save_animation(
                (as_pixels(self.render(view))[0] for view in views), folder / "orbit.mp4"
            )

    def mean_of(self, subject: Subject, count: int) -> tuple[Projected, float]:
        (mean, spread), settings = super().mean_of(subject, count), self.sampler.synthesis.settings
        camera = settings.camera
        middle = camera_at(sum(camera.yaw) / 2, sum(camera.polar) / 2, camera.fov)
        others = {"background": torch.zeros(settings.generator.background_latent), "camera": middle}
        return mean | {name: t.to(self.sampler.device) for name, t in others.items()}, spread

    def loss(self, images: Tensor) -> Tensor:
        return super().loss(images) + 10 * F.mse_loss(images, self.target)
