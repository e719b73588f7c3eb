"""Keeps a loop's own sums and counters what they would be on one of the nominal processes.

Every pass begins with the values that the step began with. The last one gets the whole step's.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from anyrank.adapters.accelerate.frames import Frame, copied
from anyrank.adapters.accelerate.reading import Body
from anyrank.adapters.keeping import is_number
from anyrank.adapters.tallies import share_of


class Sums:
    def __init__(self, frame: Frame, body: Body) -> None:
        self.frame, self.body = frame, body
        self._at_first: dict[str, Any] = {}
        self._lengths: list[tuple[list[Any], int]] = []
        # The late sums as the pass found them, with the writes to each.
        self._unmoved: dict[str, tuple[Any, int]] = {}

    def doubtful(self, accumulation: int, tracked: Iterable[object]) -> Iterator[str]:
        """Those that cannot be made right."""
        body, known = self.body, set(map(id, tracked))
        yield from body.partial
        yield from (name for name, by in body.late.items() if by is None and accumulation > 1)
        values = self.frame.read([*body.early, *body.late, *body.grown])
        for name, value in values.items():
            if name not in body.grown:
                yield from () if _is_a_sum(value) else [name]
            elif id(value) not in known and not hasattr(type(value), "format_meter"):
                yield from () if type(value) is list and body.grown[name] else [name]

    def begin_step(self) -> None:
        values = self.frame.read([*self.body.early, *self.body.late, *self.body.grown]).items()
        self._at_first = {name: copied(value) for name, value in values if _is_a_sum(value)}
        self._lengths = [(value, len(value)) for _, value in values if type(value) is list]

    def begin_pass(self) -> None:
        self._write({})
        late = self.frame.read(name for name in self.body.late if name in self._at_first)
        self._unmoved = {name: (value, _writes_to(value)) for name, value in late.items()}
        for grown, length in self._lengths:
            del grown[length:]

    def added(self) -> dict[str, Any]:
        """By this pass, so far."""
        early = (name for name in self.body.early if name in self._at_first)
        now = self.frame.read([*early, *self._moved()])
        return {name: value - self._at_first[name] for name, value in now.items()}

    def hold(self, turns_before: int) -> None:
        """For the rest of a pass that is not the step's last, in which no counter may advance."""
        moved = self._moved()
        values = {
            name: self._at_first[name] - by.value
            for name, by in self.body.late.items()
            if isinstance(by, ast.Constant) and name in self._at_first and name not in moved
        }
        self._write(values, index=turns_before - 1)

    def settle(self, everyones: list[dict[str, Any]], turns_before: int, turns: int) -> None:
        """For the rest of the last pass, which adds one turn's worth to the late sums itself."""
        values = dict(self._at_first)
        pooled = {name for added in everyones for name in added}
        for name in pooled:
            total = sum(added.get(name, 0) for added in everyones)
            values[name] = values[name] + share_of(total * turns, len(everyones))
        for name, by in self.body.late.items() if turns > 1 else ():
            is_to_come = name in values and (name in self.body.early or name not in pooled)
            for more in self.frame.read([ast.unparse(by)] if by and is_to_come else []).values():
                values[name] = values[name] + (turns - 1) * more
        self._write(values, index=turns_before + turns - 1)

    def _moved(self) -> list[str]:
        """With several backward passes, a micro-batch ends only after some of the late sums."""
        now = self.frame.read(self._unmoved)
        return [
            name
            for name, (value, writes) in self._unmoved.items()
            if now.get(name, value) is not value or _writes_to(value) != writes
        ]

    def _write(self, values: dict[str, Any], index: int | None = None) -> None:
        values = {name: copied(value) for name, value in (self._at_first | values).items()}
        if self.body.index and index is not None:
            values[self.body.index] = index
        if values:
            self.frame.write(values)


def _writes_to(value: object) -> int:
    return getattr(value, "_version", 0)


def _is_a_sum(value: object) -> bool:
    return is_number(value) or type(value) is Tensor
