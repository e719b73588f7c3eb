"""The random generators that a dataset holds for itself, as MONAI's and albumentations' do."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from common.step.seeds import seed_for
from common.walking import reachable

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DEFAULTS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_DEPTH = 7


def generators_in(**roots: object) -> dict[str, Any]:
    return {
        path: found
        for path, found in reachable(roots, _DEPTH, through_code=True)
        if issubclass(type(found), _KINDS) and type(found) is not random.SystemRandom
        if not any(found is default for default in _DEFAULTS)
    }


@contextmanager
def seeded_too(generators: Mapping[str, Any], seed: int) -> Iterator[None]:
    """Afterwards they continue as before, since training may draw from them as well."""
    before = [(g, _swap(g, _fresh(g, seed_for(seed, path)))) for path, g in generators.items()]
    try:
        yield
    finally:
        for generator, state in before:
            _swap(generator, state)


def _fresh(generator: Any, seed: int) -> Any:
    if isinstance(generator, random.Random):
        return random.Random(seed).getstate()
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed).get_state()
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator)(seed).state
    return np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False)


def _swap(generator: Any, state: Any) -> Any:
    old: Any
    if isinstance(generator, random.Random):
        old = generator.getstate()
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        old, generator.bit_generator.state = generator.bit_generator.state, state
    else:
        is_torch = isinstance(generator, torch.Generator)
        old = generator.get_state() if is_torch else generator.get_state(legacy=False)
        generator.set_state(state)
    return old
