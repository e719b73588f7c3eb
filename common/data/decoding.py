"""From the bytes of a picture file to the pixels that training sees."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Part of the cache's key: raise it whenever the pixels that come out of here change.
DECODER_VERSION = 1
# What Pillow raises for a bad file.
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

# A file's ending proves nothing, and some of Pillow's other readers start external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def is_grey(raw: bytes) -> bool:
    with _open(raw) as picture:
        return Image.getmodebase(picture.mode) == "L" and picture.mode != "P"


def decode(raw: bytes, resolution: int, channels: int) -> np.ndarray:
    with _open(raw) as picture:
        return fit(_flattened(ImageOps.exif_transpose(picture)), resolution, channels)


def fit(picture: Image.Image, resolution: int, channels: int) -> np.ndarray:
    """The central square, as uint8 [channels, resolution, resolution]."""
    converted = picture.convert("L" if channels == 1 else "RGB")
    square = ImageOps.fit(converted, (resolution, resolution), Image.Resampling.BILINEAR)
    return np.asarray(square).reshape(resolution, resolution, channels).transpose(2, 0, 1)


def _open(raw: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(raw), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        raise OSError("not a picture" if raw else "empty file") from None


def _flattened(picture: Image.Image) -> Image.Image:
    """Eight bits per channel, with transparency laid over white."""
    if picture.mode.startswith("I") or picture.mode == "F":
        # Pillow's own conversion would clip these instead of scaling them.
        white = 1 if picture.mode == "F" else 65535
        scaled = np.asarray(picture, dtype=np.float32) * (255 / white)
        return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        return Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        )
    return picture
