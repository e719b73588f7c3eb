"""ProjectedGAN: hinge losses on the features of a frozen, pretrained network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from anyrank import (
    GENERATOR,
    Imported,
    ImportRequest,
    Layer,
    Method,
    MicroBatch,
    PartReader,
    Step,
    Tensors,
    World,
    follow,
    frozen_copy,
    merged_facts,
    untraced,
)
from anyrank.pictures import Pictures, PictureTrainer, class_names_of, diff_augment
from trainers.projected_gan import importing
from trainers.projected_gan.discriminator import Discriminator, Projector
from trainers.projected_gan.generator import Generator
from trainers.projected_gan.sampling import FastGANSampler
from trainers.projected_gan.settings import ProjectedGANSettings
from trainers.stylegan2.importing import fitted
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.snapshots import Snapshot
from trainers.stylegan2.trainer import lazy_adam

S = TypeVar("S", bound=ProjectedGANSettings, default=ProjectedGANSettings)

# The original corrects D's rates for a regulariser at this interval, although it has none.
_D_INTERVAL = 16
_PICTURES_FOR_MEAN = 64


class ProjectedGAN(PictureTrainer[S]):
    """Train FastGAN against discriminators that see pretrained features. It needs little data."""

    name = "projected_gan"
    traceable = True
    schema: ClassVar[type[ProjectedGANSettings]] = ProjectedGANSettings
    inherits_presets = True
    shows_kimg = True

    def __init__(self, settings: S, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        G, self.D, self.projector = self.networks(settings, data.facts)
        self.G_ema = frozen_copy(G).to(device)
        self.G = G.to(device)
        self.projector.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.G_optimizer = lazy_adam(self.G.parameters(), settings.g_optimizer)
        self.D_optimizer = lazy_adam(
            self.D.to(device).parameters(), settings.d_optimizer, _D_INTERVAL
        )
        self._has_features = False

    def begin(self) -> None:
        """Checkpoints hold the feature network, so only a new run needs its file."""
        if not self._has_features:
            self.projector.load_pretrained(self.settings.features)
        if self.settings.start_at_mean and not self.settings.init_from:
            some = np.linspace(0, len(self.data) - 1, _PICTURES_FOR_MEAN).astype(np.int64)
            colour = torch.from_numpy(self.data.take(some).mean((0, 2, 3)) / 127.5 - 1)
            for generator in (self.G, self.G_ema):
                generator.get_parameter("synthesis.to_big.bias").data.copy_(colour)

    def step(self, step: Step) -> None:
        step.optimize("G", self.g_loss, self.G_optimizer)
        step.optimize("D", self.d_loss, self.D_optimizer)
        settings = self.settings
        decay = settings.ema.decay(settings.batch, step.samples_seen, not settings.init_from)
        follow(self.G_ema, self.G, decay)

    def g_loss(self, micro: MicroBatch) -> Tensor:
        return -self.judge(*self.generate(micro.size)).mean()

    def d_loss(self, micro: MicroBatch) -> dict[str, Tensor]:
        """Apart, so that batch norm sees one kind at a time."""
        with torch.no_grad():
            fakes = self.generate(micro.size)
        fake, real = self.judge(*fakes), self.judge(micro.data.images, micro.data.labels)
        self.watch(real)
        return {"fake": (1 + fake).relu().mean(), "real": (1 - real).relu().mean()}

    def generate(self, count: int) -> tuple[Tensor, Tensor]:
        labels = untraced(self._draw_labels, count)
        return self.G(torch.randn(count, self.G.latent, device=self.device), labels), labels

    def judge(self, images: Tensor, labels: Tensor) -> Tensor:
        images = diff_augment(images, self.settings.augment, cutout_side=0.2)
        return self.D(self.mixed(self.projector(images)), labels).float()

    def mixed(self, maps: list[Tensor]) -> list[Tensor]:
        return self.projector.scratch(maps)

    def watch(self, real_logits: Tensor) -> None:
        return

    def methods_to_compile(self) -> list[Method]:
        return [self.projector.forward]

    def _draw_labels(self, count: int) -> Tensor:
        labels = self.data.labels[torch.randint(len(self.data), [count]).numpy()]
        return torch.from_numpy(labels).to(self.device, non_blocking=True)

    @classmethod
    def networks(
        cls, settings: S, facts: Mapping[str, Any]
    ) -> tuple[Generator, Discriminator, Projector]:
        shapes, projector = _shapes(settings, facts), Projector(settings.features)
        side = max(shapes.resolution, projector.size)
        D = Discriminator(settings.discriminator, projector.scratch.widths, shapes.classes, side)
        return Generator(settings.generator, shapes), D, projector

    @classmethod
    def uses_average(cls, settings: S) -> bool:
        return settings.ema.use

    @classmethod
    def sampler(
        cls,
        settings: S,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> FastGANSampler:
        generator = Generator(settings.generator, _shapes(settings, facts))
        generator.load_state_dict(read(GENERATOR))
        return FastGANSampler(generator, settings, facts, device, truncation)

    @classmethod
    def original_weights(cls, path: Path) -> Tensors | None:
        snapshot = Snapshot.find(path)
        Snapshot.forget()
        if snapshot is None:
            return None
        with snapshot.understanding():
            return importing.parts_of(snapshot) if importing.is_projected(snapshot) else None

    def fit_weights(self, offered: Tensors) -> Tensors:
        """A discriminator is of use only with the very features that it learned from."""
        theirs, ours = offered.get("projector", {}), self.projector.state_dict()
        self._has_features = all(
            k in theirs and theirs[k].shape == t.shape for k, t in ours.items()
        )
        unfit = () if self._has_features else ("D", "projector")
        return {name: tensors for name, tensors in offered.items() if name not in unfit}

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        return importing.is_projected(snapshot)

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        return importing.settings_of(snapshot)

    @classmethod
    def parts_from(cls, snapshot: Snapshot, settings: S) -> Tensors:
        """The state that a snapshot holds besides the networks."""
        return {}

    @classmethod
    def import_original(cls, request: ImportRequest) -> Imported | None:
        if (snapshot := Snapshot.find(request.path)) is None:
            return None
        with snapshot.understanding():
            if not cls.continues(snapshot):
                return None
            preset, weights = cls.presets().layer("fastgan"), importing.parts_of(snapshot)
            settings = request.settings(cls.schema, preset, cls.settings_from(snapshot))
            facts = {"channels": settings.data.channels, "bundled": False}
            if settings.conditional:
                facts["class_count"] = len(weights["G"]["synthesis.embed.weight"])
            G, D, projector = cls.networks(settings, facts)
            networks: dict[str, nn.Module] = {"G": G, "G_ema": G, "D": D, "projector": projector}
            tensors = {n: fitted(snapshot, n, weights[n], net) for n, net in networks.items()}
            tensors |= cls.parts_from(snapshot, settings)
            samples = snapshot.samples
        if settings.data.path:
            facts = merged_facts(facts, cls.open_data(settings, World()).facts)
        notice = f"Read {snapshot.path.name}. Training goes on with new optimisers, as in fastgan."
        return Imported(settings, facts, tensors, samples // settings.batch, samples, [notice])


def _shapes(settings: ProjectedGANSettings, facts: Mapping[str, Any]) -> Shapes:
    classes = len(class_names_of(facts)) if settings.conditional else 0
    return Shapes(settings.data.resolution, facts["channels"], classes)
