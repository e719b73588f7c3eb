"""The surface of a density, as a file of triangles."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, write_atomically
from anyrank.pictures import Inputs
from common.extras import import_extra
from trainers.stylenerf.fields import Probe
from trainers.stylenerf.sampling import NeRFSampler
from trainers.stylenerf.settings import MeshSettings


def surface_of(
    density: Callable[[Tensor], Tensor], half_side: float, settings: MeshSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Vertices, and triangles that face outwards, in a cube round the origin.

    `density` takes [points, 3]. Whatever reaches the cube's sides is closed off there.
    """
    measure = import_extra("skimage.measure", "mesh", "A mesh")
    line = torch.linspace(-half_side, half_side, settings.resolution)
    slices = [density(torch.cartesian_prod(x[None], line, line)) for x in line]
    volume = torch.stack(slices).view([settings.resolution] * 3).cpu().numpy()
    if not volume.min() < settings.level < volume.max():
        raise Refusal(
            f"The density goes from {volume.min():.3g} to {volume.max():.3g}, so has no surface "
            f"at {settings.level:g}.",
            "Choose a level between those with --set mesh.level=..., or train for longer.",
        )
    spacing = 2 * half_side / (settings.resolution - 1)
    closed = np.pad(volume, 1, constant_values=volume.min())
    vertices, triangles, *_ = measure.marching_cubes(
        closed, settings.level, gradient_direction="ascent", allow_degenerate=False
    )
    return (vertices - 1) * spacing - half_side, triangles


def save_mesh(vertices: np.ndarray, triangles: np.ndarray, colors: np.ndarray, path: Path) -> None:
    """As Wavefront OBJ, or as PLY with the vertices' uint8 colours."""
    places = [" ".join(f"{value:.6g}" for value in vertex) for vertex in vertices.tolist()]
    if path.suffix.lower() == ".obj":
        lines = [f"v {place}" for place in places]
        lines += [f"f {a} {b} {c}" for a, b, c in (triangles + 1).tolist()]
    else:
        lines = ["ply", "format ascii 1.0", f"element vertex {len(vertices)}"]
        lines += [f"property float {axis}" for axis in "xyz"]
        lines += [f"property uchar {name}" for name in ("red", "green", "blue")]
        lines += [
            f"element face {len(triangles)}",
            "property list uchar int vertex_indices",
            "end_header",
        ]
        lines += [
            f"{at} {r} {g} {b}" for at, (r, g, b) in zip(places, colors.tolist(), strict=True)
        ]
        lines += [f"3 {a} {b} {c}" for a, b, c in triangles.tolist()]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "\n".join(lines) + "\n")


@torch.no_grad()
def write_mesh(sampler: NeRFSampler, inputs: Inputs, path: Path) -> None:
    field, settings = sampler.synthesis.fg_nerf, sampler.synthesis.settings
    rows = sampler.scene(*sampler.stacked([inputs])).rows

    def probe(points: Tensor) -> Probe:
        return field(points[None].to(sampler.device), rows)

    near, far = settings.camera.depth
    vertices, triangles = surface_of(
        lambda points: probe(points).density[0], (far - near) / 2, settings.mesh
    )
    parts = torch.from_numpy(vertices).float().split(1 << 16)
    colors = torch.cat([field.values(probe(part).hidden, rows).color[0] for part in parts])
    pixels = ((colors + 1) * 127.5).round().clamp(0, 255).to("cpu", torch.uint8).expand(-1, 3)
    save_mesh(vertices, triangles, pixels.numpy(), path)
