"""Writing generated pictures: as grids, and as files in class folders."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from common.errors import Refusal
from common.files import write_atomically
from common.settings.layers import suggestion


def to_pixels(images: Tensor) -> Tensor:
    """Floats in [-1, 1] as uint8 on the CPU."""
    return ((images.float().nan_to_num() + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8)


def save_picture(pixels: Tensor, path: Path) -> None:
    encoded = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(encoded, "PNG")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, encoded.getvalue())


def save_grid(pixels: Tensor, columns: int, path: Path) -> None:
    count, channels, height, width = pixels.shape
    rows = math.ceil(count / columns)
    cells = torch.cat([pixels, pixels.new_zeros(rows * columns - count, channels, height, width)])
    sheet = cells.unflatten(0, (rows, columns)).permute(2, 0, 3, 1, 4)
    save_picture(sheet.reshape(channels, rows * height, columns * width), path)


def class_folder(label: int, name: str) -> str:
    """`3-dress`. The name comes from a file, so nothing in it may lead out of the folder."""
    return f"{label}-" + re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)[:60]


def choose_labels(wanted: Sequence[str], class_names: Sequence[str]) -> list[int]:
    """The labels of classes given by name or number; all of them if none is given."""
    if wanted and not class_names:
        raise Refusal("This model has no classes.", "Leave out --class.")
    known = {str(n): n for n in range(len(class_names))} | {c: n for n, c in enumerate(class_names)}
    for name in wanted:
        if name not in known:
            raise Refusal(
                f"There is no class '{name}'.{suggestion(name, class_names)}",
                f"Give a name, or a number from 0 to {len(class_names) - 1}.",
            )
    return [known[name] for name in wanted] or list(range(len(class_names) or 1))
