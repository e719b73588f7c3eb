"""From a shard's bytes to the values that a script sees. Nothing is ever unpickled."""

import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils._pytree import tree_map_only

from common.text import decode_text

# Some of Pillow's other readers start external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*", b"BM")


def _picture(raw: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(raw), formats=_FORMATS))


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "jpg jpeg png webp tif tiff bmp gif ppm pgm pbm": _picture,
    "cls cls2 class index": int,
    "txt text caption": decode_text,
    "json": json.loads,
    "npy": lambda raw: np.load(io.BytesIO(raw), allow_pickle=False),
}
_BY_ENDING = {ending: read for endings, read in _DECODERS.items() for ending in endings.split()}


def from_tar(sample: dict[str, Any]) -> dict[str, Any]:
    """By each file's last ending. Others stay bytes."""
    readers = ((name, _BY_ENDING.get(name.rpartition(".")[2])) for name in sample)
    return {name: read(sample[name]) if read else sample[name] for name, read in readers}


def from_parquet(value: Any) -> Any:
    """A copy, with the pictures that Hugging Face stores as bytes beside a path."""
    if isinstance(value, list):
        return list(map(from_parquet, value))
    if not isinstance(value, dict):
        return value
    raw = value["bytes"] if value.keys() == {"bytes", "path"} else None
    if raw and (raw.startswith(_SIGNATURES) or raw[8:12] == b"WEBP"):
        return _picture(raw)
    return {name: from_parquet(inner) for name, inner in value.items()}


def collate_with_pictures(items: list[Any]) -> Any:
    """torch's usual way, in which a picture becomes [C, H, W]."""

    def as_tensor(picture: Image.Image) -> torch.Tensor:
        is_plain = picture.mode in ("L", "LA", "RGB", "RGBA", "I", "I;16", "F")
        pixels = np.atleast_3d(np.array(picture if is_plain else picture.convert("RGB")))
        return torch.from_numpy(pixels).permute(2, 0, 1)

    return torch.utils.data.default_collate(tree_map_only(Image.Image, as_tensor, items))
