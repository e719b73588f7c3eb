"""scores.jsonl, from which it follows which checkpoint is best and when to stop."""

import itertools
import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator

from common.runs.lines import JsonLines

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


class ScoreHistory(JsonLines):
    def __init__(self, run: Path) -> None:
        super().__init__(run / FILE_NAME)

    def series(self) -> list[list[Evaluation]]:
        """One for each method and ranking, since only those compare. The current one comes last."""
        waiting, own = list(self.waiting), self.read()
        copies = (JsonLines(file).read() for file in self.path.parent.glob(_COPIES))
        evaluations = []
        for record in (*own, *(r for r in itertools.chain(waiting, *copies) if r not in own)):
            with suppress(ValidationError):
                evaluations.append(Evaluation.model_validate(record))
        by_kind: dict[str, list[Evaluation]] = {}
        for e in sorted(evaluations, key=lambda evaluation: evaluation.step or 0):
            kind = repr((sorted(e.method.items()), e.ranking, e.health))
            by_kind[kind] = by_kind.pop(kind, [])
            by_kind[kind].append(e)
        return list(by_kind.values())

    def ranked(self) -> list[Evaluation]:
        """Those of the current series that count, best first. Among equals the earliest leads."""
        counted = ([e for e in series if e.steers] for series in reversed(self.series()))
        series = next(filter(None, counted), [])
        return sorted(series, key=lambda evaluation: evaluation.badness)

    def at(self, step: int) -> Evaluation | None:
        return {e.step: e for series in self.series() for e in series}.get(step)

    def best_steps(self, saved: Collection[int]) -> list[int]:
        """The best of the `saved` steps in each series."""
        kept = ([e for e in series if e.step in saved and e.steers] for series in self.series())
        return [s[0].ranking.best_of(s).step or 0 for s in kept if s]

    def reason_to_stop(self, patience: int, on_divergence: bool) -> str | None:
        *_, series = [[], *self.series()]
        if not (series := [evaluation for evaluation in series if evaluation.steers]):
            return None
        last = series[-1]
        if on_divergence:
            name, peak = last.health.score, last.health.best_of(series)
            smaller, larger = sorted([last.scores[name], peak.scores[name]])
            # A ratio says nothing of scores that can be negative.
            if smaller >= 0 and larger > _DIVERGENCE_FACTOR * smaller:
                return (
                    f"diverged: {name} is {last.scores[name]:.4g}, "
                    f"after {peak.scores[name]:.4g} at step {peak.step}"
                )
        best = last.ranking.best_of(series)
        if 0 < patience <= (waited := len(series) - 1 - series.index(best)):
            return (
                f"early stop: {last.ranking.score} has not improved in {waited} evaluation(s) "
                f"since step {best.step}"
            )
        return None
