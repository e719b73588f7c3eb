"""A small denoising diffusion model (Ho, Jain and Abbeel, 2020), with sampling and export.

torchrun --nproc_per_node=2 -m diffusion [--data FOLDER_OF_PNGS]
anyrank sample runs/diffusion-* --trainer diffusion
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import anyrank

SIDE, LEVELS = 16, 100
BETAS = torch.linspace(1e-3, 0.15, LEVELS)
KEPT = (1 - BETAS).cumprod(0)


class Settings(anyrank.RunSettings):
    width: Annotated[int, anyrank.FIXED] = 24
    """Channels of the network."""
    lr: float = 3e-3
    """Adam's learning rate, after 100 steps of warming up."""


class Pictures(torch.utils.data.Dataset[Tensor]):
    """A folder's PNG files, mirrored at random; without a folder, rings."""

    def __init__(self, folder: str | None) -> None:
        self.files = None if folder is None else sorted(Path(folder).rglob("*.png"))

    def __len__(self) -> int:
        return 1000 if self.files is None else len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        if self.files is None:
            x, y = torch.linspace(-1, 1, SIDE) + 0.4 * (torch.rand(2, 1) - 0.5)
            radius = 0.35 + 0.3 * index / len(self)
            return 2 * torch.exp(-60 * (x.hypot(y[:, None]) - radius).square())[None] - 1
        with Image.open(self.files[index]) as picture:
            pixels = torch.from_numpy(np.array(picture.convert("L").resize((SIDE, SIDE))))[None]
        return (pixels.flip(2) if torch.rand(()) < 0.5 else pixels) / 127.5 - 1


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)
        self.level = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, 1, d, d))
            for d in (1, 2, 4, 2, 1)
        )

    def forward(self, noisy: Tensor, t: Tensor) -> Tensor:
        x, level = self.first(noisy), self.level(4 * t[:, None] / LEVELS)[:, :, None, None]
        for block in self.blocks:
            x = x + block(x + level)
        return self.last(x)

    def generate(self, count: int) -> Tensor:
        x = torch.randn(count, 1, SIDE, SIDE, device=self.first.weight.device)
        for t in reversed(range(LEVELS)):
            noise = self(x, torch.full([count], t, device=x.device))
            x = (x - BETAS[t] / (1 - KEPT[t]).sqrt() * noise) / (1 - BETAS[t]).sqrt()
            x = x + (t > 0) * BETAS[t].sqrt() * torch.randn_like(x)
        return x


class Diffusion(anyrank.Trainer[Settings, anyrank.TorchData]):
    """Train a denoising diffusion model on small grey pictures."""

    name = "diffusion"
    schema = Settings

    def __init__(self, settings: Settings, data: anyrank.TorchData, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.model = Denoiser(settings.width).to(device)
        self.average = anyrank.frozen_copy(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), settings.lr)
        self.kept = KEPT.to(device)

    @classmethod
    def open_data(cls, settings: Settings, world: anyrank.World) -> anyrank.TorchData:
        return anyrank.TorchData(Pictures(settings.data.path))

    def step(self, step: anyrank.Step) -> None:
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * min(1, (step.index + 1) / 100)
        step.optimize("denoise", self.loss, self.optimizer)
        anyrank.update_average(self.average, self.model, min(0.99, step.index / (step.index + 9)))

    def loss(self, micro: anyrank.MicroBatch) -> Tensor:
        t = torch.randint(LEVELS, [micro.size], device=self.device)
        kept, noise = self.kept[t, None, None, None], torch.randn_like(micro.data)
        return F.mse_loss(
            self.model(kept.sqrt() * micro.data + (1 - kept).sqrt() * noise, t), noise
        )

    def preview(self, stem: Path) -> Path:
        return anyrank.save_images(self.average.generate(9), stem.with_suffix(".png"))

    @classmethod
    def exported(
        cls, settings: Settings, model: anyrank.StoredModel, device: torch.device
    ) -> dict[str, nn.Module]:
        return {"generator": model.load("average", Denoiser(settings.width)).to(device)}

    @classmethod
    def sample(
        cls, settings: Settings, model: anyrank.StoredModel, request: anyrank.SampleRequest
    ) -> None:
        request.allow_only()
        network = model.load("average", Denoiser(settings.width)).to(request.device)
        anyrank.save_images(network.generate(request.count), request.out / "samples.png")


if __name__ == "__main__":
    anyrank.main(Diffusion)
