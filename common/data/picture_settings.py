"""The data settings of every trainer that learns from pictures."""

from typing import Annotated, Literal

from pydantic import PositiveInt

from common.settings.run import DataSettings
from common.settings.schema import FIXED


class PictureSettings(DataSettings):
    resolution: Annotated[PositiveInt, FIXED] = 32
    """Side in pixels. Pictures are cropped to their central square and resized."""
    channels: Annotated[Literal["auto", 1, 3], FIXED] = "auto"
    """1 is grey and 3 colour; auto is grey only if every picture is stored as grey."""
    mirror: bool = False
    """Flip half of the real pictures from left to right."""
