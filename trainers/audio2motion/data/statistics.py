"""The statistics by which motion and features are normalised."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anyrank import Refusal
from common.foreign.pickles import PickledArray, read_torch_pickle
from trainers.audio2motion.data.layouts import STATISTICS
from trainers.audio2motion.data.settings import TakeSettings

_ORIGINAL_PREFIXES = {"face": "code", "body": "pose"}
_MOST_TOKENS = 50_000


def motion_statistics(
    motions: Sequence[np.ndarray], settings: TakeSettings, is_original: bool
) -> dict[str, np.ndarray]:
    """Each channel's `mean`, `scale`, `low` and `high`, over the frames that are not missing."""
    frames = np.concatenate(motions, dtype=np.float64)
    frames = frames[~np.isnan(frames[:, 0])]
    if not len(frames):
        raise Refusal("Every frame to train on is missing.", "Check the split, and the motion.")
    mean, deviation = frames.mean(0), frames.std(0)
    file = Path(settings.path or "", STATISTICS)
    if is_original and file.exists():
        mean, deviation = _published(file, _ORIGINAL_PREFIXES[settings.part], len(mean))
    scale = _floored(deviation, settings.std_floor)
    return {"mean": mean, "scale": scale, "low": frames.min(0), "high": frames.max(0)}


def feature_statistics(features: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    stride = 1 + sum(map(len, features)) // _MOST_TOKENS
    tokens = np.concatenate([part[::stride] for part in features], dtype=np.float64)
    return {"feature_mean": tokens.mean(0), "feature_scale": _floored(tokens.std(0), 0.1)}


def _floored(deviation: np.ndarray, share: float) -> np.ndarray:
    """The upper quartile is typical: a few channels in other units do not move it."""
    moving = deviation[deviation > 1e-6 * deviation.max()]
    typical = np.quantile(moving, 0.75) if len(moving) else 1.0
    return np.maximum(deviation, max(share, 1e-6) * typical if typical > 1e-12 else 1.0)


def _published(file: Path, prefix: str, channels: int) -> tuple[np.ndarray, np.ndarray]:
    stored = read_torch_pickle(file)

    def entry(key: str) -> np.ndarray:
        found = stored.get(key) if isinstance(stored, dict) else None
        values = np.ravel(found.build() if isinstance(found, PickledArray) else []).astype(float)
        if len(values) != channels or not np.isfinite(values).all():
            raise Refusal(
                f"{file} has no {key} of {channels} finite numbers.",
                "Move it away, and the statistics will be computed.",
            )
        return values

    return entry(f"{prefix}_mean"), entry(f"{prefix}_std")
