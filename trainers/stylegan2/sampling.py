"""Pictures from a trained style-based generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, seeded
from anyrank.pictures import Inputs, Sampler, Subject, class_names_of
from trainers.stylegan2.generator import StyleGenerator
from trainers.stylegan2.settings import StyleSettings


class StyleSampler(Sampler):
    """A picture has two latents with their labels, and the second's share in each row of w.

    One form thus serves plain samples, interpolation in w and style mixing.
    """

    generator: StyleGenerator

    def __init__(
        self,
        generator: StyleGenerator,
        settings: StyleSettings,
        facts: Mapping[str, Any],
        device: torch.device,
        truncation: float,
    ) -> None:
        names = class_names_of(facts) if generator.shapes.classes else []
        super().__init__(generator, names, settings.micro_batch, device)
        self.truncation = truncation
        self.options = settings.sampling
        self.method = {
            "averaged": settings.ema.kimg > 0,
            "truncation": truncation,
            **settings.sampling.model_dump(),
        }

    def inputs(self, seed: int, index: int, subject: Subject) -> Inputs:
        """Picture `index` has the latent that the original gives to the seed `seed + index`."""
        z = np.random.RandomState((seed + index) % 2**32).randn(1, self.generator.latent)
        label = torch.arange(len(self.class_names)) == (subject.label or 0)
        pair = (torch.from_numpy(z).float().repeat(2, 1), label.float().repeat(2, 1))
        return *pair, torch.zeros(self.generator.rows)

    def file_name(self, seed: int, index: int) -> str:
        return f"seed{seed + index:04d}.png"

    def render(self, *inputs: Tensor) -> Tensor:
        with seeded(self.device, "noise", repr(inputs[0][:, 0, 0].tolist())):
            return self.generator.synthesis(self.styles(*inputs), self.options.noise)

    def styles(self, z: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
        ws = self.generator.styles(z.flatten(0, 1), labels.flatten(0, 1))
        ws = ws[0::2].lerp(ws[1::2], shares[..., None])
        return self.generator.mapping.truncated(ws, self.truncation, self.options.truncation_cutoff)

    def blend(self, first: Inputs, second: Inputs, share: float) -> Inputs:
        return self._between(first, second, torch.full([self.generator.rows], share))

    def mix(self, first: Inputs, second: Inputs, rows: Sequence[int] | None) -> Inputs:
        count = self.generator.rows
        if rows and max(rows) >= count:
            raise Refusal(
                f"This model has no style row {max(rows)}.", f"Name rows from 0 to {count - 1}."
            )
        shares = torch.zeros(count)
        shares[list(rows or self.coarse_rows)] = 1
        return self._between(first, second, shares)

    @property
    def coarse_rows(self) -> range:
        return range(min(7, self.generator.rows // 2))

    def _between(self, first: Inputs, second: Inputs, shares: Tensor) -> Inputs:
        pairs = (torch.stack([a[0], b[0]]) for a, b in zip(first[:2], second[:2], strict=True))
        return *pairs, shares
