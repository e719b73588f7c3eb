"""BigGAN's training step."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from anyrank import (
    GENERATOR,
    Imported,
    ImportRequest,
    MicroBatch,
    PartReader,
    Step,
    Tensors,
    World,
    frozen_copy,
    merged_facts,
    numpy_generator,
    untraced,
    update_average,
)
from anyrank.pictures import Drawing, PictureBatch, Pictures, PictureTrainer, diff_augment
from trainers.biggan import original_config
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes, add_ortho_gradient, initialize
from trainers.biggan.original_checkpoint import OriginalCheckpoint, weights_in
from trainers.biggan.sampling import BigGANSampler, class_names
from trainers.biggan.settings import BigGANSettings, OptimizerSettings

S = TypeVar("S", bound=BigGANSettings, default=BigGANSettings)


class BigGAN(PictureTrainer[S]):
    """Train BigGAN on pictures, with or without classes."""

    name = "biggan"
    traceable = True
    schema = BigGANSettings
    has_instances = False

    def __init__(self, settings: S, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        shapes = self.shapes(settings, data.facts)
        self.G = initialize(Generator(settings.generator, shapes), settings.generator.init)
        self.D = initialize(
            Discriminator(settings.discriminator, shapes), settings.discriminator.init
        )
        self.G_ema = frozen_copy(self.G).to(device)
        self.G_optimizer = _adam(self.G.to(device), settings.g_optimizer)
        self.D_optimizer = _adam(self.D.to(device), settings.d_optimizer)

    @classmethod
    def shapes(cls, settings: S, facts: Mapping[str, Any]) -> Shapes:
        """An unconditional model has a single class that every picture belongs to."""
        classes = len(class_names(settings, facts)) or 1
        return Shapes(settings.data.resolution, facts["channels"], classes)

    @classmethod
    def open_data(cls, settings: S, world: World) -> Pictures:
        data = super().open_data(settings, world)
        if settings.classes.real != "data":
            data.drawing = Drawing(data.labels, settings.classes.real, settings.classes.temperature)
        return data

    @property
    def batches_per_step(self) -> int:
        return self.settings.d_steps

    def step(self, step: Step) -> None:
        for batch in range(self.settings.d_steps):
            step.optimize(
                "D", self.d_loss, self.D_optimizer, batch=batch, before_update=self.d_ortho
            )
        step.optimize("G", self.g_loss, self.G_optimizer, before_update=self.g_ortho)
        ema = self.settings.ema
        update_average(self.G_ema, self.G, ema.decay if step.index + 1 >= ema.start else 0.0)

    def d_loss(self, micro: MicroBatch) -> dict[str, Tensor]:
        with torch.no_grad():
            z, *conditions = self.draw(micro.size)
            fakes = self.G(z, *conditions)
        pairs = zip((fakes, *conditions), self.real_inputs(micro.data), strict=True)
        fake, real = self.score(*map(torch.cat, pairs)).chunk(2)
        return {"fake": (1 + fake).relu().mean(), "real": (1 - real).relu().mean()}

    def g_loss(self, micro: MicroBatch) -> Tensor:
        z, *conditions = self.draw(micro.size)
        return -self.score(self.G(z, *conditions), *conditions).mean()

    def d_ortho(self) -> None:
        add_ortho_gradient(self.D, self.settings.d_optimizer.ortho)

    def g_ortho(self) -> None:
        add_ortho_gradient(self.G, self.settings.g_optimizer.ortho)

    def score(self, images: Tensor, *conditions: Tensor) -> Tensor:
        return self.D(diff_augment(images, self.settings.augment), *conditions)

    def real_inputs(self, batch: PictureBatch) -> tuple[Tensor, ...]:
        return batch.images, batch.labels * self.settings.conditional

    def draw(self, count: int) -> tuple[Tensor, ...]:
        """Latents and conditions for generated pictures."""
        conditions = untraced(self._conditions_on_device, count)
        return torch.randn(count, self.G.latent, device=self.device), *conditions

    def _conditions_on_device(self, count: int) -> list[Tensor]:
        return [drawn.to(self.device, non_blocking=True) for drawn in self.draw_conditions(count)]

    def draw_conditions(self, count: int) -> tuple[Tensor, ...]:
        labels = self.data.labels[self.fake_drawing.draw(count, numpy_generator())]
        return (torch.from_numpy(labels) * self.settings.conditional,)

    @cached_property
    def fake_drawing(self) -> Drawing:
        classes = self.settings.classes
        return Drawing(self.data.labels, classes.fake, classes.temperature)

    @classmethod
    def sampler(
        cls,
        settings: S,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> BigGANSampler:
        shapes, names = cls.shapes(settings, facts), class_names(settings, facts)
        return BigGANSampler(settings, shapes, names, read(GENERATOR), device, truncation)

    @classmethod
    def uses_average(cls, settings: S) -> bool:
        return settings.ema.use

    @classmethod
    def original_weights(cls, path: Path) -> Tensors | None:
        return weights_in(path)

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        return original_config.translate(values, own=cls.schema.model_fields)

    @classmethod
    def import_original(cls, request: ImportRequest) -> Imported | None:
        original = OriginalCheckpoint.find(request)
        if original is None or original.has_instances != cls.has_instances:
            return None
        values, notices = cls.translate_config(original.config)
        settings = request.settings(cls.schema, values, original.evident_settings)
        facts = original.facts(settings)
        shapes = cls.shapes(settings, facts)
        tensors = original.tensors(settings, shapes, notices)
        if settings.data.path:
            data = cls.open_data(settings, World())
            facts = merged_facts(facts, data.facts)
            tensors |= cls.parts_from_data(data, shapes)
        samples = original.step * settings.batch * settings.d_steps
        return Imported(settings, facts, tensors, original.step, samples, notices)

    @classmethod
    def parts_from_data(cls, data: Any, shapes: Shapes) -> Tensors:
        """The state that the original's checkpoints lack."""
        return {}


def _adam(network: nn.Module, settings: OptimizerSettings) -> torch.optim.Adam:
    betas = (settings.beta1, settings.beta2)
    return torch.optim.Adam(network.parameters(), settings.lr, betas, settings.eps, fused=True)
