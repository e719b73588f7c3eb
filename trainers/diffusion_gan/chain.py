"""The forward diffusion through which the discriminator sees pictures."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from anyrank import untraced
from common.nn.noise_schedules import cosine_betas
from trainers.diffusion_gan.settings import ChainSettings

_POOL = 64


class Chain(nn.Module):
    """Its state stays on the host, where the timesteps are picked."""

    follows_from_data = True

    def __init__(self, settings: ChainSettings, p: float) -> None:
        super().__init__()
        self.settings = settings
        self.length = nn.Buffer(torch.tensor(0))
        self.pool = nn.Buffer(torch.zeros(_POOL, dtype=torch.int64))
        self.rebuild(p)

    def rebuild(self, p: float) -> None:
        """Fit the length to the strength, and draw the part of the pool that is not 0."""
        length = length_at(self.settings, p)
        chances = timestep_weights(self.settings, length)
        self.length.fill_(length)
        self.pool.zero_()
        if count := self.drawn_at(p):
            self.pool[-count:] = 1 + chances.multinomial(count, replacement=True)

    def drawn_at(self, p: float) -> int:
        return _POOL // 2

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The diffused pictures, and their timesteps as a column of floats."""
        factors, t = untraced(self._draw, len(images), images.device)
        return self._mixed(images, factors, torch.randn_like(images)), t

    def diffuse(self, images: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        return self._mixed(images, self._factors(t, images.device), noise)

    def _draw(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        t = self.pool[torch.randint(_POOL, [count])]
        return self._factors(t, device), t[:, None].float().to(device, non_blocking=True)

    def _factors(self, t: Tensor, device: torch.device) -> Tensor:
        factors = scales(self.settings, int(self.length))[:, t, None, None, None]
        return factors.to(device, non_blocking=True)

    def _mixed(self, images: Tensor, factors: Tensor, noise: Tensor) -> Tensor:
        of_signal, of_noise = factors
        return torch.addcmul(of_signal * images, of_noise, noise, value=self.settings.noise)


def length_at(settings: ChainSettings, p: float) -> int:
    return settings.t_min + round(min(max(p, 0), 1) * (settings.t_max - settings.t_min))


def timestep_weights(settings: ChainSettings, length: int) -> Tensor:
    """For t = 1 to `length`, in proportion to their probabilities."""
    is_priority = settings.timesteps == "priority"
    return torch.arange(float(length)) if is_priority else torch.ones(length)


@lru_cache(maxsize=4)
def scales(settings: ChainSettings, length: int) -> Tensor:
    """[2, length + 1]: the factors of the picture and of the noise, from t = 0 on."""
    alphas = 1 - torch.from_numpy(betas(settings, length)).float()
    kept = torch.cat([torch.ones(1), alphas.cumprod(0)])
    return torch.stack([kept, 1 - kept]).sqrt()


def betas(settings: ChainSettings, length: int) -> np.ndarray:
    first, last, t = settings.beta_start, settings.beta_end, np.arange(1, length + 1)
    match settings.schedule:
        case "linear":
            return np.linspace(first, last, length)
        case "quad":
            return np.linspace(first**0.5, last**0.5, length) ** 2
        case "const":
            return np.full(length, last)
        case "sigmoid":
            return first + (last - first) / (1 + np.exp(-np.linspace(-6, 6, length)))
        case "jsd":
            return 1 / (length - t + 1)
        case "cosine":
            return cosine_betas(length)
        case "continuous_t":
            return 1 - np.exp(-0.1 / length - 2.45 * (2 * t - 1) / length**2)
