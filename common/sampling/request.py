"""What `anyrank sample` asks of a trainer."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class SampleRequest:
    out: Path
    count: int
    seed: int
    device: torch.device
    truncation: float = 1.0
    classes: tuple[str, ...] = ()
    like: tuple[Path, ...] = ()
    grid: Path | None = None
    interpolation: Path | None = None
    frames: int = 16
    mixing: Path | None = None
    mixing_rows: tuple[int, ...] | None = None
