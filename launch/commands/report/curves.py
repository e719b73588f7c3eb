"""Curves of a few hundred points, from any number of lines, which are read only once."""

from collections.abc import Iterator, Mapping
from typing import Any

Curve = list[tuple[int, float]]

_MOST_POINTS = 300
# So that sums stay finite.
_LARGEST = 1e280


class Thinning:
    """Neighbours are averaged, in groups that double in size whenever there are too many."""

    def __init__(self) -> None:
        self.latest = 0.0
        self._size = 1
        # Each has its last step, its sum and its count.
        self._groups: list[list[Any]] = []

    def add(self, step: int, value: float) -> None:
        groups, self.latest = self._groups, value
        if groups and (last := groups[-1])[2] < self._size:
            last[:] = step, last[1] + value, last[2] + 1
            return
        if len(groups) == _MOST_POINTS:
            pairs = zip(groups[::2], groups[1::2], strict=True)
            groups[:] = [[b[0], a[1] + b[1], a[2] + b[2]] for a, b in pairs]
            self._size *= 2
        groups.append([step, value, 1])

    @property
    def points(self) -> Curve:
        return [(step, total / count) for step, total, count in self._groups]


class Curves(dict[str, Thinning]):
    def add(self, line: Mapping[str, Any]) -> None:
        for name, value in numbers_in(line):
            (self.get(name) or self.setdefault(name, Thinning())).add(line["step"], value)


def numbers_in(line: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in line.items() if isinstance(line.get("step"), int) else ():
        if name != "step" and isinstance(value, int | float) and abs(value) < _LARGEST:
            yield name, value
