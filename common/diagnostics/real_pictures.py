"""The pictures in a batch of any shape. The first that a run trains on become its real.png."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from common.engine.hooks import Hook
from common.files import replacing
from common.step.batches import map_tensors
from common.step.context import Share

_MOST_PICTURES, _MOST_NUMBERS = 64, 1 << 24
_SMALLEST_SIDE, _LARGEST_SIDE = 8, 256


class RealPictures(Hook):
    """They stay on their device until there are enough, so that only one step waits for it."""

    def __init__(self, path: Path | None) -> None:
        self._path = path if path and not path.exists() else None
        self._batches: list[Tensor] = []
        self._room = _MOST_PICTURES

    def on_data(self, share: Share) -> None:
        if not (self._path and self._room) or (batch := share.get(0)) is None:
            return
        if (found := pictures_in(batch)) is None:
            self._room = 0
            return
        if not self._batches:
            self._room = min(self._room, max(1, _MOST_NUMBERS // found[0].numel()))
        self._batches.append(found[: self._room].clone())
        self._room -= len(self._batches[-1])

    def before_report(self, is_last: bool) -> None:
        if self._path and not self._room:
            self._save()

    def close(self, has_failed: bool) -> None:
        if not has_failed:
            self._save()

    def _save(self) -> None:
        (path, self._path), (batches, self._batches) = (self._path, None), (self._batches, [])
        if path and batches:
            with suppress(OSError):
                save_sheet(batches, path)


def pictures_in(batch: Any) -> Tensor | None:
    """Its first tensor of that shape."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        channels = (1, 3, 4) if tensor.dtype == torch.uint8 else (1, 3)
        is_large = tensor.ndim == 4 and len(tensor) and min(tensor.shape[2:]) >= _SMALLEST_SIDE
        if is_large and tensor.shape[1] in channels and tensor.layout == torch.strided:
            found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found[0].detach() if found and not found[0].is_complex() else None


def _as_images(pixels: Tensor) -> list[Image.Image]:
    """Floats are stretched to the full range."""
    pixels = pixels.cpu()
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num(0, 0, 0)
        low, high = pixels.aminmax()
        pixels = ((pixels - low) / (high - low).clamp(min=1e-12) * 255).round().byte()
    rows = pixels.permute(0, 2, 3, 1).squeeze(3).numpy()
    mode = {1: "L", 3: "RGB", 4: "RGBa"}[pixels.shape[1]]
    pictures = [
        Image.frombytes(mode, row.shape[1::-1], row.tobytes()).convert(mode.upper()) for row in rows
    ]
    for picture in pictures:
        picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return pictures


def save_sheet(batches: list[Tensor], path: Path) -> None:
    """Row by row, in a grid that is about square."""
    pictures = [picture for batch in batches for picture in _as_images(batch)]
    columns = math.ceil(len(pictures) ** 0.5)
    width, height = (max(sides) for sides in zip(*(p.size for p in pictures), strict=True))
    mode = "RGBA" if pictures[0].mode == "RGBA" else "RGB"
    sheet = Image.new(mode, (columns * width, math.ceil(len(pictures) / columns) * height))
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (number % columns * width, number // columns * height))
    with replacing(path) as aside:
        sheet.save(aside, "png")
