"""What a step's code appends to an object's lists, or adds to its counters.

Each rank would have only its own share of that. So it is taken back after each micro-batch, and
then added on every rank, for all micro-batches in their order.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from torch import Tensor, nn

from anyrank.adapters.keeping import is_number

Path = tuple[Any, ...]
Additions = dict[Path, Any]

_DEPTH, _MOST_KEYS = 3, 200
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Tallies:
    """A counter counts for one process, unless it is one of the `totals` of all."""

    def __init__(self, holder: object, totals: Iterable[str] = ()) -> None:
        self._own = vars(holder)
        self._totals = frozenset(totals)
        self._counters = sorted(self._totals.union(*map(_counters_of, type(holder).__mro__)))
        self._grown: set[Path] = set()

    @contextmanager
    def taking(self) -> Iterator[Additions]:
        own, found = self._own, Additions()
        lists = {path: (held, len(held)) for path, held, _ in _lists_in(own)}
        counts = {name: own[name] for name in self._counters if _is_count(own.get(name))}
        own.update({name: old.clone() for name, old in counts.items() if isinstance(old, Tensor)})
        try:
            yield found
        finally:
            for name, old in counts.items():
                if _is_count(own[name]) and own[name] is not old:
                    found[(name,)], own[name] = own[name] - old, old
            for path, held, home in list(_lists_in(own)):
                if path not in lists:
                    found[path] = home.pop(path[-1])
                elif held is lists[path][0] and len(held) > (length := lists[path][1]):
                    found[path] = held[length:]
                    del held[length:]

    def add(self, everyones: Iterable[Additions], processes: int = 1) -> None:
        sums: dict[str, Any] = {}
        for additions in everyones:
            for path, more in additions.items():
                if isinstance(more, list):
                    self._list_at(path).extend(more)
                else:
                    sums[path[0]] = sums.get(path[0], 0) + more
        for name, total in sums.items():
            self._own[name] = self._own[name] + share_of(
                total, 1 if name in self._totals else processes
            )

    def lists(self) -> dict[Path, list[Any]]:
        """Copies of those that have been added to."""
        return {path: list(held) for path, held, _ in _lists_in(self._own) if path in self._grown}

    def restore(self, lists: Mapping[Path, list[Any]]) -> None:
        for path, items in lists.items():
            self._list_at(path)[:] = items

    def _list_at(self, path: Path) -> list[Any]:
        self._grown.add(path)
        home = self._own
        for key in path[:-1]:
            home = home.setdefault(key, defaultdict(list))
        return home.setdefault(path[-1], [])


def share_of(total: Any, parts: int) -> Any:
    """A whole number stays one where it can."""
    if isinstance(total, Tensor) and not total.is_floating_point():
        return total // parts
    return total // parts if isinstance(total, int) and total % parts == 0 else total / parts


def _is_count(value: object) -> bool:
    return is_number(value) or (type(value) is Tensor and value.ndim == 0)


def _lists_in(home: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, list[Any], Any]]:
    for key, held in home.items():
        if type(held) is list:
            yield (*path, key), held, home
        is_small = type(held) in (dict, defaultdict) and len(held) <= _MOST_KEYS
        if is_small and len(path) + 1 < _DEPTH and key not in _OF_EVERY_MODULE:
            yield from _lists_in(held, (*path, key))


@cache
def _counters_of(kind: type) -> frozenset[str]:
    """Only its source tells a sum from a number that is merely set."""
    package = kind.__module__.partition(".")[0]
    if package not in (
        "builtins",
        "torch",
        "transformers",
        "trl",
        "lightning",
        "pytorch_lightning",
    ):
        methods = (method for method in vars(kind).values() if inspect.isfunction(method))
        with suppress(OSError):
            return frozenset(
                re.findall(r"self\.(\w+) *\+=", "".join(map(inspect.getsource, methods)))
            )
    return frozenset()
