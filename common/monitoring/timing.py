"""Where the time of a step goes, and which rank keeps the others waiting."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from common.distributed import activity
from common.distributed.world import World
from common.pacing import TIME_PARTS

_FEWEST_STEPS, _MOST_STEPS = 10, 500
_FEWEST_TO_JUDGE = 5
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.01

log = logging.getLogger("anyrank")


class RankTimes(NamedTuple):
    """Of the steps since the last line. `busy` is the quartiles of data and computing a step."""

    seconds: dict[str, float]
    busy: list[float]
    micro_batches: int


class Timing:
    def __init__(self, world: World, micro_batches: int) -> None:
        self.world = world
        self.micro_batches = micro_batches
        self._seconds = dict.fromkeys(TIME_PARTS, 0.0)
        self._part, self._mark = "computing", (time.perf_counter(), activity.current.waited)
        self._busy: list[float] = []
        self._steps, self._busy_before = 0, 0.0
        self._is_warm = False
        self._named: set[int] = set()

    @contextmanager
    def spent_on(self, part: str) -> Iterator[None]:
        """But for the waits in it."""
        outer = self._turn_to(part)
        try:
            yield
        finally:
            self._turn_to(outer)

    def after_step(self) -> None:
        self._turn_to(self._part)
        busy = self._seconds["data"] + self._seconds["computing"]
        if self._is_warm:
            self._busy.append(busy - self._busy_before)
        self._steps, self._busy_before, self._is_warm = self._steps + 1, busy, True

    def is_due(self, has_metrics: bool) -> bool:
        return self._steps >= (_FEWEST_STEPS if has_metrics else _MOST_STEPS)

    def take_line(self) -> dict[str, Any] | None:
        """Call this on every rank. The seconds are those of a step, on the average rank."""
        if not self._steps or self.world.takeovers:
            return None
        self._turn_to(self._part)
        judged = len(self._busy) >= _FEWEST_TO_JUDGE
        busy = np.quantile(self._busy, [0.25, 0.5, 0.75]).tolist() if judged else []
        own = RankTimes(self._seconds, busy, self.micro_batches)
        ranks, steps = (
            self.world.retry_on_peer_loss(lambda: self.world.gather_objects(own)),
            self._steps,
        )
        self._seconds, self._busy = dict.fromkeys(TIME_PARTS, 0.0), []
        self._steps, self._busy_before = 0, 0.0
        total = {part: sum(rank.seconds[part] for rank in ranks) for part in TIME_PARTS}
        line = {part: round(seconds / len(ranks) / steps, 6) for part, seconds in total.items()}
        if judged and not self.world.takeovers:
            return {"steps": steps, **line, "slow": self._slow_among(ranks)}
        return {"steps": steps, **line}

    def _slow_among(self, ranks: list[RankTimes]) -> dict[str, Any] | None:
        if not (found := slowest(ranks)):
            return None
        (rank, seconds), member = found, self.world.members[found[0]]
        lead = {
            part: ranks[rank].seconds[part] - np.median([other.seconds[part] for other in ranks])
            for part in ("data", "computing")
        }
        cause = "waiting for data" if lead["data"] > lead["computing"] else "computing"
        text = (
            f"Rank {rank} on {member.process.host} ({member.device}) keeps the others waiting: "
            f"it takes {seconds:.2g} s longer at each step, mostly {cause}."
        )
        log.log(logging.DEBUG if rank in self._named else logging.WARNING, "%s", text)
        self._named.add(rank)
        return {
            "rank": rank,
            "host": member.process.host,
            "seconds": round(seconds, 4),
            "text": text,
        }

    def _turn_to(self, part: str) -> str:
        now, waited = time.perf_counter(), activity.current.waited
        self._seconds["waiting"] += waited - self._mark[1]
        self._seconds[self._part] += now - self._mark[0] - (waited - self._mark[1])
        outer, self._part, self._mark = self._part, part, (now, waited)
        return outer


def slowest(ranks: list[RankTimes]) -> tuple[int, float] | None:
    """The rank that ends last, if its quick steps are slower than the others' slow ones.

    That it has more micro-batches is no fault. The seconds are its lead over the usual rank.
    """
    rank = max(range(len(ranks)), key=lambda number: ranks[number].busy[1])
    (quick, middle, _), count = ranks[rank].busy, ranks[rank].micro_batches
    others = [
        np.array(other.busy) * max(1, count / other.micro_batches)
        for number, other in enumerate(ranks)
        if number != rank and other.micro_batches
    ]
    if not others:
        return None
    _, usual, slow = np.median(others, axis=0).tolist()
    is_slow = quick > slow and middle - usual > max(_LEAST_SHARE * usual, _LEAST_SECONDS)
    return (rank, middle - usual) if is_slow else None
