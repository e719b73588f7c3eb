"""Pictures from a trained BigGAN generator."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import seed_for, seeded
from anyrank.pictures import Calling, Inputs, Portable, Sampler, Subject, class_names_of
from common.nn.batch_norm import use_standing_statistics
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes
from trainers.biggan.settings import BigGANSettings

_LIMIT = BigGANSettings.model_fields["latent_limit"]

log = logging.getLogger("anyrank")


def class_names(settings: BigGANSettings, facts: Mapping[str, Any]) -> list[str]:
    return class_names_of(facts) if settings.conditional else []


class BigGANSampler(Sampler):
    """`truncation` is the standard deviation of z."""

    def __init__(
        self,
        settings: BigGANSettings,
        shapes: Shapes,
        names: Sequence[str],
        weights: Mapping[str, Tensor],
        device: torch.device,
        truncation: float,
    ) -> None:
        generator = Generator(settings.generator, shapes)
        generator.load_state_dict(weights)
        super().__init__(generator, names, settings.micro_batch, device)
        self.latent = generator.latent
        self.truncation = truncation
        # A program may have had a setting of this name before there was this one.
        is_ours = type(settings).model_fields["latent_limit"].annotation == _LIMIT.annotation
        self.limit = settings.latent_limit if is_ours else None
        self.method = {
            "averaged": settings.ema.use and settings.ema.decay > 0,
            "truncation": truncation,
            "standing_batches": settings.standing_batches,
        } | ({"latent_limit": self.limit} if self.limit else {})
        with seeded(device, settings.seed, "standing statistics"):
            use_standing_statistics(generator, self._run_random_batch, settings.standing_batches)

    def inputs(self, seed: int, index: int, subject: Subject) -> Inputs:
        source = torch.Generator().manual_seed(seed_for(seed, "latent", index))
        z = torch.randn(self.latent, generator=source)
        if self.limit:
            # Each value keeps its quantile, so that a seed gives about the same picture.
            z = (torch.erf(z / math.sqrt(2)) * math.erf(self.limit / math.sqrt(2))).erfinv()
            z = (z * math.sqrt(2)).clamp(-self.limit, self.limit)
        return self.truncation * z, *self.conditions(subject, source)

    def conditions(self, subject: Subject, source: torch.Generator) -> Inputs:
        return (F.one_hot(torch.tensor(subject.label or 0), len(self.class_names) or 1).float(),)

    def blend(self, first: Inputs, second: Inputs, share: float) -> Inputs:
        # A straight line between two latents would shorten them, and so truncate.
        z, *conditions = super().blend(first, second, share)
        return z / math.hypot(share, 1 - share), *conditions

    def portable(self, count: int) -> Portable:
        if self.limit:
            log.warning("latent_limit is not built in: give the exported model such latents.")
        z, weights, *features = stacked = self.stacked(self.examples(count))
        inputs = {"z": z / (self.truncation or 1)}
        inputs |= {"labels": weights.argmax(1)} if self.class_names else {}
        inputs |= {"features": features[0]} if features else {}

        def draw(*tensors: Tensor) -> Tensor:
            given = dict(zip(inputs, tensors, strict=True))
            labels = given.get("labels", torch.zeros_like(given["z"][:, 0], dtype=torch.int64))
            return self.generator(self.truncation * given["z"], labels, given.get("features"))

        return Portable(Calling(self.generator, draw), inputs, self.render(*stacked))

    def _run_random_batch(self) -> None:
        seed, labels = int(torch.randint(2**62, ())), torch.randint(2**31, (self.batch,)).tolist()
        subjects = self.classes()
        inputs = [self.inputs(seed, n, subjects[y % len(subjects)]) for n, y in enumerate(labels)]
        self.render(*self.stacked(inputs))
