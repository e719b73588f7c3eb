"""Pictures of one, three or four channels, for whatever takes only colour."""

from torch import Tensor


def as_colour(pictures: Tensor) -> Tensor:
    """[..., C, H, W] as uint8, or as floats in [-1, 1]. Transparent ones lie over white."""
    if pictures.shape[-3] != 4:
        return pictures.expand(*pictures.shape[:-3], 3, -1, -1)
    colours, alpha = pictures.split(3, -3)
    return colours.minimum(alpha) + ((1 if pictures.is_floating_point() else 255) - alpha)
