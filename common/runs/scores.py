"""scores.jsonl, from which it follows which checkpoint is best and when to stop."""

import math
import threading
from bisect import insort
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator

from common.runs.lines import JsonLines, Tail

FILE_NAME = "scores.jsonl"
_COPIES = f"checkpoints/step-*/{FILE_NAME}"
_DIVERGENCE_FACTOR = 2


class Goal(BaseModel):
    score: str
    higher_is_better: bool = False

    def __str__(self) -> str:
        return f"the {'highest' if self.higher_is_better else 'lowest'} {self.score}"

    def best_of(self, evaluations: list["Evaluation"]) -> "Evaluation":
        """The earliest, among equals."""
        choose = max if self.higher_is_better else min
        return choose(evaluations, key=lambda evaluation: evaluation.scores[self.score])


class Evaluation(BaseModel):
    """`ranking` decides the best checkpoint and patience; `health` is watched for divergence."""

    step: int | None = None
    scores: dict[str, float]
    method: dict[str, Any] = {}
    warnings: list[str] = []
    ranking: Goal = Goal(score="")
    health: Goal = Goal(score="")

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        """By default the first score ranks, and lower is better. JSON has null for NaN."""
        if not isinstance(scores := given.get("scores"), dict) or not scores:
            raise ValueError("scores must be a dictionary of at least one number")
        ranking = given.get("ranking") or Goal(score=next(iter(scores)))
        numbers = {name: math.nan if value is None else value for name, value in scores.items()}
        return {"health": ranking, **given, "ranking": ranking, "scores": numbers}

    @property
    def steers(self) -> bool:
        goals = (self.ranking, self.health)
        return all(math.isfinite(self.scores.get(goal.score, math.nan)) for goal in goals)

    @property
    def badness(self) -> float:
        score = self.scores[self.ranking.score]
        return -score if self.ranking.higher_is_better else score

    def describe(self) -> str:
        return ", ".join(f"{name} {value:.5g}" for name, value in self.scores.items())


class _Series:
    """Evaluations by one method and ranking, since only those compare. Add them in order."""

    def __init__(self) -> None:
        self.evaluations: list[Evaluation] = []
        # Those that count, best first. Among equals the earliest leads.
        self.ranked: list[Evaluation] = []
        # Of those: the last and the healthiest, and how many have come since the best.
        self._last_and_peak: tuple[Evaluation, Evaluation] | None = None
        self._waited = 0

    def add(self, new: Evaluation) -> None:
        self.evaluations.append(new)
        if new.steers:
            insort(self.ranked, new, key=lambda evaluation: evaluation.badness)
            self._waited = 0 if self.ranked[0] is new else self._waited + 1
            _, peak = self._last_and_peak or (new, new)
            self._last_and_peak = new, new.health.best_of([peak, new])

    def reason_to_stop(self, patience: int, on_divergence: bool) -> str | None:
        if not self._last_and_peak:
            return None
        last, peak = self._last_and_peak
        if on_divergence:
            name = last.health.score
            smaller, larger = sorted([last.scores[name], peak.scores[name]])
            # A ratio says nothing of scores that can be negative.
            if smaller >= 0 and larger > _DIVERGENCE_FACTOR * smaller:
                return (
                    f"diverged: {name} is {last.scores[name]:.4g}, "
                    f"after {peak.scores[name]:.4g} at step {peak.step}"
                )
        if 0 < patience <= self._waited:
            return (
                f"early stop: {last.ranking.score} has not improved in {self._waited} "
                f"evaluation(s) since step {self.ranked[0].step}"
            )
        return None


class _Index:
    """All that the history and the checkpoints' copies say, and then what is appended."""

    def __init__(self, path: Path, waiting: list[dict[str, Any]]) -> None:
        # The current one comes last.
        self.series: dict[str, _Series] = {}
        self.records: dict[int, list[dict[str, Any]]] = {}
        self._tail, self._last_step = Tail(path), -1
        # The copies that have records which the history has lost.
        self._borrowed: list[Path] = []
        for record in self._tail.news() or ():
            self.records.setdefault(record["step"], []).append(record)
        for record in waiting:
            self._include(record)
        for file in path.parent.glob(_COPIES):
            if sum(map(self._include, JsonLines(file))):
                self._borrowed.append(file)
        for step in sorted(self.records):
            for record in self.records[step]:
                self._rank(record)

    def catch_up(self) -> bool:
        """False if it cannot, and so must be made anew."""
        if (news := self._tail.news()) is None or not all(map(Path.exists, self._borrowed)):
            return False
        for record in news:
            if record["step"] <= self._last_step:
                return False
            self._include(record)
            self._rank(record)
        return True

    @property
    def ranked(self) -> list[Evaluation]:
        return next((s.ranked for s in reversed(self.series.values()) if s.ranked), [])

    def _include(self, record: dict[str, Any]) -> bool:
        if is_new := record not in (of_step := self.records.setdefault(record["step"], [])):
            of_step.append(record)
        return is_new

    def _rank(self, record: dict[str, Any]) -> None:
        self._last_step = record["step"]
        if e := _evaluation_in(record):
            kind = repr((sorted(e.method.items()), e.ranking, e.health))
            self.series[kind] = self.series.pop(kind, _Series())
            self.series[kind].add(e)


class ScoreHistory(JsonLines):
    """`series` and `ranked` read everything. The rest, which training asks often, only the news."""

    def __init__(self, run: Path) -> None:
        super().__init__(run / FILE_NAME)
        self._index: _Index | None = None
        # The saver and the uploader ask too.
        self._lock = threading.RLock()

    def append(self, record: dict[str, Any]) -> None:
        with self._lock:
            super().append(record)

    def truncate(self, after_step: int | None = None) -> None:
        with self._lock:
            super().truncate(after_step)
            self._index = None

    def series(self) -> list[list[Evaluation]]:
        """One for each method and ranking, since only those compare. The current one comes last."""
        return [series.evaluations for series in self._read_all().series.values()]

    def ranked(self) -> list[Evaluation]:
        """Those of the current series that count, best first. Among equals the earliest leads."""
        return self._read_all().ranked

    def best(self) -> Evaluation | None:
        with self._lock:
            return next(iter(self._current().ranked), None)

    def records_at(self, step: int) -> list[dict[str, Any]]:
        with self._lock:
            return list(self._current().records.get(step, ()))

    def at(self, step: int) -> Evaluation | None:
        return next(filter(None, map(_evaluation_in, reversed(self.records_at(step)))), None)

    def best_steps(self, saved: Container[int]) -> list[int]:
        """The best of the `saved` steps in each series."""
        with self._lock:
            steps = ((e.step or 0 for e in s.ranked) for s in self._current().series.values())
            best = [next((step for step in ranked if step in saved), None) for ranked in steps]
        return [step for step in best if step is not None]

    def reason_to_stop(self, patience: int, on_divergence: bool) -> str | None:
        with self._lock:
            series = next(reversed(self._current().series.values()), None)
            return series.reason_to_stop(patience, on_divergence) if series else None

    def _read_all(self) -> _Index:
        return _Index(self.path, list(self.waiting))

    def _current(self) -> _Index:
        # Left out until it has caught up, since reading may fail half way.
        index, self._index = self._index, None
        if self.waiting:
            return self._read_all()
        self._index = index if index and index.catch_up() else self._read_all()
        return self._index


def _evaluation_in(record: dict[str, Any]) -> Evaluation | None:
    with suppress(ValidationError):
        return Evaluation.model_validate(record)
    return None
