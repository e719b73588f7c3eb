"""IC-GAN takes StyleGAN2's step, with an instance's features after each label."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, cast

import torch
from pydantic import model_validator
from torch import Tensor
from typing_extensions import Self

from anyrank import Layer, PartReader, Tensors, World, numpy_generator, untraced
from anyrank.pictures import Drawing, PictureBatch
from trainers.icgan.bank import Bank
from trainers.icgan.examples import BANK
from trainers.icgan.instances import Instances
from trainers.icgan.settings import InstanceRunSettings
from trainers.icgan_stylegan2.original_config import settings_for_instances
from trainers.icgan_stylegan2.sampling import InstanceStyleSampler
from trainers.stylegan2 import original_config
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.settings import Augmentation, StyleGAN2Settings
from trainers.stylegan2.snapshots import Snapshot
from trainers.stylegan2.trainer import StyleGAN2

_EMBEDDING = "mapping.embed_feats.weight"


class ICGANStyleGAN2Settings(InstanceRunSettings, StyleGAN2Settings):
    takes_any_picture = True

    augment: Augmentation = "none"
    """For every input of D: none, diffaugment, or one of ADA's pipelines, such as bgc."""

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.subset:
            raise ValueError("instances need all the pictures; in place of subset, name a list")
        return self


S = ICGANStyleGAN2Settings


class ICGANStyleGAN2(StyleGAN2[S]):
    """Train IC-GAN on StyleGAN2, which makes pictures like a given one."""

    name = "icgan_stylegan2"
    traceable = True
    schema: ClassVar[type[S]] = S
    sampler_class = InstanceStyleSampler
    data: Instances

    def __init__(self, settings: S, data: Instances, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.instances = Bank.for_training(data, self.shapes.classes)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """A fake's label and features come from one neighbourhood, as a real picture's do."""
        labels, features = untraced(self._draw_instances, count)
        z = torch.randn(count, self.G.latent, device=self.device)
        return z, torch.cat([self._one_hot(labels), features], 1)

    def reals(self, batch: PictureBatch) -> tuple[Tensor, Tensor]:
        assert batch.features is not None
        images, labels = super().reals(batch)
        return images, torch.cat([labels, batch.features], 1)

    @cached_property
    def _fake_drawing(self) -> Drawing:
        return self.data.drawing_for(self.settings.classes.fake)

    def _draw_instances(self, count: int) -> list[Tensor]:
        rng = numpy_generator()
        shown, features = self.data.pair(self._fake_drawing.draw(count, rng), rng)
        drawn = torch.from_numpy(self.data.labels[shown]), features
        return [tensor.to(self.device, non_blocking=True) for tensor in drawn]

    @classmethod
    def shapes_of(cls, settings: S, facts: Mapping[str, Any]) -> Shapes:
        return dataclasses.replace(
            super().shapes_of(settings, facts), features=facts["feature_size"]
        )

    @classmethod
    def open_data(cls, settings: S, world: World) -> Instances:
        return Instances.open(settings, world)

    @classmethod
    def sampler(
        cls,
        settings: S,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> InstanceStyleSampler:
        sampler = cast(
            InstanceStyleSampler, super().sampler(settings, facts, read, device, truncation)
        )
        sampler.open_bank(settings, facts, read)
        sampler.method["instances"] = settings.instances.model_dump(include={"keep", "selection"})
        return sampler

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        return original_config.translate(values, cls.schema, settings_for_instances)

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        return _EMBEDDING in snapshot.generator.state_dict()

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        """The original's features come from networks that anyrank does not have."""
        own = {"features.extractor": "file", "instances.neighbours": 5}
        return super().settings_from(snapshot) | own

    @classmethod
    def facts_from(cls, snapshot: Snapshot) -> dict[str, Any]:
        size = snapshot.generator.state_dict()[_EMBEDDING].shape[1]
        return super().facts_from(snapshot) | {"feature_size": size}

    @classmethod
    def parts_from_data(cls, data: Any, shapes: Shapes) -> Tensors:
        return {BANK: Bank.of(data, shapes.classes).state_dict()}
