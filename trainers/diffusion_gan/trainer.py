"""Diffusion-GAN: StyleGAN2 whose discriminator sees diffused pictures and their timesteps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import TypeVar

from anyrank import Layer, Step, Tensors, seeded
from anyrank.pictures import Pictures
from trainers.diffusion_gan.chain import Chain
from trainers.diffusion_gan.settings import DiffusionGANSettings
from trainers.stylegan2.discriminator import Discriminator
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.snapshots import Snapshot
from trainers.stylegan2.trainer import StyleGAN2

S = TypeVar("S", bound=DiffusionGANSettings, default=DiffusionGANSettings)

_EMBEDDING = "mapping.embed.weight"
_ORIGINAL_NAMES = {
    "beta_schedule": "chain.schedule",
    "beta_start": "chain.beta_start",
    "beta_end": "chain.beta_end",
    "t_min": "chain.t_min",
    "t_max": "chain.t_max",
    "noise_std": "chain.noise",
    "ts_dist": "chain.timesteps",
}
_ORIGINAL_AUGMENTATIONS = {"no": "none", "ada": "bgc", "diff": "diffaugment"}


class DiffusionGAN(StyleGAN2[S]):
    """Train StyleGAN2 against a discriminator that sees through a chain of adaptive length."""

    name = "diffusion_gan"
    traceable = True
    schema = DiffusionGANSettings

    def __init__(self, settings: S, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.chain = Chain(settings.chain, float(self.strength))

    def step(self, step: Step) -> None:
        step.log("chain_length", self.chain.length)
        super().step(step)

    def disturb(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = super().disturb(images, labels)
        diffused, t = self.chain(images)
        return diffused, torch.cat([labels, t], 1)

    @property
    def uses_strength(self) -> bool:
        return True

    def adapt(self, step: Step) -> None:
        super().adapt(step)
        self.chain.rebuild(float(self.strength))

    @classmethod
    def make_discriminator(cls, settings: S, shapes: Shapes) -> Discriminator:
        with_timestep = dataclasses.replace(shapes, classes=shapes.classes + 1)
        return super().make_discriminator(settings, with_timestep)

    def fit_weights(self, offered: Tensors) -> Tensors:
        """A conditional D that never saw timesteps starts by ignoring them."""
        offered = super().fit_weights(offered)
        D, G = offered.get("D", {}), offered.get("G", {})
        if _EMBEDDING in D and _EMBEDDING in G and D[_EMBEDDING].shape[1] == G[_EMBEDDING].shape[1]:
            return offered | {"D": D | {_EMBEDDING: F.pad(D[_EMBEDDING], (0, 1))}}
        return offered

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        given = snapshot.pipeline.arguments if snapshot.pipeline else {}
        return super().continues(snapshot) and "t_max" in given

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        given = snapshot.pipeline.arguments if snapshot.pipeline else {}
        layer = super().settings_from(snapshot)
        del layer["augment"]
        if (kind := str(given.get("aug")).lower()) in _ORIGINAL_AUGMENTATIONS:
            layer["augment"] = _ORIGINAL_AUGMENTATIONS[kind]
        if given.get("ada_maxp") is not None:
            layer["augment_limit"] = given["ada_maxp"]
        return layer | chain_settings_of(given)

    @classmethod
    def parts_from(cls, snapshot: Snapshot, settings: S) -> Tensors:
        with seeded(torch.device("cpu"), settings.seed, "imported pool"):
            chain = Chain(settings.chain, snapshot.p)
        return super().parts_from(snapshot, settings) | {"chain": chain.state_dict()}


def chain_settings_of(arguments: Mapping[str, Any]) -> Layer:
    names = _ORIGINAL_NAMES.items()
    return {ours: arguments[name] for name, ours in names if arguments.get(name) is not None}
