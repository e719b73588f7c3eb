"""Between the data's units and the networks'."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn


class Normalizer(nn.Module):
    """Whatever is NaN, as padding and missing frames are, becomes 0."""

    follows_from_data = True
    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, statistics: Mapping[str, np.ndarray | Tensor]) -> None:
        super().__init__()
        for name, values in statistics.items():
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.float32).clone())

    def motion(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.scale).nan_to_num()

    def features(self, tokens: Tensor) -> Tensor:
        return ((tokens - self.feature_mean) / self.feature_scale).nan_to_num()

    def restored(self, motion: Tensor, clamp: bool | Tensor = False) -> Tensor:
        """A channel that never moved in training stays where it was."""
        values = motion.float() * self.scale + self.mean
        is_still = self.high - self.low <= 1e-6 * self.scale
        return torch.where(is_still | clamp, values.clamp(self.low, self.high), values)

    def keyframes(self, values: Tensor, every: int) -> tuple[Tensor, Tensor]:
        """Those of [..., frames, channels], normalised, and which of them are present."""
        poses = values[..., ::every, :]
        return self.motion(poses), ~poses[..., 0].isnan()
