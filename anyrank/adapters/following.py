"""Every rank keeps up with what only rank 0 changes, since it may have to save in its place."""

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

import anyrank

Values = Mapping[tuple[str, str], Any]


class _Seen(NamedTuple):
    """A value, told from a later one by identity, so that no card is waited for."""

    items: list[Any]
    writes: int

    @classmethod
    def of(cls, value: Any) -> "_Seen":
        return cls(list(value) if type(value) is list else [value], getattr(value, "_version", 0))

    def equals(self, other: "_Seen | None") -> bool:
        return (
            other is not None
            and (len(self.items), self.writes) == (len(other.items), other.writes)
            and all(map(is_, self.items, other.items))
        )


class Following:
    """For a best score or a history that a script keeps under `if is_main_process`."""

    def __init__(
        self, run: anyrank.LibraryRun, read: Callable[[], Values], write: Callable[[Values], None]
    ) -> None:
        self._run, self._read, self._write = run, read, write
        self._seen: dict[tuple[str, str], _Seen] = {}
        # What changed here before the last step, unless some rank lacked something then.
        self._usual: list[tuple[str, str]] | None = None

    def catch_up(self) -> None:
        """On every rank, before each step."""
        run, rank = self._run, self._run.world.rank
        if run.world.size == 1:
            return
        # At an attempt's first step nobody knows what has changed, so all of it is taken.
        now = self._read() if rank == 0 or self._seen else {}
        seen = {key: _Seen.of(value) for key, value in now.items()}
        changed = [key for key in now if not seen[key].equals(self._seen.get(key))]
        if self._usual is not None and not run.any(changed != self._usual):
            self._seen = seen
            return
        # Lists and tensors follow in a second round, and only if some rank lacks them.
        own = {key: None if isinstance(now[key], list | Tensor) else now[key] for key in changed}
        everyones = run.gather({rank: own})
        main = everyones.get(0, {})
        lacking = {k: v for k, v in main.items() if any(k not in o for o in everyones.values())}
        self._usual = None if lacking else changed
        if None in lacking.values():
            whole = {0: {key: now[key] for key in lacking}} if rank == 0 else {}
            lacking = run.gather(whole).get(0, {})
        if rank and lacking:
            self._write(lacking)
            seen = {key: _Seen.of(value) for key, value in self._read().items()}
        self._seen = seen
