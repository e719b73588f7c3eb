"""IC-GAN's settings, on top of BigGAN's."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from anyrank import FIXED, PATH, Section
from anyrank.pictures import PictureRunSettings
from common.pictures.data.balance import ClassSettings
from common.pictures.scores.extractors import ExtractorChoice
from common.settings.schema import PATH_OR_WORD
from trainers.biggan.settings import BigGANSettings


class FeatureSettings(Section):
    extractor: Annotated[Literal["dinov2", "resnet50", "pixels", "file"], FIXED] = "dinov2"
    """What describes a picture. pixels is its thumbnail, and needs no download."""
    weights: Annotated[str | None, PATH_OR_WORD] = None
    """A folder or Hugging Face name, in place of the extractor's usual weights."""
    size: Annotated[PositiveInt | None, FIXED] = None
    """Side of the extractor's input; null for its usual one."""
    path: Annotated[str | None, PATH] = None
    """With the extractor `file`: .npy, .npz or HDF5, with a row for each picture, in order."""
    mirror: bool = False
    """Condition half of the time on the features of the mirror image."""
    embedding: Annotated[NonNegativeInt, FIXED] = 512
    """Width to which BigGAN's G projects the features; 0 takes them as they are."""
    batch: PositiveInt = 32
    """Pictures per pass through the extractor."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path and self.extractor != "file":
            raise ValueError("path needs features.extractor=file")
        return self

    @property
    def choice(self) -> ExtractorChoice:
        return ExtractorChoice(self.extractor, self.weights, self.size, "features")


class InstanceSettings(Section):
    neighbours: Annotated[PositiveInt, FIXED] = 50
    """How many nearest pictures count as being like an instance."""
    neighbours_path: Annotated[str | None, PATH] = None
    """IC-GAN's HDF5 file of neighbours, or an .npy, in place of searching for them."""
    strategy: Literal["instance", "neighbour"] = "instance"
    """Which gives the features: the picture that is drawn, or a neighbour. The other is shown."""
    keep: Annotated[PositiveInt, FIXED] = 1000
    """How many instances a checkpoint holds for sampling and scoring."""
    selection: Annotated[Literal["kmeans", "random"], FIXED] = "kmeans"
    """Keep those nearest to the centres of k-means, or a random choice."""
    selection_path: Annotated[str | None, PATH] = None
    """IC-GAN's k-means file, or an .npy of indices, in place of choosing."""
    train_on_kept: bool = False
    """In training too, draw only the kept pictures."""


class InstanceRunSettings(PictureRunSettings):
    """What instances add to any backbone."""

    classes: ClassSettings = ClassSettings(fake="data")
    features: FeatureSettings = FeatureSettings()
    instances: InstanceSettings = InstanceSettings()


class ICGANSettings(InstanceRunSettings, BigGANSettings):
    conditional: Annotated[bool, FIXED] = False
    """Condition on the data's classes as well as on instances."""

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        if not self.generator.shared_embedding:
            raise ValueError("IC-GAN needs generator.shared_embedding")
        if self.conditional and self.discriminator.widths(self.data.resolution)[-1] % 2:
            raise ValueError("with classes and instances, D's last width must be even")
        return self
