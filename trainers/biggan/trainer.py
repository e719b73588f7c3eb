"""BigGAN's training step."""

from pathlib import Path

import torch
from torch import Tensor, nn

from common.data.pictures import Pictures, open_pictures
from common.distributed.world import World
from common.nn.averaging import frozen_copy, update_average
from common.nn.diffaugment import diff_augment
from common.runs.checkpoints import Checkpoint
from common.runs.tensor_files import read_part
from common.training.phase import MicroBatch
from common.training.step import Step
from common.training.trainer import SampleRequest, Trainer
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.biggan.layers import add_ortho_gradient
from trainers.biggan.sampling import Sampler, shapes_of
from trainers.biggan.settings import BigGANSettings, OptimizerSettings


class BigGAN(Trainer[BigGANSettings, Pictures]):
    """Train BigGAN on pictures, with or without classes."""

    name = "biggan"
    schema = BigGANSettings

    def __init__(self, settings: BigGANSettings, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.shapes = shapes_of(settings, data.facts)
        self.G = Generator(settings.generator, self.shapes).to(device)
        self.D = Discriminator(settings.discriminator, self.shapes).to(device)
        self.G_ema = frozen_copy(self.G)
        self.G_optimizer = _adam(self.G, settings.g_optimizer)
        self.D_optimizer = _adam(self.D, settings.d_optimizer)

    @classmethod
    def open_data(cls, settings: BigGANSettings, world: World) -> Pictures:
        return open_pictures(settings.data, world)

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
            z, fake_labels = self.draw(micro.size)
            fakes = self.G(z, fake_labels)
        real_labels = (
            micro.data.labels if self.settings.conditional else torch.zeros_like(fake_labels)
        )
        images = torch.cat([fakes, micro.data.images])
        fake, real = self.score(images, torch.cat([fake_labels, real_labels])).chunk(2)
        return {"fake": (1 + fake).relu().mean(), "real": (1 - real).relu().mean()}

    def g_loss(self, micro: MicroBatch) -> Tensor:
        z, labels = self.draw(micro.size)
        return -self.score(self.G(z, labels), labels).mean()

    def d_ortho(self) -> None:
        add_ortho_gradient(self.D, self.settings.d_optimizer.ortho)

    def g_ortho(self) -> None:
        add_ortho_gradient(self.G, self.settings.g_optimizer.ortho)

    def score(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.D(diff_augment(images, self.settings.augment), labels)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Latents and labels for generated pictures."""
        if self.settings.fake_labels == "data" and self.settings.conditional:
            picks = torch.randint(len(self.data), (count,)).numpy()
            labels = torch.from_numpy(self.data.labels[picks]).to(self.device, non_blocking=True)
        else:
            labels = torch.randint(self.shapes.classes, (count,), device=self.device)
        return torch.randn(count, self.G.latent, device=self.device), labels

    def preview(self, stem: Path) -> Path:
        sampler = Sampler(frozen_copy(self.G_ema), self.settings, self.data.facts, self.device)
        return sampler.write_preview(stem.with_suffix(".png"))

    @classmethod
    def sample(
        cls, settings: BigGANSettings, checkpoint: Checkpoint, request: SampleRequest
    ) -> None:
        facts = checkpoint.manifest.data
        generator = Generator(settings.generator, shapes_of(settings, facts))
        generator.load_state_dict(read_part(checkpoint, "G_ema"))
        Sampler(generator, settings, facts, request.device, request.truncation).write_files(request)


def _adam(network: nn.Module, settings: OptimizerSettings) -> torch.optim.Adam:
    betas = (settings.beta1, settings.beta2)
    return torch.optim.Adam(network.parameters(), settings.lr, betas, settings.eps, fused=True)
