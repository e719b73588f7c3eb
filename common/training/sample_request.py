"""What `anyrank sample` asks of a trainer."""

from dataclasses import MISSING, dataclass, fields
from pathlib import Path

import torch

from common.errors import Refusal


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
    audio: Path | None = None
    guidance: float | None = None
    style: str | None = None
    guide: Path | None = None
    keyframes: Path | None = None
    # Yaw and pitch, then perhaps the field of view and roll; in degrees.
    camera: tuple[float, ...] = ()
    orbit: Path | None = None
    sweep: Path | None = None
    depth: bool = False
    normals: bool = False
    mesh: Path | None = None
    flight_frames: int = 36

    def allow_only(self, *options: str) -> None:
        """Refuse any other option that was given, rather than ignore it."""
        for field in fields(self):
            if field.name not in options and field.default not in (
                MISSING,
                getattr(self, field.name),
            ):
                flag = "--class" if field.name == "classes" else "--" + field.name.replace("_", "-")
                raise Refusal(f"{flag} means nothing to this model.", "Leave it out.")
