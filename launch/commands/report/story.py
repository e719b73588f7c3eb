"""What befell a run: its failures, its spikes, its slow ranks, and where its time went."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from common.pacing import TIME_PARTS
from common.runs.folder import RunFolder
from common.state.loss_history import GRADIENT_NORM, Level
from launch.commands.report.curves import numbers_in

_MOST_SPIKES = 10
_TRAINING = ("data", "computing", "waiting")
_KILLED = "Killed or frozen, without a word"


class Spike(NamedTuple):
    """`rise` is infinite for a value that is not finite. It lies in the steps after `since`."""

    rise: float
    step: int
    name: str
    value: float | None
    usual: float | None
    since: int


class Failure(NamedTuple):
    attempt: int
    step: int
    cause: str
    steps_lost: int


class Spikes:
    """Those that the run has noted, and those that only the means in its metrics show."""

    def __init__(self, folder: RunFolder) -> None:
        self.steps: set[int] = set()
        self._largest: dict[int, Spike] = {}
        self._levels: defaultdict[str, Level] = defaultdict(Level)
        self._last_step = 0
        for line in folder.spikes:
            with suppress(KeyError, TypeError):
                step = line["step"]
                self._add(step, str(line["name"]), line["value"], line.get("usual"), step - 1)
        self._noted = sorted(self.steps, reverse=True)

    def read(self, line: Mapping[str, Any]) -> None:
        since, self._last_step, is_noted = self._last_step, line["step"], False
        while self._noted and self._noted[-1] <= line["step"]:
            is_noted = bool(self._noted.pop())
        for name, value in numbers_in(line):
            if name.endswith(("loss", GRADIENT_NORM)):
                usual = self._levels[name].observe(name, value)
                if usual is not None and not is_noted:
                    self._add(line["step"], name, value, usual, since)

    @property
    def largest(self) -> list[Spike]:
        return heapq.nlargest(_MOST_SPIKES, self._largest.values(), key=lambda spike: spike.rise)

    def _add(self, step: int, name: str, value: Any, usual: Any, since: int) -> None:
        rise = math.inf if value is None else (value - usual) / (abs(usual) or 1)
        self.steps.add(step)
        if step not in self._largest or rise > self._largest[step].rise:
            self._largest[step] = Spike(rise, step, name, value, usual, since)
        if len(self._largest) > 100 * _MOST_SPIKES:
            self._largest = {spike.step: spike for spike in self.largest}


@dataclass
class Times:
    """Summed over the lines of timing.jsonl."""

    steps: int = 0
    seconds: Counter[str] = field(default_factory=Counter)
    # By rank and host: the latest words, and for how many steps it was so.
    slow: dict[tuple[object, object], tuple[str, int]] = field(default_factory=dict)

    def read(self, line: Mapping[str, Any]) -> None:
        with suppress(KeyError, TypeError):
            self.seconds.update({part: line[part] * line["steps"] for part in TIME_PARTS})
            self.steps += line["steps"]
            if slow := line.get("slow"):
                who = slow["rank"], slow["host"]
                self.slow[who] = slow["text"], self.slow.get(who, ("", 0))[1] + line["steps"]

    def shares(self, steps: int, ran: float) -> dict[str, float]:
        """Of the seconds that the attempts ran. The steps just before a failure have no line."""
        if not (self.steps and ran):
            return {}
        seconds = {part: self.seconds[part] * steps / self.steps for part in TIME_PARTS}
        total = max(ran, sum(seconds.values()))
        seconds["starting, stopping and lost steps"] = total - sum(seconds.values())
        seconds["evaluation and previews"] = seconds.pop("other")
        return {part: spent / total for part, spent in seconds.items()}


def training_share(shares: Mapping[str, float]) -> float:
    return sum(shares[part] for part in _TRAINING)


def endings(attempts: list[dict[str, Any]], status: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """How each attempt ended. Empty for those of a release that did not write it down."""
    recorded = [later.get("previous") for later in attempts[1:]]
    return [ending if isinstance(ending, Mapping) else {} for ending in (*recorded, status)]


def failures(attempts: list[dict[str, Any]], status: Mapping[str, Any]) -> list[Failure]:
    resumed = [*(later["step"] for later in attempts[1:]), status["saved_step"] or 0]
    found = []
    for number, (ending, step) in enumerate(
        zip(endings(attempts, status), resumed, strict=True), 1
    ):
        is_killed = ending.get("state") == ("dead" if ending is status else "running")
        if (is_killed or ending.get("state") == "failed") and type(ending.get("step")) is int:
            cause = _KILLED if is_killed else str(ending.get("reason"))
            # Going back further with --checkpoint is none of the failure's doing.
            kept = max(step, saved if type(saved := ending.get("saved_step")) is int else 0)
            found.append(Failure(number, ending["step"], cause, max(0, ending["step"] - kept)))
    return found


def seconds_run(attempts: list[dict[str, Any]], status: Mapping[str, Any]) -> tuple[float, int]:
    """Of the attempts whose end is known, and how many steps of the run they took."""
    seconds, steps = 0.0, 0
    ends = [*(later["step"] for later in attempts[1:]), status["step"]]
    for attempt, ending, end in zip(attempts, endings(attempts, status), ends, strict=False):
        with suppress(KeyError, TypeError, ValueError):
            began = attempt.get("started") or datetime.fromisoformat(attempt["time"]).timestamp()
            seconds += max(0, ending["updated"] - began)
            steps += end - attempt["step"]
    return seconds, max(steps, 0)
