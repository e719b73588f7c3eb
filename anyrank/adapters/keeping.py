"""Finding what a script changes in training, since it cannot call `run.track`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

_MOST_ITEMS = 100


def stateful_among(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Each object once, under its first name, and no module that lies in another."""
    found: dict[int, tuple[str, Any]] = {}
    for name, held in _with_items(variables):
        held = _unwrapped(held)
        if _is_stateful(held):
            found.setdefault(id(held), (re.sub(r"\W+", "_", name).strip("_"), held))
    modules = [held for _, held in found.values() if isinstance(held, nn.Module)]
    inner = {id(i) for m in modules for i in (*m.modules(), *m.parameters()) if i is not m}
    parts: dict[str, Any] = {}
    for name, held in found.values():
        while name in parts:
            name += "_"
        if id(held) not in inner:
            parts[name] = held
    # An optimiser's parameters are named after the modules that hold them.
    return dict(sorted(parts.items(), key=lambda p: not isinstance(p[1], nn.Module | nn.Parameter)))


def attributes_of(name: str, holder: object) -> dict[str, Any]:
    return {f"{name}_{key}": value for key, value in getattr(holder, "__dict__", {}).items()}


def is_from(held: object, *packages: str) -> bool:
    return type(held).__module__.partition(".")[0] in packages


def is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number)


class Numbers:
    """The numbers, and lists of them, that some objects have changed since this was made."""

    def __init__(self, holders: Mapping[str, object]) -> None:
        self._holders = holders
        self._at_first = self.now()

    def changed(self) -> dict[tuple[str, str], Any]:
        return {key: now for key, now in self.now().items() if self._at_first.get(key) != now}

    def restore(self, changed: Mapping[tuple[str, str], Any]) -> None:
        for (holder, name), value in changed.items():
            if holder in self._holders:
                vars(self._holders[holder])[name] = list(value) if type(value) is list else value

    def now(self) -> dict[tuple[str, str], Any]:
        return {
            (holder, name): value if is_number(value) else list(value)
            for holder, held in self._holders.items()
            for name, value in getattr(held, "__dict__", {}).items()
            if is_number(value) or (type(value) is list and all(map(is_number, value)))
        }


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Under names that stay when one of another class is added or left out."""
    named: dict[str, Any] = {}
    for held in objects:
        name = type(held).__name__
        while name in named:
            name += "_"
        named[name] = held
    return named


def _with_items(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from variables.items()
    for name, held in variables.items():
        if type(held) in (list, tuple, dict) and len(held) <= _MOST_ITEMS:
            items = held.items() if type(held) is dict else enumerate(held)
            yield from ((f"{name}_{key}", item) for key, item in items if type(key) in (int, str))


def _unwrapped(held: Any) -> Any:
    if is_from(held, "accelerate"):
        inner = getattr(held, "__dict__", {})
        return inner.get("scheduler") or inner.get("optimizer")
    return getattr(held, "_orig_mod", held) if issubclass(type(held), nn.Module) else held


def _is_stateful(held: Any) -> bool:
    kind = type(held)
    if issubclass(kind, nn.Module):
        return bool(held.state_dict())
    has_state = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    # The run's position stands in for the state of data.
    return issubclass(kind, nn.Parameter | Optimizer) or (
        has_state and not hasattr(kind, "__iter__")
    )
