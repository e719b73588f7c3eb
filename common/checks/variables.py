"""A program's own variables, which no checkpoint holds. They are only looked at, to name them."""

import hashlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from common.state.digests import digest_of
from common.state.generators import bytes_of, is_generator
from common.walking import callers_variables

CONTAINERS = (list, dict, set, deque)
_NUMBERS = (bool, int, float)
_MOST_VARIABLES, _MOST_NUMBERS, _MOST_ITEMS = 300, 1 << 16, 20


def own_variables() -> dict[str, Any]:
    """Those that may hold state, with the attributes of objects."""
    return dict(itertools.islice(_with_state(callers_variables(), depth=1), _MOST_VARIABLES))


def digests_of(variables: Mapping[str, Any]) -> dict[str, str]:
    return {name: short_digest(_summary_of(value)) for name, value in variables.items()}


def differing(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [name for name, digest in now.items() if then.get(name, digest) != digest]


def short_digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=4).hexdigest()


def _with_state(variables: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in list(variables.items()):
        kind = type(value)
        if str(name).rpartition(".")[2].startswith("_"):
            continue
        if kind is Tensor:
            if (
                value.layout == torch.strided
                and value.numel() <= _MOST_NUMBERS
                and not value.is_meta
            ):
                yield name, value
        elif kind in _NUMBERS or issubclass(kind, CONTAINERS) or is_generator(value):
            yield name, value
        elif hasattr(kind, "__next__"):
            yield from () if hasattr(kind, "read") else [(name, value)]
        elif (
            depth
            and kind.__dictoffset__
            and not kind.__module__.startswith(("common.", "builtins"))
        ):
            yield from _with_state({f"{name}.{k}": v for k, v in vars(value).items()}, depth - 1)


def _summary_of(value: Any) -> object:
    if type(value) in _NUMBERS:
        return value
    if isinstance(value, Tensor):
        return digest_of(value)
    if is_generator(value):
        return digest_of(bytes_of(value))
    if isinstance(value, CONTAINERS):
        # Past a subclass's own methods: those of a lazy mapping import all that it names.
        kind: Any = next(kind for kind in CONTAINERS if isinstance(value, kind))
        held = dict.values(value) if isinstance(value, dict) else kind.__iter__(value)
        items = itertools.islice(held, _MOST_ITEMS)
        return kind.__len__(value), [item for item in items if type(item) in _NUMBERS]
    return time.time_ns()  # Nobody can tell where an iterator stands, so it always differs.
