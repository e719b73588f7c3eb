"""A PictureTrainer as an outsider writes it: plain torch, and the public API."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyrank
from anyrank import pictures

LATENT = 32


class Settings(pictures.PictureRunSettings):
    width: Annotated[int, anyrank.FIXED] = 256
    """Of the hidden layers."""


class Flags(anyrank.Section):
    contrast: float = 1.0
    """Multiplies every pixel."""


def make_generator(settings: Settings, facts: Mapping[str, Any]) -> nn.Module:
    side, width = settings.data.resolution, settings.width
    shape = (facts["channels"], side, side)
    layers = nn.Linear(LATENT, width), nn.ReLU(), nn.Linear(width, shape[0] * side**2), nn.Tanh()
    return nn.Sequential(*layers, nn.Unflatten(1, shape))


class Sampler(pictures.Sampler):
    contrast = 1.0

    def take_request(self, request: anyrank.SampleRequest) -> None:
        self.contrast = request.own(Flags).contrast

    def inputs(self, seed: int, index: int, subject: pictures.Subject) -> pictures.Inputs:
        source = torch.Generator().manual_seed(anyrank.seed_for(seed, index))
        return (torch.randn(LATENT, generator=source),)

    def render(self, *inputs: Tensor) -> Tensor:
        return self.contrast * self.generator(*inputs)


class GAN(pictures.PictureTrainer[Settings]):
    """Train a fully connected GAN on small pictures."""

    name = "gan"
    schema = Settings
    averaged_generator = "average"
    sample_flags = Flags

    def __init__(self, settings: Settings, data: pictures.Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        pixels, width = data.facts["channels"] * settings.data.resolution**2, settings.width
        self.generator = make_generator(settings, data.facts).to(device)
        self.average = anyrank.frozen_copy(self.generator)
        layers = nn.Flatten(), nn.Linear(pixels, width), nn.LeakyReLU(0.2), nn.Linear(width, 1)
        self.critic = nn.Sequential(*layers).to(device)
        self.g_optimizer = torch.optim.Adam(self.generator.parameters(), 1e-3, (0.5, 0.99))
        self.d_optimizer = torch.optim.Adam(self.critic.parameters(), 1e-3, (0.5, 0.99))

    def step(self, step: anyrank.Step) -> None:
        step.optimize("D", self.d_loss, self.d_optimizer)
        step.optimize("G", self.g_loss, self.g_optimizer)
        anyrank.update_average(self.average, self.generator, 0.99)

    def d_loss(self, micro: anyrank.MicroBatch) -> Tensor:
        real, fake = self.critic(micro.data.images), self.critic(self.fakes(micro.size))
        return (F.softplus(-real) + F.softplus(fake)).mean()

    def g_loss(self, micro: anyrank.MicroBatch) -> Tensor:
        return F.softplus(-self.critic(self.fakes(micro.size))).mean()

    def fakes(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, LATENT, device=self.device))

    @classmethod
    def sampler(
        cls,
        settings: Settings,
        facts: Mapping[str, Any],
        read: anyrank.PartReader,
        device: torch.device,
        truncation: float,
    ) -> Sampler:
        generator = make_generator(settings, facts)
        generator.load_state_dict(read(anyrank.GENERATOR))  # The averaged one.
        return Sampler(generator, [], settings.micro_batch, device)


if __name__ == "__main__":
    anyrank.main(GAN)
