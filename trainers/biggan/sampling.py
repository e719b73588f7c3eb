"""Pictures from a trained generator."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data.picture_output import (
    choose_labels,
    class_folder,
    save_grid,
    save_picture,
    to_pixels,
)
from common.nn.batch_norm import use_standing_statistics
from common.training.seeds import seed_for, seeded
from common.training.trainer import SampleRequest
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes
from trainers.biggan.settings import BigGANSettings

_PREVIEW_SIDE = 10
_MOST_IN_GRID = 400


def shapes_of(settings: BigGANSettings, facts: Mapping[str, Any]) -> Shapes:
    """An unconditional model has a single class that every picture belongs to."""
    return Shapes(settings.data.resolution, facts["channels"], len(_classes(settings, facts)) or 1)


class Sampler:
    """Takes over `generator`. `truncation` is the standard deviation of z."""

    def __init__(
        self,
        generator: Generator,
        settings: BigGANSettings,
        facts: Mapping[str, Any],
        device: torch.device,
        truncation: float = 1.0,
    ) -> None:
        self.generator = generator.to(device).eval().requires_grad_(False)
        self.settings = settings
        self.class_names = _classes(settings, facts)
        self.device = device
        self.truncation = truncation
        with seeded(device, settings.seed, "standing statistics"):
            use_standing_statistics(generator, self._run_random_batch, settings.standing_batches)

    def generate(self, seed: int, labels: Sequence[int]) -> Iterator[Tensor]:
        """uint8 pictures. The latent of each depends only on the seed and its index."""
        for start in range(0, len(labels), self.settings.micro_batch):
            chunk = torch.tensor(labels[start : start + self.settings.micro_batch])
            z = torch.stack([self._latent(seed, start + offset) for offset in range(len(chunk))])
            yield from to_pixels(self.generator(z.to(self.device), chunk.to(self.device)))

    def write_preview(self, path: Path) -> Path:
        """One row for each of up to ten classes, with the same latents every time."""
        classes = len(self.class_names) or 1
        rows = [row * classes // _PREVIEW_SIDE for row in range(_PREVIEW_SIDE)]
        labels = [label for label in rows for _ in range(_PREVIEW_SIDE)]
        save_grid(torch.stack(list(self.generate(self.settings.seed, labels))), _PREVIEW_SIDE, path)
        return path

    def write_files(self, request: SampleRequest) -> None:
        chosen = choose_labels(request.classes, self.class_names)
        labels = [chosen[index % len(chosen)] for index in range(request.count)]
        for_grid = []
        for index, pixels in enumerate(self.generate(request.seed, labels)):
            label = labels[index]
            folder = class_folder(label, self.class_names[label]) if self.class_names else ""
            save_picture(pixels, request.out / folder / f"seed{request.seed}-{index:06d}.png")
            if request.grid and index < _MOST_IN_GRID:
                for_grid.append(pixels)
        if request.grid:
            by_class = 1 < len(chosen) <= 2 * _PREVIEW_SIDE
            columns = len(chosen) if by_class else math.ceil(len(for_grid) ** 0.5)
            save_grid(torch.stack(for_grid), columns, request.grid)

    def _latent(self, seed: int, index: int) -> Tensor:
        source = torch.Generator().manual_seed(seed_for(seed, "latent", index))
        return self.truncation * torch.randn(self.generator.latent, generator=source)

    def _run_random_batch(self) -> None:
        z = self.truncation * torch.randn(self.settings.micro_batch, self.generator.latent)
        labels = torch.randint(len(self.class_names) or 1, (len(z),))
        self.generator(z.to(self.device), labels.to(self.device))


def _classes(settings: BigGANSettings, facts: Mapping[str, Any]) -> list[str]:
    return list(facts["classes"]) if settings.conditional else []
