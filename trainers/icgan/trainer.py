"""IC-GAN takes BigGAN's step, with an instance's features as a further condition."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from anyrank import PartReader, Tensors, World, numpy_generator
from anyrank.pictures import Drawing, PictureBatch
from trainers.biggan import original_config
from trainers.biggan.layers import Shapes
from trainers.biggan.sampling import class_names
from trainers.biggan.trainer import BigGAN
from trainers.icgan.bank import Bank
from trainers.icgan.examples import BANK
from trainers.icgan.instances import Instances
from trainers.icgan.original_config import instance_settings
from trainers.icgan.sampling import ICGANSampler
from trainers.icgan.settings import ICGANSettings


class ICGAN(BigGAN[ICGANSettings]):
    """Train IC-GAN, which makes pictures like a given one."""

    name = "icgan"
    traceable = True
    schema = ICGANSettings
    has_instances = True
    data: Instances

    def __init__(self, settings: ICGANSettings, data: Instances, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.instances = Bank.for_training(data, self.G.shapes.classes)

    @classmethod
    def shapes(cls, settings: ICGANSettings, facts: Mapping[str, Any]) -> Shapes:
        classes, features = len(class_names(settings, facts)), facts["feature_size"]
        resolution, embedding = settings.data.resolution, settings.features.embedding
        return Shapes(resolution, facts["channels"], classes, features, embedding)

    @classmethod
    def open_data(cls, settings: ICGANSettings, world: World) -> Instances:
        return Instances.open(settings, world)

    @classmethod
    def parts_from_data(cls, data: Any, shapes: Shapes) -> Tensors:
        return {BANK: Bank.of(data, shapes.classes).state_dict()}

    def real_inputs(self, batch: PictureBatch) -> tuple[Tensor, ...]:
        assert batch.features is not None
        return *super().real_inputs(batch), batch.features

    def draw_conditions(self, count: int) -> tuple[Tensor, ...]:
        rng = numpy_generator()
        shown, features = self.data.pair(self.fake_drawing.draw(count, rng), rng)
        return torch.from_numpy(self.data.labels[shown]), features

    @cached_property
    def fake_drawing(self) -> Drawing:
        return self.data.drawing_for(self.settings.classes.fake)

    @classmethod
    def sampler(
        cls,
        settings: ICGANSettings,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> ICGANSampler:
        return ICGANSampler(settings, cls.shapes(settings, facts), facts, read, device, truncation)

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        return original_config.translate(values, instance_settings, cls.schema.model_fields)
