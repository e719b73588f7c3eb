"""The forward diffusion of feature maps, in which each channel has a timestep of its own."""

import torch
from torch import Tensor

from anyrank import untraced
from trainers.diffusion_gan.chain import Chain, scales

_MOST_DRAWN = 48


class FeatureChain(Chain):
    def drawn_at(self, p: float) -> int:
        return min(round(len(self.pool) * p), _MOST_DRAWN)

    def disturbed(self, maps: Tensor) -> Tensor:
        factors = untraced(self._draw_for_channels, tuple(maps.shape[:2]), maps.device)
        return self._mixed(maps, factors, torch.randn_like(maps))

    def _draw_for_channels(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        return self._factors(self.pool[torch.randint(len(self.pool), shape)], device)

    def _factors(self, t: Tensor, device: torch.device) -> Tensor:
        factors = scales(self.settings, int(self.length))[:, t, None, None]
        return factors.to(device, non_blocking=True)
