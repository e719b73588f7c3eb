"""StyleNeRF's flags for `anyrank sample`."""

from pathlib import Path
from typing import Annotated

from pydantic import field_validator

from anyrank import OutputFile
from trainers.stylegan2.flags import StyleFlags

Flight = Annotated[Path | None, OutputFile(".png", ".gif", ".webp", ".mp4")]


class ViewFlags(StyleFlags):
    camera: tuple[float, ...] = ()
    """For stylenerf: one view, as YAW,PITCH[,FOV[,ROLL]] in degrees, such as --camera=-20,5."""
    orbit: Flight = None
    """Also fly round the first six: .png, .gif, .webp, .mp4."""
    sweep: Flight = None
    """Also fly from side to side, likewise."""
    depth: bool = False
    """Also write maps of depth."""
    normals: bool = False
    """Also write maps of normals."""
    mesh: Annotated[Path | None, OutputFile(".ply", ".obj")] = None
    """Also the first one's surface: .ply or .obj."""

    @field_validator("camera")
    @classmethod
    def _check_camera(cls, angles: tuple[float, ...]) -> tuple[float, ...]:
        if len(angles) not in (0, 2, 3, 4) or not all(0 < fov < 180 for fov in angles[2:3]):
            raise ValueError("expected yaw and pitch, and a field of view between 0 and 180 if any")
        return angles
