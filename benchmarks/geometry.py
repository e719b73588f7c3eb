"""How the shapes of a StyleNeRF run on the bundled toy heads compare with the true ones.

python -m benchmarks.geometry RUN
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import torch

from common.runs.stored import find_model
from common.settings.layers import parse
from trainers.stylenerf.cameras import camera_at
from trainers.stylenerf.sampling import NeRFSampler, seen_by
from trainers.stylenerf.settings import StyleNeRFSettings
from trainers.stylenerf.toys import trace_toy
from trainers.stylenerf.trainer import StyleNeRF

# For a head's number and a camera: colours [side, side, 3], and depths with NaN beside the head.
View = Callable[[int, torch.Tensor], tuple[np.ndarray, np.ndarray]]

_HEADS, _YAW = 100, 0.4


def measure(view: View, fov: float) -> tuple[dict[str, float], np.ndarray]:
    """Medians over the heads, and their mean depth from the front."""
    rows, depths = [], []
    for head in range(_HEADS):
        left, front, right = (view(head, camera_at(y, math.pi / 2, fov)) for y in (-_YAW, 0, _YAW))
        depth = front[1]
        rows.append(
            {
                "nose's shift between the side views, px": _nose(left[0])[1] - _nose(right[0])[1],
                "nose before the median surface": np.nanmedian(depth) - depth[_nose(front[0])],
                "median depth": np.nanmedian(depth),
                "share of the picture that is solid": np.isfinite(depth).mean(),
            }
        )
        depths.append(depth)
    mean = np.ma.masked_invalid(depths).mean(0).filled(np.nan)
    mean[np.isfinite(depths).mean(0) < 0.5] = np.nan
    return {key: float(np.nanmedian([row[key] for row in rows])) for key in rows[0]}, mean


def _nose(colors: np.ndarray) -> tuple[int, int]:
    redness = colors[..., 0] - colors[..., 2]
    row, column = np.argwhere(redness >= redness.max() - 0.1).mean(0).round()
    return int(row), int(column)


def main(run: Path) -> None:
    model = find_model(run)
    settings = parse(StyleNeRFSettings, model.config, str(run))
    sampler = cast(NeRFSampler, StyleNeRF.stored_sampler(settings, model, torch.device("cpu"), 1))
    side = settings.data.resolution

    def true(head: int, camera: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        colors, depth = trace_toy(head, settings.camera, camera[None], side)
        return colors.reshape(side, side, 3), np.where(depth < np.inf, depth, np.nan).reshape(
            side, side
        )

    def generated(head: int, camera: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        inputs = seen_by(camera, sampler.inputs(0, head, sampler.classes()[0]))
        (pixels,), (depth, opacity) = sampler.generate([inputs]), sampler.depth(inputs, side)
        solid = torch.where(opacity > 0.5, depth / opacity, torch.nan)
        return (pixels / 255).permute(1, 2, 0).numpy(), solid.numpy()

    (of_true, a), (of_model, b) = (measure(view, settings.camera.fov) for view in (true, generated))
    for key in of_true:
        print(f"{key}: true {of_true[key]:.3f}, generated {of_model[key]:.3f}")
    both = np.isfinite(a + b)
    print(f"correlation of the mean depth maps: {np.corrcoef(a[both], b[both])[0, 1]:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
