"""Variance schedules that several diffusion processes share."""

import numpy as np


def cosine_betas(length: int) -> np.ndarray:
    """Nichol and Dhariwal's, 2021."""
    kept = np.cos((np.arange(length + 1) / length + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - kept[1:] / kept[:-1], 0.999)
