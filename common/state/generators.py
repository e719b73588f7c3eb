"""The random generators of torch, NumPy and Python, behind one pair of functions."""

import json
import random
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

_KINDS = get_args(Generator)
_DEFAULTS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


def is_generator(value: object) -> bool:
    """The default ones do not count, since they are seeded by position."""
    kind = type(value)
    return (
        issubclass(kind, _KINDS)
        and kind is not random.SystemRandom
        and not any(value is default for default in _DEFAULTS)
    )


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def bytes_of(generator: Any) -> Tensor:
    state = state_of(generator)
    if isinstance(state, Tensor):
        return state
    text = json.dumps(state, default=lambda array: array.tolist())
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def load_bytes(generator: Any, raw: Tensor) -> None:
    if not isinstance(generator, torch.Generator):
        set_state(generator, json.loads(raw.cpu().numpy().tobytes()))
    # The CPU's and a GPU's are of different kinds, and so draw other numbers in any case.
    elif len(raw) == len(generator.get_state()):
        generator.set_state(raw.cpu())
