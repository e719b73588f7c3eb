"""The diffusion process: noising, the masked losses, and DDIM. The network predicts x0."""

import re
from functools import cache

import numpy as np
import torch
from torch import Tensor

from common.nn.constants import constant
from common.nn.noise_schedules import cosine_betas

STEPS = 1000


@cache
def signal_shares(schedule: str) -> np.ndarray:
    """Alpha bar, for each timestep."""
    betas = cosine_betas(STEPS) if schedule == "cosine" else np.linspace(1e-4, 0.02, STEPS)
    return np.cumprod(1 - betas)


def noised(clean: Tensor, noise: Tensor, t: Tensor, schedule: str) -> Tensor:
    shares = _roots_of_shares(schedule, clean.device)
    factors = shares[:, t.to(clean.device, non_blocking=True), None, None]
    return factors[0] * clean + factors[1] * noise


@constant
def _roots_of_shares(schedule: str, device: torch.device) -> Tensor:
    share = torch.from_numpy(signal_shares(schedule))
    return torch.stack([share, 1 - share]).sqrt().float().to(device, non_blocking=True)


def masked_error(residual: Tensor, counted: Tensor) -> Tensor:
    """Each sample's mean square over its counted frames. The others may hold anything."""
    squares = torch.where(counted[..., None], residual, 0).square().mean(2)
    return squares.sum(1) / counted.sum(1).clamp(min=1)


def kept_steps(respacing: str) -> list[int]:
    """In rising order."""
    if respacing in ("", "all"):
        return list(range(STEPS))
    if found := re.fullmatch(r"ddim([0-9]+)", respacing):
        for stride in range(1, STEPS + 1):
            if len(range(0, STEPS, stride)) == int(found[1]):
                return list(range(0, STEPS, stride))
        raise ValueError(f"no whole stride gives {respacing}; try {found[1]} without ddim")
    if not re.fullmatch(r"[0-9]+(, ?[0-9]+)*", respacing):
        raise ValueError(f"respacing is '{respacing}', not like ddim100, 50, 10,15,20 or all")
    counts, kept = list(map(int, respacing.split(","))), []
    for count, section in zip(counts, np.array_split(np.arange(STEPS), len(counts)), strict=True):
        if not 1 <= count <= len(section):
            raise ValueError(f"respacing takes 1 to {len(section)} steps of a section, not {count}")
        kept += section[np.linspace(0, len(section) - 1, count).round().astype(int)].tolist()
    return kept


def ddim_step(x: Tensor, predicted: Tensor, share: float, next_share: float) -> Tensor:
    """From the timestep with one signal share to that with the next, adding no noise."""
    noise = (x - share**0.5 * predicted) / (1 - share) ** 0.5
    return next_share**0.5 * predicted + (1 - next_share) ** 0.5 * noise
