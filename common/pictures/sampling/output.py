"""Writing generated pictures: as files in folders, as grids and as animations."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from common.files import write_atomically
from common.pictures.data.conversion import encode_png
from common.pictures.sampling.animation import save_animation
from common.pictures.sampling.sampler import Inputs, Sampler, Subject, as_pixels
from common.training.requests import SampleRequest

_PREVIEW_SIDE = 10
_MOST_IN_GRID = 400
_MOST_COLUMNS = 20
_MOST_STOPS = 10
_MIXING_SIDE = 5


def write_preview(sampler: Sampler, seed: int, path: Path) -> Path:
    """One row for each of up to ten classes, with the same latents every time."""
    classes = sampler.classes()
    rows = [classes[row * len(classes) // _PREVIEW_SIDE] for row in range(_PREVIEW_SIDE)]
    inputs = [sampler.inputs(seed, n, rows[n // _PREVIEW_SIDE]) for n in range(_PREVIEW_SIDE**2)]
    save_grid(list(sampler.generate(inputs)), _PREVIEW_SIDE, path)
    return path


def write_samples(sampler: Sampler, request: SampleRequest) -> None:
    subjects = sampler.subjects(request)

    def inputs_of(index: int) -> Inputs:
        return sampler.inputs(request.seed, index, subjects[index % len(subjects)])

    if request.mixing:
        parents = [inputs_of(index) for index in range(2 * _MIXING_SIDE)]
        _write_mixing(sampler, parents, request.mixing_rows, request.mixing)
    for_grid = []
    for index, pixels in enumerate(sampler.generate(map(inputs_of, range(request.count)))):
        folder = request.out / subjects[index % len(subjects)].folder
        save_picture(pixels, folder / sampler.file_name(request.seed, index))
        if request.grid and index < _MOST_IN_GRID:
            for_grid.append(pixels)
    if request.grid:
        _write_grid(for_grid, subjects, request.grid)
    if request.interpolation:
        stops = [inputs_of(index) for index in range(max(2, min(request.count, _MOST_STOPS)))]
        _write_interpolation(sampler, stops, request.frames, request.interpolation)


def save_images(images: Tensor, path: Path) -> Path:
    """[N, channels, height, width] in [-1, 1] as one PNG, in a grid that is about square."""
    pictures = list(as_pixels(images))
    save_grid(pictures, math.ceil(len(pictures) ** 0.5), path)
    return path


def save_picture(pixels: Tensor, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, encode_png(pixels.numpy()))


def save_grid(pictures: list[Tensor], columns: int, path: Path) -> None:
    save_picture(grid_of(pictures, columns), path)


def grid_of(pictures: list[Tensor], columns: int) -> Tensor:
    cells = torch.stack(pictures + [torch.zeros_like(pictures[0])] * (-len(pictures) % columns))
    return cells.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)


def _write_grid(pictures: list[Tensor], subjects: list[Subject], path: Path) -> None:
    """A column for each subject where they are few, under its example if it has one."""
    examples = [subject.example for subject in subjects if subject.example is not None]
    if 1 < len(subjects) <= _MOST_COLUMNS:
        heading = examples if len(examples) == len(subjects) else []
        save_grid(heading + pictures, len(subjects), path)
    else:
        cells = (examples if len(subjects) == 1 else []) + pictures
        save_grid(cells, math.ceil(len(cells) ** 0.5), path)


def _write_mixing(
    sampler: Sampler, parents: list[Inputs], rows: Sequence[int] | None, path: Path
) -> None:
    """Each cell is the picture on its left, with some styles of the picture at its top."""
    left, top = parents[:_MIXING_SIDE], parents[_MIXING_SIDE:]
    cells = list(top)
    for first in left:
        cells += [first, *(sampler.mix(first, second, rows) for second in top)]
    pictures = list(sampler.generate(cells))
    save_grid([torch.zeros_like(pictures[0]), *pictures], _MIXING_SIDE + 1, path)


def _write_interpolation(sampler: Sampler, stops: list[Inputs], frames: int, path: Path) -> None:
    """A PNG has a row from each stop to the next. An animation goes round them all."""
    still = path.suffix.lower() == ".png"
    shares = [frame / (frames - still) for frame in range(frames)]
    legs = itertools.pairwise(stops if still else [*stops, stops[0]])
    pictures = list(sampler.generate(sampler.blend(a, b, s) for a, b in legs for s in shares))
    if still:
        save_grid(pictures, frames, path)
        return
    save_animation(pictures, path)
