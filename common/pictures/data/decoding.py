"""From a picture as it is stored to the pixels that training sees."""

import functools
import io
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from common.pictures.data.settings import PictureSettings

# A file's bytes, or uint8 pixels as [H, W] or [H, W, C].
Stored = bytes | np.ndarray

# A file's ending proves nothing, and some of Pillow's other readers start external programs.
_FORMATS = "PNG JPEG WEBP TIFF BMP GIF AVIF HEIF JPEG2000 PSD PPM QOI ICO PCX TGA"
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 30_000_000
# Huge pictures are decoded one at a time, so that memory does not grow with the thread count.
_one_huge_picture = threading.Lock()


class Unreadable(Exception):
    """One picture cannot be used. The message says why."""


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray
    conversions: list[str]


def is_grey(stored: Stored, settings: PictureSettings) -> bool:
    with _opened(stored, settings) as picture:
        return _is_grey(picture)


def _has_odd_key(stored: Stored) -> bool:
    """Whether it is a PNG with one transparent colour, of a depth that Pillow does not scale."""
    if not (isinstance(stored, bytes) and stored.startswith(b"\x89PNG")):
        return False
    is_odd = tuple(stored[24:26]) in ((2, 0), (4, 0), (16, 0), (16, 2))
    return is_odd and b"tRNS" in stored.partition(b"IDAT")[0]


def size_of(stored: Stored, settings: PictureSettings) -> tuple[int, int]:
    with _opened(stored, settings) as picture:
        return picture.size


def decode(stored: Stored, settings: PictureSettings, channels: int) -> Decoded:
    """uint8 [channels, height, width], and what had to be done to get there.

    Of four channels, the colours are multiplied by the alpha, so that nothing invisible is left.
    """
    done: list[str] = []
    with (
        _opened(stored, settings) as opened,
        _one_huge_picture if opened.width * opened.height > _HUGE_PIXELS else nullcontext(),
    ):
        opened.load()
        alpha = _keyed_alpha(bytes(stored), opened) if _has_odd_key(stored) else None
        picture = _as_shown(opened, alpha, None if channels == 4 else settings.background, done)
        if _is_grey(opened) != (channels == 1):
            done.append("colour to grey" if channels == 1 else "grey to colour")
        picture = picture.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
        picture = _fitted(picture.convert("RGBa") if channels == 4 else picture, settings, done)
    return Decoded(np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1), done)


def to_eight_bits(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (np.nan_to_num(values.astype(np.float32)) - black) * (255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)


@contextmanager
def _opened(stored: Stored, settings: PictureSettings) -> Iterator[Image.Image]:
    most = settings.max_megapixels * 1e6
    # Pillow's own limit is below what phones take. It stays as a second line of defence.
    if Image.MAX_IMAGE_PIXELS and most > Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = int(most)
    too_large = Unreadable(f"more than data.max_megapixels ({settings.max_megapixels:g})")
    try:
        if isinstance(stored, np.ndarray):
            picture = Image.fromarray(stored)
        else:
            picture = Image.open(io.BytesIO(stored), formats=_formats())
        with picture:
            if picture.width * picture.height > most:
                raise too_large
            yield picture
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise Unreadable(_why_unidentified(bytes(stored[:12]))) from None
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Decoders meet damage with every kind of exception.
        raise Unreadable(str(error) or type(error).__name__) from None


@functools.cache
def _formats() -> list[str]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    # Odd metadata and great size are either harmless or reported with the file's name.
    warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|JpegImagePlugin)")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    Image.init()
    return [name for name in _FORMATS.split() if name in Image.OPEN]


def _why_unidentified(head: bytes) -> str:
    if head[4:10] in (b"ftyphe", b"ftypmi") and "HEIF" not in _formats():
        return "HEIC needs `pip install pillow-heif`"
    return "not a picture in a known format" if head else "empty file"


def _is_grey(picture: Image.Image) -> bool:
    if picture.mode in ("P", "PA"):
        palette = picture.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(picture.mode) == "L"


