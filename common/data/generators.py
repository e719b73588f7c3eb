"""The random generators that code holds for itself, as MONAI's and albumentations' do."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from common.state.generators import is_generator, set_state, state_of
from common.step.seeds import seed_for
from common.walking import reachable

_DEPTH = 7


def generators_in(roots: Mapping[str, object], depth: int = _DEPTH) -> dict[str, Any]:
    found = reachable(roots, depth, through_code=True)
    return {path: held for path, held in found if is_generator(held)}


@contextmanager
def seeded_too(generators: Mapping[str, Any], seed: int) -> Iterator[None]:
    """Afterwards they continue as before, since training may draw from them as well."""
    before = [(generator, state_of(generator)) for generator in generators.values()]
    for path, generator in generators.items():
        set_state(generator, _fresh(generator, seed_for(seed, path)))
    try:
        yield
    finally:
        for generator, state in before:
            set_state(generator, state)


def _fresh(generator: Any, seed: int) -> Any:
    if isinstance(generator, random.Random):
        return random.Random(seed).getstate()
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed).get_state()
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator)(seed).state
    return np.random.RandomState(type(generator._bit_generator)(seed)).get_state(legacy=False)
