"""The data settings of every trainer that learns from pictures."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from common.settings.run import DataSettings
from common.settings.schema import FIXED, PATH_OR_WORD, Words
from common.text import WINDOWS, Encoding

Fit = Literal["crop", "pad", "stretch"]
Background = Literal["white", "black"]


class PictureSettings(DataSettings):
    resolution: Annotated[int, Field(gt=0, le=8192), FIXED] = 32
    """Side of the square pictures that training sees, in pixels."""
    channels: Annotated[Literal["auto", 1, 3], FIXED] = "auto"
    """1 is grey and 3 colour; auto is grey only if every picture is stored as grey."""
    fit: Annotated[Fit, FIXED] = "crop"
    """How a picture becomes square: crop to its centre, pad with the background, or stretch."""
    filter: Annotated[Literal["bilinear", "lanczos", "box"], FIXED] = "bilinear"
    """For resizing. StyleGAN2-ADA's sets use lanczos, but its FFHQ at 256 px uses box."""
    background: Annotated[Background, FIXED] = "white"
    """What shows through transparency, and what padding is made of."""
    mirror: bool = False
    """Flip half of the real pictures from left to right."""
    labels: Annotated[str, PATH_OR_WORD, Words(("auto", "folders", "none"))] = "auto"
    """Where classes come from: auto, folders, none, or a table, dataset.json, .npy or IDX file."""
    label_column: str | None = None
    """The column that holds the classes, by heading or number, or that field of a shard."""
    image_column: str | None = None
    """The Parquet column, or the ending in a tar shard, of the pictures, if there are several."""
    encoding: Encoding = WINDOWS
    """Of label files that are neither UTF-8 nor UTF-16, such as cp1251 or shift_jis."""
    skip_unreadable: bool = False
    """Leave out pictures that cannot be decoded, instead of refusing to start."""
    cache: bool = True
    """Decode once, into the cache. Without it, each picture is decoded whenever it is used."""
    max_megapixels: PositiveFloat = 200
    """Larger pictures count as unreadable, and are never decoded."""
    max_expansion: PositiveFloat = 100
    """An archive that unpacks to more than 256 MiB may be at most this many times its own size."""

    @property
    def appearance(self) -> dict[str, object]:
        """What decides the pixels, besides the files and the number of channels."""
        # Stored scores name their method without the usual filter.
        unusual = self.model_dump(include={"filter"}, exclude_defaults=True)
        return self.model_dump(include={"resolution", "fit", "background"}) | unusual
