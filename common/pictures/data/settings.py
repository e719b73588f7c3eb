"""The data settings of every trainer that learns from pictures."""

import re
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, model_validator
from typing_extensions import Self

from common.settings.run import DataSettings
from common.settings.schema import FIXED, PATH_OR_WORD, Words
from common.text import WINDOWS, Encoding

_ASPECT = r"([1-9][0-9]{0,3}):([1-9][0-9]{0,3})"

Fit = Literal["crop", "pad", "stretch"]
Background = Literal["white", "black"]


class PictureSettings(DataSettings):
    resolution: Annotated[int, Field(gt=0, le=8192), FIXED] = 32
    """Height of the pictures that training sees, in pixels."""
    aspect: Annotated[str, Field(pattern=f"^{_ASPECT}$"), FIXED] = "1:1"
    """Their width to their height, such as 3:2. Only the StyleGAN2 family takes other than 1:1."""
    channels: Annotated[Literal["auto", 1, 3, 4], FIXED] = "auto"
    """1 is grey, 3 colour, and 4 keeps transparency; auto is 1 if every picture is grey, else 3."""
    fit: Annotated[Fit, FIXED] = "crop"
    """How a picture gets that shape: crop to its centre, pad with the background, or stretch."""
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

    @model_validator(mode="after")
    def _check_aspect(self) -> Self:
        across, down = self._ratio
        if self.resolution * across % down or self.height_and_width[1] > 8192:
            raise ValueError(
                f"at a height of {self.resolution}, the aspect {self.aspect} gives no whole width "
                "of up to 8192"
            )
        return self

    @property
    def height_and_width(self) -> tuple[int, int]:
        return self.resolution, self.resolution * self._ratio[0] // self._ratio[1]

    @property
    def _ratio(self) -> tuple[int, int]:
        """A program may have had an `aspect` of its own before there was this one."""
        found = re.fullmatch(_ASPECT, str(self.aspect))
        return (int(found[1]), int(found[2])) if found else (1, 1)

    @property
    def appearance(self) -> dict[str, object]:
        """What decides the pixels, besides the files and the number of channels."""
        # Stored scores name their method without the usual filter.
        unusual = self.model_dump(include={"filter", "aspect"}, exclude_defaults=True)
        return self.model_dump(include={"resolution", "fit", "background"}) | unusual
