"""Diffusion-ProjectedGAN: the discriminators see diffused features, but not their timesteps."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from anyrank import Layer, Step, Tensors, seeded
from anyrank.pictures import Pictures
from trainers.diffusion_gan.settings import ChainSettings
from trainers.diffusion_gan.trainer import chain_settings_of
from trainers.diffusion_projected_gan.chain import FeatureChain
from trainers.diffusion_projected_gan.importing import diffusion_in, feature_network_in
from trainers.projected_gan.settings import ProjectedGANSettings
from trainers.projected_gan.trainer import ProjectedGAN
from trainers.stylegan2.ada.strength import Strength
from trainers.stylegan2.settings import StrengthSettings
from trainers.stylegan2.snapshots import Snapshot


class DiffusionProjectedGANSettings(ProjectedGANSettings):
    strength: StrengthSettings = StrengthSettings(kimg=100)
    chain: ChainSettings = ChainSettings(beta_end=0.01, t_min=5, t_max=500, noise=0.5)
    diffuse: Literal["first", "last"] = "first"
    """Whether the features are diffused before they are mixed, or after."""


class DiffusionProjectedGAN(ProjectedGAN[DiffusionProjectedGANSettings]):
    """Train ProjectedGAN through a diffusion chain of adaptive length."""

    name = "diffusion_projected_gan"
    traceable = True
    schema: ClassVar[type[DiffusionProjectedGANSettings]] = DiffusionProjectedGANSettings

    def __init__(
        self, settings: DiffusionProjectedGANSettings, data: Pictures, device: torch.device
    ) -> None:
        super().__init__(settings, data, device)
        self.strength = Strength(settings.strength)
        self.chain = FeatureChain(settings.chain, float(self.strength))

    def step(self, step: Step) -> None:
        step.log("chain_length", self.chain.length)
        super().step(step)
        step.log("p", float(self.strength))
        if (step.index + 1) % self.settings.strength.interval == 0:
            self.strength.adapt(self.settings, step.samples_seen, len(self.data))
            self.chain.rebuild(float(self.strength))

    def mixed(self, maps: list[Tensor]) -> list[Tensor]:
        if self.settings.diffuse == "first":
            return super().mixed(list(map(self.chain.disturbed, maps)))
        return list(map(self.chain.disturbed, super().mixed(maps)))

    def watch(self, real_logits: Tensor) -> None:
        self.strength.watch(real_logits)

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        return super().continues(snapshot) and diffusion_in(snapshot) is not None

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        diffusion, features = diffusion_in(snapshot), feature_network_in(snapshot)
        assert diffusion and features
        layer = super().settings_from(snapshot) | chain_settings_of(diffusion.arguments)
        return layer | {"diffuse": features.attributes.get("d_pos", "first")}

    @classmethod
    def parts_from(cls, snapshot: Snapshot, settings: DiffusionProjectedGANSettings) -> Tensors:
        strength = Strength(settings.strength)
        strength.p.fill_(snapshot.p)
        with seeded(torch.device("cpu"), settings.seed, "imported pool"):
            chain = FeatureChain(settings.chain, snapshot.p)
        return {"strength": strength.state_dict(), "chain": chain.state_dict()}
