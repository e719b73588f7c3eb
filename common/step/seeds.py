"""Random numbers as functions of position: seed, step, phase and micro-batch, never rank."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_for(*position: int | str) -> int:
    """A 63-bit seed. Hashing spreads the position over the 32 bits that the CPU generator keeps."""
    digest = hashlib.blake2b(repr(position).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def reseed(device: torch.device, *position: int | str) -> None:
    """Seed the default generators of torch, NumPy and Python. No other GPU is touched."""
    seed = seed_for(*position)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def numpy_generator() -> np.random.Generator:
    """One that follows from torch's default generator, and so from the position in the run."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


@contextmanager
def seeded(device: torch.device, *position: int | str) -> Iterator[None]:
    """Like `reseed`, but the generators continue afterwards as if nothing had been drawn."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(device, *position)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
