"""StyleGAN2-ADA's training step."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import TypeVar

from anyrank import (
    GENERATOR,
    Evaluation,
    Method,
    MicroBatch,
    PartReader,
    ProjectRequest,
    Section,
    Step,
    StoredModel,
    World,
    differentiable_twice,
    follow,
    frozen_copy,
    untraced,
)
from anyrank.pictures import PictureBatch, Pictures, class_names_of, diff_augment
from trainers.stylegan2 import original_config
from trainers.stylegan2.ada.pipeline import augment
from trainers.stylegan2.ada.strength import Strength
from trainers.stylegan2.discriminator import Discriminator
from trainers.stylegan2.flags import StyleFlags
from trainers.stylegan2.generator import Generator, StyleGenerator
from trainers.stylegan2.importing import ReadsSnapshots
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.path_length import PathLength
from trainers.stylegan2.ppl import perceptual_path_length
from trainers.stylegan2.projection import Projection, project
from trainers.stylegan2.projections import read_projected
from trainers.stylegan2.sampling import StyleSampler
from trainers.stylegan2.settings import OptimizerSettings, StyleGAN2Settings, StyleSettings

S = TypeVar("S", bound=StyleSettings, default=StyleGAN2Settings)


class Fakes(NamedTuple):
    images: Tensor
    z: Tensor
    labels: Tensor


class Verdict(NamedTuple):
    """What D made of some pictures."""

    logits: Tensor
    features: Tensor


class StyleGAN2(ReadsSnapshots[S]):
    """Train StyleGAN2 with adaptive discriminator augmentation."""

    name = "stylegan2"
    traceable = True
    schema: ClassVar[type[StyleSettings]] = StyleGAN2Settings
    autocasts = False
    inherits_presets = True
    shows_kimg = True
    sampler_class = StyleSampler
    projection_class = Projection
    sample_flags: ClassVar[type[Section]] = StyleFlags

    def __init__(self, settings: S, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        # As in the original, a CPU computes in fp32 what a GPU would in fp16.
        half = {"bf16": torch.bfloat16} | ({"fp16": torch.float16} if device.type == "cuda" else {})
        self.shapes = dataclasses.replace(
            self.shapes_of(settings, data.facts), half=half.get(settings.precision, torch.float32)
        )
        self.G = self.make_generator(settings, self.shapes).to(device)
        self.D = self.make_discriminator(settings, self.shapes).to(device)
        self.G_ema = frozen_copy(self.G)
        self.G_optimizer = self.adam_like_g(self.G)
        self.D_optimizer = self.adam_like_d(self.D)
        self.path_length = PathLength().to(device)
        self.strength = Strength(settings.strength)

    def step(self, step: Step) -> None:
        self.train_generator(step)
        self.train_discriminator(step)
        ema, ramps = self.settings.ema, not self.settings.init_from
        follow(self.G_ema, self.G, ema.decay(self.settings.batch, step.samples_seen, ramps))
        if self.uses_strength:
            step.log("p", float(self.strength))
            if (step.index + 1) % self.settings.strength.interval == 0:
                self.adapt(step)

    def train_generator(self, step: Step) -> None:
        step.optimize("G", self.g_loss, self.G_optimizer)
        lazy = self.settings.path_length
        if lazy.weight and step.index % lazy.interval == 0:
            step.optimize("path_length", self.path_loss, self.G_optimizer, weight=lazy.interval)

    def train_discriminator(self, step: Step) -> None:
        step.optimize("D", self.d_loss, *self.d_optimizers)
        lazy = self.settings.r1
        if lazy.gamma and step.index % lazy.interval == 0:
            step.optimize("R1", self.r1_loss, self.D_optimizer, weight=lazy.interval)

    def g_loss(self, micro: MicroBatch) -> dict[str, Tensor]:
        fakes = self.generate(*self.draw(micro.size))
        return self.g_terms(fakes, self.judge(fakes.images, fakes.labels))

    def g_terms(self, fakes: Fakes, verdict: Verdict) -> dict[str, Tensor]:
        return {"loss": F.softplus(-verdict.logits).mean()}

    def d_loss(self, micro: MicroBatch) -> dict[str, Tensor]:
        with torch.no_grad():
            fakes = self.generate(*self.draw(micro.size))
        reals, labels = self.reals(micro.data)
        both = torch.cat([fakes.images, reals]), torch.cat([fakes.labels, labels])
        return self.d_terms(fakes, reals, self.judge(*both, sets=2))

    def d_terms(self, fakes: Fakes, reals: Tensor, verdict: Verdict) -> dict[str, Tensor]:
        """The verdict is on the fakes, followed by the reals."""
        fake, real = verdict.logits.chunk(2)
        self._watch(real)
        return {"fake": F.softplus(fake).mean(), "real": F.softplus(-real).mean()}

    def path_loss(self, micro: MicroBatch) -> Tensor:
        ws = self.styles(*self.draw(max(1, micro.size // 2)))
        with differentiable_twice():
            images = self.synthesize(ws)
        lengths = PathLength.lengths(images, ws, torch.randn_like(images))
        return self.settings.path_length.weight * self.path_length(lengths).mean()

    def r1_loss(self, micro: MicroBatch) -> Tensor:
        reals, labels = self.reals(micro.data)
        with differentiable_twice():
            logits = self.judge(reals.requires_grad_(), labels).logits
        self._watch(logits)
        (slopes,) = torch.autograd.grad(logits.sum(), reals, create_graph=True)
        return self.settings.r1.gamma / 2 * slopes.square().sum((1, 2, 3)).mean()

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Latents, and the labels of random training pictures."""
        labels = untraced(self._draw_labels, count)
        return torch.randn(count, self.G.latent, device=self.device), self._one_hot(labels)

    def styles(self, z: Tensor, labels: Tensor) -> Tensor:
        """Rows of w for training. Mostly those from a random cut on come from other latents."""
        others, is_mixed = untraced(self._draw_mixing, len(z))
        if self.settings.style_mixing:
            first, second = self.G.styles(torch.cat([z, others]), labels.repeat(2, 1)).chunk(2)
            ws = torch.where(is_mixed, second, first)
        else:
            ws = self.G.styles(z, labels)
        self.G.mapping.track(ws[:, 0])
        return ws

    def generate(self, z: Tensor, labels: Tensor) -> Fakes:
        return Fakes(self.synthesize(self.styles(z, labels)), z, labels)

    def synthesize(self, ws: Tensor) -> Tensor:
        return self.G.synthesis(ws)

    def reals(self, batch: PictureBatch) -> tuple[Tensor, Tensor]:
        return batch.images, self._one_hot(batch.labels)

    def judge(self, images: Tensor, labels: Tensor, sets: int = 1) -> Verdict:
        images, labels = self.disturb(images, labels)
        features = self.features(images)
        return Verdict(self.D.logits(features, labels, sets), features)

    def features(self, images: Tensor) -> Tensor:
        return self.D.features(images)

    def disturb(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """What D is given in place of these."""
        return self.augment(images), labels

    def augment(self, images: Tensor) -> Tensor:
        kind = self.settings.augment
        if kind == "none":
            return images
        if kind == "diffaugment":
            return diff_augment(images, ("color", "translation", "cutout"), cutout_side=0.2)
        return augment(images, kind, self._augment_p)

    @property
    def uses_strength(self) -> bool:
        return self.settings.augment not in ("none", "diffaugment")

    def adapt(self, step: Step) -> None:
        self.strength.adapt(self.settings, step.samples_seen, len(self.data))

    def methods_to_compile(self) -> list[Method]:
        return [self.G.synthesis.forward, self.D.features]

    @property
    def d_optimizers(self) -> list[torch.optim.Optimizer]:
        """Those that D's main phase steps."""
        return [self.D_optimizer]

    def adam_like_g(self, network: nn.Module) -> torch.optim.Adam:
        settings = self.settings
        return lazy_adam(network.parameters(), settings.g_optimizer, settings.path_length.interval)

    def adam_like_d(self, network: nn.Module) -> torch.optim.Adam:
        return lazy_adam(network.parameters(), self.settings.d_optimizer, self.settings.r1.interval)

    def _draw_labels(self, count: int) -> Tensor:
        labels = self.data.labels[torch.randint(len(self.data), [count]).numpy()]
        return torch.from_numpy(labels).to(self.device, non_blocking=True)

    def _draw_mixing(self, count: int) -> tuple[Tensor, Tensor]:
        """Other latents, and as a column the rows that they decide: none, if there is no mixing."""
        mixes, rows = bool(torch.rand(()) < self.settings.style_mixing), self.G.rows
        others = (torch.randn if mixes else torch.zeros)(count, self.G.latent, device=self.device)
        cut = int(torch.randint(1, rows, ())) if mixes else rows
        return others, torch.arange(rows, device=self.device)[:, None] >= cut

    def _augment_p(self) -> float:
        return min(float(self.strength), self.settings.augment_limit)

    def _watch(self, real_logits: Tensor) -> None:
        if self.uses_strength:
            self.strength.watch(real_logits)

    def _one_hot(self, labels: Tensor) -> Tensor:
        """Without classes, the rows are empty."""
        return (labels[:, None] == torch.arange(self.shapes.classes, device=self.device)).float()

    @classmethod
    def shapes_of(cls, settings: S, facts: Mapping[str, Any]) -> Shapes:
        classes = len(class_names_of(facts)) if settings.conditional else 0
        return Shapes.of(settings.data.height_and_width, facts["channels"], classes)

    @classmethod
    def make_generator(cls, settings: Any, shapes: Shapes) -> StyleGenerator:
        return Generator(settings.generator, shapes)

    @classmethod
    def make_discriminator(cls, settings: S, shapes: Shapes) -> Discriminator:
        return Discriminator(settings.discriminator, shapes)

    @classmethod
    def open_data(cls, settings: S, world: World) -> Pictures:
        data = super().open_data(settings, world)
        return data.subset(settings.subset, settings.seed) if settings.subset else data

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        return original_config.translate(values, cls.schema)

    @classmethod
    def uses_average(cls, settings: S) -> bool:
        return settings.ema.use

    @classmethod
    def check_scoring(cls, settings: S) -> None:
        super().check_scoring(settings)
        if settings.scores_path_length:
            settings.perceptual.find_weights()

    @classmethod
    def further_scores(cls, settings: S, sampler: Any, world: World) -> Evaluation | None:
        return (
            perceptual_path_length(settings, sampler, world)
            if settings.scores_path_length
            else None
        )

    @classmethod
    def count_for(cls, flags: Mapping[str, Any]) -> int:
        given = flags.get("projected")
        return len(read_projected(Path(given))) if given else super().count_for(flags)

    @classmethod
    def project(cls, settings: S, model: StoredModel, request: ProjectRequest) -> None:
        sampler = cast(StyleSampler, cls.stored_sampler(settings, model, request.device, 1.0))
        project(cls.projection_class, settings, sampler, request)

    @classmethod
    def sampler(
        cls,
        settings: S,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> StyleSampler:
        generator = cls.make_generator(settings, cls.shapes_of(settings, facts))
        generator.load_state_dict(read(GENERATOR))
        return cls.sampler_class(generator, settings, facts, device, truncation)


def lazy_adam(
    parameters: Iterable[nn.Parameter], settings: OptimizerSettings, interval: int | None = None
) -> torch.optim.Adam:
    """A lazy regulariser adds one update to every `interval`, which the rates make up for."""
    share = interval / (interval + 1) if interval else 1
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.optim.Adam(trained, share * settings.lr, (0.0, settings.beta2**share), fused=True)
