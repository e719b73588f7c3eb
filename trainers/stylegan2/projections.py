"""The files in which `anyrank project` keeps what it found, and from which `sample` takes it."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, write_atomically
from anyrank.pictures import PictureSettings
from common.pictures.data.sources.stacks import explaining_damage, open_stacks

FILE = "projected_w.npz"

# `w` is [rows, width]. StyleNeRF adds `background` and `camera`.
Projected = dict[str, Tensor]


def write_projected(found: Projected, folder: Path) -> None:
    arrays: Any = {name: tensor[None].detach().cpu().numpy() for name, tensor in found.items()}
    np.savez(file := io.BytesIO(), **arrays)
    write_atomically(folder / FILE, file.getvalue())


def read_projected(path: Path) -> list[Projected]:
    """Of one file, or of all below a folder."""
    found: list[Projected] = []
    for file in sorted(path.rglob(FILE)) if path.is_dir() else [path]:
        with explaining_damage(file):
            stacks = open_stacks(file, PictureSettings()).items()
            arrays = {name or "w": torch.tensor(np.array(s[:], np.float32)) for name, s in stacks}
        if "w" not in arrays or len({len(array) for array in arrays.values()}) > 1:
            raise Refusal(f"{file} holds no projected w.", "Name a file of `anyrank project`.")
        found += [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    if not found:
        raise Refusal(f"{path} holds no {FILE}.", "Make one with `anyrank project`.")
    return found
