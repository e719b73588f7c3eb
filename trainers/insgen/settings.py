"""InsGen's settings."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from anyrank import FIXED, Section
from anyrank.pictures import PictureSettings
from trainers.stylegan2.network_settings import DiscriminatorSettings
from trainers.stylegan2.settings import Probability, StyleGAN2Settings


class QueuedPictureSettings(PictureSettings):
    mirror: Annotated[bool, FIXED] = False
    """Flip half of the real pictures from left to right. This doubles the default queues."""


class ContrastSettings(Section):
    real_weight: NonNegativeFloat = 1
    """Weight of telling real pictures apart, for D."""
    fake_weight: NonNegativeFloat = 1
    """Weight of telling generated pictures apart, for D."""
    generator_weight: NonNegativeFloat = 0.1
    """Weight of making pictures that can be told apart, for G; 0 leaves that term out."""
    real_queue: Annotated[PositiveInt | None, FIXED] = None
    """Negatives for real pictures; null is a twentieth of the data, doubled by data.mirror."""
    fake_queue: Annotated[PositiveInt | None, FIXED] = None
    """The same for generated pictures."""
    temperature: PositiveFloat = 0.2
    """Similarities are divided by this."""
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.999
    """Decay of the discriminator and the heads that make the keys."""
    perturbation: NonNegativeFloat = 0.15
    """Deviation of the noise on z, between a generated picture and its positive."""
    view_p: Probability | None = None
    """Views get ADA's bgc at this probability; null gives them `augment`, as D's inputs get."""
    shared_query: bool = False
    """D's own pass also gives the queries: half the passes, and the same expected gradient."""


class InsGenSettings(StyleGAN2Settings):
    data: QueuedPictureSettings = QueuedPictureSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings(label_layers=0)
    contrast: ContrastSettings = ContrastSettings()

    @model_validator(mode="after")
    def _check_views(self) -> Self:
        if self.contrast.view_p is None and self.augment == "none":
            raise ValueError(
                "with augment=none, the two views of a picture would be the same; "
                "choose an augmentation, or give the views their own with contrast.view_p=0.2"
            )
        if self.contrast.view_p is not None and self.contrast.shared_query:
            raise ValueError(
                "contrast.shared_query needs views like D's inputs, so contrast.view_p must be null"
            )
        return self
