"""Progressive growing: which blocks are active, and real pictures at their resolution."""

from typing import NamedTuple

import torch
from torch import Tensor

from common.nn.constants import constant

_LOBES = 4
# In a traced phase, a share below 1 is a tensor, so that one graph serves the whole fade.
Fade = float | Tensor


class Stage(NamedTuple):
    """So many blocks are active, and the newest has the share `fade` in the picture."""

    blocks: int
    fade: Fade

    @classmethod
    def at(cls, progress: float, blocks: int) -> "Stage":
        if progress <= 0 or progress >= 1 or not blocks:
            return cls(blocks if progress >= 1 else 0, 1.0)
        whole, fade = divmod(progress * blocks, 1)
        return cls(int(whole) + 1, fade)


def is_fading(fade: Fade) -> bool:
    return isinstance(fade, Tensor) or fade < 1


def faded(old: Tensor, new: Tensor, fade: Fade) -> Tensor:
    return old.lerp(new, fade.to(old.dtype)) if isinstance(fade, Tensor) else old.lerp(new, fade)


def shrunk(pixels: Tensor, side: int) -> Tensor:
    """uint8 to uint8, by a Lanczos filter of eight taps that does not widen, as OpenCV's."""
    if side == pixels.shape[-1]:
        return pixels
    matrix = _lanczos(pixels.shape[-1], side, pixels.device)
    return (matrix @ pixels.float() @ matrix.T).round().clamp(0, 255).to(torch.uint8)


def stretched(images: Tensor) -> Tensor:
    """Bilinear, to twice the size. torch's own has no deterministic backward pass on CUDA."""
    for _ in range(2):
        before = torch.cat([images[..., :1], images[..., :-1]], -1)
        after = torch.cat([images[..., 1:], images[..., -1:]], -1)
        images = (
            torch.stack([images.lerp(before, 0.25), images.lerp(after, 0.25)], -1).flatten(-2).mT
        )
    return images


@constant
def _lanczos(source: int, target: int, device: torch.device) -> Tensor:
    centres = (torch.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = centres.floor() + torch.arange(1 - _LOBES, 1 + _LOBES)
    weights = (taps - centres).sinc() * ((taps - centres) / _LOBES).sinc()
    matrix = torch.zeros(target, source).scatter_add(1, taps.long().clamp(0, source - 1), weights)
    return (matrix / matrix.sum(1, keepdim=True)).to(device, non_blocking=True)
