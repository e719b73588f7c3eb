"""Pictures from a trained FastGAN generator."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyrank import Refusal, seed_for
from anyrank.pictures import Inputs, Portable, Sampler, Subject, class_names_of
from trainers.projected_gan.generator import Generator
from trainers.projected_gan.settings import ProjectedGANSettings

# float32 holds whole numbers up to this.
_NOISE_SEEDS = 2**24


class FastGANSampler(Sampler):
    """A picture has a latent, a label, and the seed of its noise."""

    generator: Generator

    def __init__(
        self,
        generator: Generator,
        settings: ProjectedGANSettings,
        facts: Mapping[str, Any],
        device: torch.device,
        truncation: float,
    ) -> None:
        if truncation != 1:
            raise Refusal("FastGAN normalises z, so truncation would do nothing.", "Leave it out.")
        names = class_names_of(facts) if generator.shapes.classes else []
        super().__init__(generator, names, settings.micro_batch, device)
        self.method = {"averaged": settings.ema.is_used}

    def inputs(self, seed: int, index: int, subject: Subject) -> Inputs:
        """Picture `index` has the latent that the original gives to the seed `seed + index`."""
        z = np.random.RandomState((seed + index) % 2**32).randn(self.generator.latent)
        label = torch.arange(len(self.class_names)) == (subject.label or 0)
        noise_seed = torch.tensor(float((seed + index) % _NOISE_SEEDS))
        return torch.from_numpy(z).float(), label.float(), noise_seed

    def file_name(self, seed: int, index: int) -> str:
        return f"seed{seed + index:04d}.png"

    def render(self, *inputs: Tensor) -> Tensor:
        z, labels, seeds = inputs
        sources = [_source(int(seed)) for seed in seeds.tolist()]

        def planes(x: Tensor) -> Tensor:
            drawn = [torch.randn(1, *x.shape[2:], generator=source) for source in sources]
            return torch.stack(drawn).to(x.device)

        return self.generator(z, labels, planes)

    def blend(self, first: Inputs, second: Inputs, share: float) -> Inputs:
        """With one noise throughout, which would otherwise flicker."""
        z, label, _ = super().blend(first, second, share)
        return z / math.hypot(share, 1 - share), label, torch.zeros(())

    def portable(self, count: int) -> Portable:
        z, labels, seeds = self.stacked(self.examples(count))
        inputs = {"z": z} | ({"labels": labels.argmax(1)} if self.class_names else {})
        return Portable(
            WithStoredNoise(self.generator, inputs), inputs, self.render(z, labels, 0 * seeds)
        )


class WithStoredNoise(nn.Module):
    """With the planes of the seed 0, and spectral norm folded into the weights."""

    def __init__(self, generator: Generator, example: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.generator = copy.deepcopy(generator)
        for module in self.generator.modules():
            if hasattr(module, "weight_orig"):
                nn.utils.remove_spectral_norm(module)
        source, drawn = _source(0), list[Tensor]()

        def draw(x: Tensor) -> Tensor:
            drawn.append(torch.randn(1, *x.shape[2:], generator=source))
            return drawn[-1]

        self.generator(example["z"], example.get("labels"), draw)
        self.planes = nn.ParameterList(drawn).requires_grad_(False)

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        planes = iter(self.planes)
        return self.generator(z, labels, lambda _: next(planes))


def _source(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(seed, "noise"))
