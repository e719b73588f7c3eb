"""What `anyrank project` asks of a trainer."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ProjectRequest:
    """`photos` gives each picture under the folder that its results go to."""

    photos: dict[Path, Path]
    steps: int
    seed: int
    device: "torch.device"
    classes: tuple[str, ...] = ()
    video: bool = True
