"""Scores of generated motion: audio2photoreal's five, and explained variance."""

from collections.abc import Sequence

import torch
from torch import Tensor

from common.distances import Moments, frechet_distance

_PAIRS = 10_000


def motion_scores(
    generated: Sequence[Tensor], true: Sequence[Tensor], training_mean: Tensor, window: int
) -> dict[str, float]:
    """For each take: [repetitions, frames, channels], and [frames, channels] with NaN if missing.

    Variance over time is taken within consecutive windows, of which a short last one is left out.
    """
    generated, true = [part.double() for part in generated], [part.double() for part in true]
    made, real = torch.cat(generated, 1), torch.cat(true)
    frames = made.flatten(0, 1)
    steps = torch.cat([part.diff(dim=1) for part in generated], 1).flatten(0, 1)
    clips = [clip for part in generated for clip in part.split(window, 1)]
    clips = [clip for clip in clips if clip.shape[1] == window] or clips
    source = torch.Generator().manual_seed(0)
    first, second = (frames[torch.randperm(len(frames), generator=source)[:_PAIRS]] for _ in "12")
    error, spread = ((real - guess).square().nansum() for guess in (made.mean(0), training_mean))
    return {
        "explained_variance": float(1 - error / spread.clamp(min=1e-30)),
        "fid_g": _distance(frames, real),
        "fid_k": _distance(steps, torch.cat([part.diff(dim=0) for part in true])),
        "var_g": float((first - second).norm(dim=1).mean()),
        "var_k": float(torch.stack([clip.var(1, correction=0) for clip in clips]).mean()),
        "cross_var": float(made.var(0, correction=0).mean()),
    }


def _distance(made: Tensor, real: Tensor) -> float:
    return frechet_distance(Moments.of([made]), Moments.of([real[~real.isnan().any(1)]]))
