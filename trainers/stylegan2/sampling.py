"""Pictures from a trained style-based generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, SampleRequest, seeded
from anyrank.pictures import Calling, Inputs, Portable, Sampler, Subject, class_names_of
from trainers.stylegan2.flags import StyleFlags
from trainers.stylegan2.generator import StyleGenerator
from trainers.stylegan2.layers import Noise
from trainers.stylegan2.projections import Projected, read_projected
from trainers.stylegan2.settings import StyleSettings


class StyleSampler(Sampler):
    """A picture has two latents with their labels, and the second's share in each row of w.

    One form thus serves plain samples, interpolation in w and style mixing. Once it has been given
    projected pictures, the two latents are rows of w already.
    """

    generator: StyleGenerator
    # The names of the inputs that a variant adds.
    other_inputs: tuple[str, ...] = ()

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
        self.facts = facts
        self.projected: list[Projected] = []
        self.truncation = truncation
        self.options = settings.sampling
        self.method = {
            "averaged": settings.ema.is_used,
            "truncation": truncation,
            **settings.sampling.model_dump(),
        }

    def inputs(self, seed: int, index: int, subject: Subject) -> Inputs:
        """Picture `index` has the latent that the original gives to the seed `seed + index`."""
        z = np.random.RandomState((seed + index) % 2**32).randn(1, self.generator.latent)
        if self.projected and subject.label is None and self.class_names:
            subject = Subject(index % len(self.class_names))
        latent, label = torch.from_numpy(z).float(), self.condition(seed, index, subject)[None]
        if index < len(self.projected):
            latent = self.projected[index]["w"][None]
        elif self.projected:
            latent = self.generator.styles(latent.to(self.device), label.to(self.device)).cpu()
        return torch.cat([latent] * 2), label.repeat(2, 1), torch.zeros(self.generator.rows)

    def condition(self, seed: int, index: int, subject: Subject) -> Tensor:
        return (torch.arange(len(self.class_names)) == (subject.label or 0)).float()

    def take_request(self, request: SampleRequest) -> None:
        path = request.own(StyleFlags).projected
        self.projected = read_projected(path) if path else []
        shape = [self.generator.rows, len(self.generator.mapping.w_avg)]
        if other := [
            list(one["w"].shape) for one in self.projected if list(one["w"].shape) != shape
        ]:
            raise Refusal(
                f"{path} has a w of {other[0]}, but this model's is {shape}.",
                "Project the picture with this model.",
            )

    def subjects(self, request: SampleRequest) -> list[Subject]:
        return [Subject()] if self.projected and not request.classes else super().subjects(request)

    def file_name(self, seed: int, index: int) -> str:
        return (
            f"proj{index:02d}.png" if index < len(self.projected) else f"seed{seed + index:04d}.png"
        )

    def render(self, *inputs: Tensor) -> Tensor:
        with seeded(self.device, "noise", repr(inputs[0].flatten(1)[:, 0].tolist())):
            return self.from_styles(self.styles(*inputs[:3]), self.options.noise, *inputs[3:])

    def from_styles(self, ws: Tensor, noise: Noise, *others: Tensor) -> Tensor:
        """`others` are the inputs that a variant adds."""
        return self.generator.synthesis(ws, noise)

    def styles(self, z: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
        ws = z.flatten(0, 1)
        ws = ws if self.projected else self.generator.styles(ws, labels.flatten(0, 1))
        return self.truncated(ws[0::2].lerp(ws[1::2], shares[..., None]))

    def truncated(self, ws: Tensor) -> Tensor:
        return self.generator.mapping.truncated(ws, self.truncation, self.options.truncation_cutoff)

    def portable(self, count: int) -> Portable:
        if self.options.noise == "random":
            raise Refusal("Random noise cannot be checked.", "Add --set sampling.noise=const.")
        stacked, classes = self.stacked(self.examples(count)), len(self.class_names)
        labels, features = stacked[1][:, 0].tensor_split([classes], 1)
        inputs = {"z": stacked[0][:, 0]} | ({"labels": labels.argmax(1)} if classes else {})
        inputs |= {"features": features} if features.numel() else {}
        own = len(inputs)
        inputs |= dict(zip(self.other_inputs, stacked[3:], strict=True))

        def draw(*tensors: Tensor) -> Tensor:
            ws = self.generator.styles(**dict(zip(inputs, tensors[:own], strict=False)))
            return self.from_styles(self.truncated(ws), self.options.noise, *tensors[own:])

        return Portable(Calling(self.generator, draw), inputs, self.render(*stacked))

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