def _keyed_alpha(png: bytes, opened: Image.Image) -> Image.Image | None:
    if (key := opened.info.pop("transparency", None)) is None:
        return None
    values, depth = np.atleast_3d(np.asarray(opened)), png[24]
    if depth < 8:
        values = values // (255 // (2**depth - 1))
    elif opened.mode == "RGB":
        # Pillow keeps the high bytes. Told that they come last, it keeps the low ones.
        with Image.open(io.BytesIO(png), formats=["PNG"]) as low:
            low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
            values = values.astype(np.uint16) << 8 | np.asarray(low)
    return Image.fromarray(np.where((values == key).all(2), 0, 255).astype(np.uint8))


def _as_shown(
    opened: Image.Image, alpha: Image.Image | None, background: str | None, done: list[str]
) -> Image.Image:
    picture = opened
    if opened.mode.startswith(("I", "F")):
        done.append("reduced to 8 bits")
        picture = _reduced(opened)
    elif opened.has_transparency_data:
        picture = opened.convert("LA" if opened.mode in ("1", "L", "LA") else "RGBA")
        picture, alpha = picture.convert(picture.mode[:-1]), picture.getchannel("A")
    elif opened.mode in ("P", "1", "YCbCr", "RGBX"):
        picture = opened.convert("L" if opened.mode == "1" else "RGB")
    if picture.mode in ("CMYK", "LAB"):
        done.append(f"{picture.mode} to RGB")
    if transform := _transform_to_srgb(opened.info.get("icc_profile"), picture.mode):
        done.append("colour profile to sRGB")
        picture = transform.apply(picture)
    if alpha and not background:
        picture = Image.merge("RGBA", (*picture.convert("RGB").split(), alpha))
    elif alpha and alpha.getextrema() != (255, 255):
        done.append(f"transparency over {background}")
        backdrop = Image.new(picture.mode, picture.size, background)
        picture = Image.composite(picture, backdrop, alpha)
    if (turn := _uprighting(opened)) is not None:
        done.append("turned upright")
        picture = picture.transpose(turn)
    return picture


def _reduced(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep pictures instead of scaling them."""
    values, tags = np.asarray(picture), getattr(picture, "tag_v2", {})
    if picture.mode == "F":
        peak = np.nan_to_num(values).max()
        white = 1 if peak <= 2 else 255 if peak <= 256 else 65535
        if (lowest := np.nan_to_num(values).min()) < -peak / 10 or peak > 65535:
            raise Unreadable(f"values from {lowest:g} to {peak:g}, so what is white is unclear")
    elif tags.get(ExifTags.Base.BitsPerSample) == (12,):
        white = 4095
    else:
        white = 65535 if values.max() <= 65535 else 2**31 - 1
    zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(to_eight_bits(values, *((white, 0) if zero_is_white else (0, white))))


@functools.lru_cache(maxsize=32)
def _transform_to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Like a viewer, this passes over a profile that is damaged or does not suit the picture."""
    with suppress(ImageCms.PyCMSError, OSError):
        if mode == "LAB":
            source = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB"))
        elif profile:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        else:
            return None
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            # Its cache of the last pixel would make a transform unsafe to share between threads.
            target, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
            return ImageCms.buildTransform(source, target, mode, "RGB", flags=flags)
    return None


def _uprighting(picture: Image.Image) -> Image.Transpose | None:
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        return _UPRIGHTING.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _fitted(picture: Image.Image, settings: PictureSettings, done: list[str]) -> Image.Image:
    (width, height), target = picture.size, settings.height_and_width[::-1]
    resampling = Image.Resampling[settings.filter.upper()]
    factors = Fraction(target[0], width), Fraction(target[1], height)
    if factors[0] != factors[1]:
        done.append({"crop": "cropped", "pad": "padded", "stretch": "stretched"}[settings.fit])
    if (factor := min(factors) if settings.fit == "pad" else max(factors)) != 1:
        done.append("enlarged" if factor > 1 else "shrunk")
    if settings.fit == "crop":
        across, down = (max(1, round(length / factor)) for length in target)
        left, top = (width - across) // 2, (height - down) // 2
        picture = picture.crop((left, top, left + across, top + down))
    if settings.fit != "pad":
        return picture.resize(target, resampling)
    across, down = (max(1, round(length * factor)) for length in (width, height))
    sheet = Image.new(picture.mode, target, 0 if picture.mode == "RGBa" else settings.background)
    inner = picture.resize((across, down), resampling)
    sheet.paste(inner, ((target[0] - across) // 2, (target[1] - down) // 2))
    return sheet
