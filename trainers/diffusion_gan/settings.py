"""Diffusion-GAN's settings."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from typing_extensions import Self

from anyrank import Section
from anyrank.pictures import PictureSettings
from trainers.stylegan2.settings import (
    Augmentation,
    Probability,
    StrengthSettings,
    StyleGAN2Settings,
)

Schedule = Literal["linear", "quad", "const", "sigmoid", "jsd", "cosine", "continuous_t"]
Beta = Annotated[float, Field(gt=0, lt=1)]


class ChainSettings(Section):
    schedule: Schedule = "linear"
    """How the noise grows along the chain: linear, quad, const, sigmoid, jsd, cosine or
    continuous_t. It is stretched over the chain's current length."""
    beta_start: Beta = 1e-4
    """The variance of the first step, for linear, quad and sigmoid."""
    beta_end: Beta = 0.02
    """The variance of the last step, for those and const."""
    t_min: Annotated[int, Field(ge=2)] = 10
    """The chain's length at the strength 0."""
    t_max: PositiveInt = 1000
    """Its length at the strength 1."""
    noise: NonNegativeFloat = 0.05
    """The noise's standard deviation."""
    timesteps: Literal["priority", "uniform"] = "priority"
    """Whether later timesteps are drawn more often. Some of the draws are 0 either way."""

    @model_validator(mode="after")
    def _check_chain(self) -> Self:
        if self.t_max < self.t_min:
            raise ValueError(f"t_max is {self.t_max}, which is below t_min ({self.t_min})")
        return self


class DiffusionGANSettings(StyleGAN2Settings):
    data: PictureSettings = PictureSettings(mirror=True)
    augment: Augmentation = "none"
    """Before the chain: none, diffaugment, or one of ADA's pipelines, such as bgc."""
    augment_limit: Probability = 0.25
    """ADA's probability is the strength p, but at most this."""
    strength: StrengthSettings = StrengthSettings(kimg=100)
    chain: ChainSettings = ChainSettings()
