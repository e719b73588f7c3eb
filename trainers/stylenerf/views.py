"""Looking at samples from several sides: previews, animations, and maps of depth and normals."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import SampleRequest
from anyrank.pictures import Inputs, grid_of, save_animation, save_grid, save_picture
from common.data.cache.rows import save_array
from trainers.stylenerf.cameras import axes_of, camera_at
from trainers.stylenerf.flags import ViewFlags
from trainers.stylenerf.sampling import NeRFSampler, seen_by
from trainers.stylenerf.settings import CameraSettings

# A camera for each moment of a loop, from 0 to 1.
Flight = Callable[[CameraSettings, float], Tensor]

_PREVIEW_SAMPLES, _PREVIEW_ANGLES = 8, 5
_MOST_IN_ANIMATION = 6
_FLIGHT_FRAMES = 36
_FINEST_MAP = 128


def orbit(camera: CameraSettings, moment: float) -> Tensor:
    """An ellipse round the usual view; or once round the object, if the data shows every side."""
    (yaw, polar), turn = _centre(camera), 2 * math.pi * moment
    if _goes_round(camera):
        return camera_at(yaw + turn, polar, camera.fov)
    # For the published faces, this is 0.4 and 0.2.
    across, down = (2 / 3 * (high - low) for low, high in (camera.yaw, camera.polar))
    return camera_at(yaw + across * math.sin(turn), polar + down * math.cos(turn), camera.fov)


def sweep(camera: CameraSettings, moment: float) -> Tensor:
    """Across the range of yaws, and back unless that range goes all round."""
    low, high = camera.yaw
    share = moment if _goes_round(camera) else 1 - abs(1 - 2 * moment)
    return camera_at(low + share * (high - low), _centre(camera)[1], camera.fov)


def write_preview(sampler: NeRFSampler, seed: int, path: Path) -> Path:
    """A row for each sample: five angles, then its depth at the first, middle and last."""
    camera, subjects = sampler.synthesis.settings.camera, sampler.classes()
    (yaw, polar), (low, high) = _centre(camera), camera.yaw
    reach = (high - low) / 2 * (0.8 if camera.distribution == "uniform" else 1.5)
    cameras = [
        camera_at(yaw + reach * n, polar, camera.fov) for n in np.linspace(-1, 1, _PREVIEW_ANGLES)
    ]
    cells: list[Tensor] = []
    for index in range(_PREVIEW_SAMPLES):
        inputs = sampler.inputs(seed, index, subjects[index % len(subjects)])
        views = [seen_by(each, inputs) for each in cameras]
        cells += [*sampler.generate(views), *(depth_map(sampler, view) for view in views[::2])]
    save_grid([cell.expand(3, -1, -1) for cell in cells], len(cells) // _PREVIEW_SAMPLES, path)
    return path


def write_views(sampler: NeRFSampler, request: SampleRequest) -> None:
    subjects, flags = sampler.subjects(request), request.own(ViewFlags)

    def inputs_of(index: int) -> Inputs:
        return sampler.inputs(request.seed, index, subjects[index % len(subjects)])

    for index in range(request.count):
        name = sampler.file_name(request.seed, index)
        if flags.depth:
            _write_depth(sampler, inputs_of(index), request.out / "depth" / name)
        if flags.normals:
            save_picture(normal_map(sampler, inputs_of(index)), request.out / "normals" / name)
    samples = list(map(inputs_of, range(min(request.count, _MOST_IN_ANIMATION))))
    for flight, path in ((orbit, flags.orbit), (sweep, flags.sweep)):
        if path:
            _write_flight(sampler, samples, flight, request, path)


def depth_map(sampler: NeRFSampler, inputs: Inputs) -> Tensor:
    return _shaded(sampler, *sampler.depth(inputs, _map_side(sampler)))


def _shaded(sampler: NeRFSampler, depth: Tensor, opacity: Tensor) -> Tensor:
    """uint8, white where the foreground begins and black where it ends or is empty."""
    near, far = sampler.synthesis.settings.camera.depth
    return _as_pixels(sampler, ((far * opacity - depth) / (far - near))[None])


def normal_map(sampler: NeRFSampler, inputs: Inputs) -> Tensor:
    """uint8. Red, green and blue are the camera's right, up and backward."""
    side = _map_side(sampler)
    normals = torch.tensordot(axes_of(inputs[-1][None])[0], sampler.normals(inputs, side), 1)
    return _as_pixels(sampler, (normals + 1) / 2 * sampler.depth(inputs, side)[1])


def _write_depth(sampler: NeRFSampler, inputs: Inputs, path: Path) -> None:
    planes = sampler.depth(inputs, _map_side(sampler))
    save_picture(_shaded(sampler, *planes), path)
    save_array(torch.stack(planes).numpy(), path.with_suffix(".npy"))


def _write_flight(
    sampler: NeRFSampler, samples: list[Inputs], flight: Flight, request: SampleRequest, path: Path
) -> None:
    """The samples side by side, above any maps. A PNG has a column for each frame."""
    flags = request.own(ViewFlags)
    maps = [
        make for make, wanted in ((depth_map, flags.depth), (normal_map, flags.normals)) if wanted
    ]
    count = request.flags.get("frames", _FLIGHT_FRAMES)
    still, frames = path.suffix.lower() == ".png", []
    for frame in range(count):
        camera = flight(sampler.synthesis.settings.camera, frame / count)
        if sampler.camera is not None:
            camera[2:] = sampler.camera[2:]
        views = [seen_by(camera, inputs) for inputs in samples]
        cells = [
            *sampler.generate(views),
            *(make(sampler, view) for make in maps for view in views),
        ]
        frames.append(
            grid_of([cell.expand(3, -1, -1) for cell in cells], 1 if still else len(samples))
        )
    if still:
        save_grid(frames, count, path)
    else:
        save_animation(frames, path)


def _as_pixels(sampler: NeRFSampler, values: Tensor) -> Tensor:
    full = F.interpolate(values[None], sampler.generator.shapes.resolution, mode="bilinear")[0]
    return (255 * full).round().clamp(0, 255).to(torch.uint8)


def _map_side(sampler: NeRFSampler) -> int:
    return min(sampler.generator.shapes.resolution, _FINEST_MAP)


def _centre(camera: CameraSettings) -> tuple[float, float]:
    return sum(camera.yaw) / 2, sum(camera.polar) / 2


def _goes_round(camera: CameraSettings) -> bool:
    return camera.yaw[1] - camera.yaw[0] > 6
