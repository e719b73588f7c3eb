"""Diffusion-InsGen. The adversarial terms see diffused pictures; the contrastive ones do not."""

from typing import ClassVar

from pydantic import model_validator
from typing_extensions import Self

from trainers.diffusion_gan.settings import ChainSettings, DiffusionGANSettings
from trainers.diffusion_gan.trainer import DiffusionGAN
from trainers.insgen.settings import ContrastSettings, InsGenSettings, QueuedPictureSettings
from trainers.insgen.trainer import InsGen
from trainers.stylegan2.settings import StrengthSettings


class DiffusionInsGenSettings(InsGenSettings, DiffusionGANSettings):
    data: QueuedPictureSettings = QueuedPictureSettings(mirror=True)
    strength: StrengthSettings = StrengthSettings(kimg=100)
    chain: ChainSettings = ChainSettings(t_max=500, timesteps="uniform")
    contrast: ContrastSettings = ContrastSettings(view_p=0.2)

    @model_validator(mode="after")
    def _check_views_are_clean(self) -> Self:
        if self.contrast.shared_query:
            raise ValueError("contrast.shared_query is for insgen: here D's inputs are diffused")
        return self


class DiffusionInsGen(InsGen[DiffusionInsGenSettings], DiffusionGAN[DiffusionInsGenSettings]):
    """Train InsGen against a discriminator that sees through a diffusion chain."""

    name = "diffusion_insgen"
    traceable = True
    schema: ClassVar[type[DiffusionInsGenSettings]] = DiffusionInsGenSettings
