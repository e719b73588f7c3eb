"""From a shard's bytes to the values that a script sees. Nothing is ever unpickled."""

import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils._pytree import tree_leaves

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
    """torch's usual way. A picture becomes [C, H, W], and a column's list of numbers a tensor."""
    return torch.utils.data.default_collate(list(map(_prepared, items)))


def _prepared(value: Any, is_column: bool = False) -> Any:
    if isinstance(value, Image.Image):
        is_plain = value.mode in ("L", "LA", "RGB", "RGBA", "I", "I;16", "F")
        pixels = np.atleast_3d(np.array(value if is_plain else value.convert("RGB")))
        return torch.from_numpy(pixels).permute(2, 0, 1)
    if type(value) is dict:
        stored = (
            value | {"path": value["path"] or ""} if value.keys() == {"bytes", "path"} else value
        )
        return {name: _prepared(inner, is_column=True) for name, inner in stored.items()}
    if (
        is_column
        and type(value) is list
        and isinstance(next(iter(tree_leaves(value)), ""), int | float)
    ):
        return torch.tensor(value)
    return type(value)(map(_prepared, value)) if type(value) in (list, tuple) else value
