"""Putting runs in order, best first, where their results compare."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from typer import Option

from common.errors import Refusal
from common.runs.folder import RunFolder

ByOption = Annotated[
    str | None,
    Option(
        metavar="[max:]NAME", help="Rank by this score or metric; lower is better without max:."
    ),
]


class Result(NamedTuple):
    name: str
    value: float
    step: int
    higher_is_better: bool = False
    # Results compare only if this is equal.
    method: str = ""


class Place(NamedTuple):
    rank: int
    # Of the run, among those that were given.
    number: int
    result: Result


@dataclass(frozen=True)
class Ranking:
    places: list[Place]
    # How they were ranked, or why not.
    note: str


def rank(folders: Sequence[RunFolder], by: str | None = None) -> Ranking:
    """By `by`, or else by each run's best score, or else by its one loss."""
    if by:
        results = [_named(folder, by) for folder in folders]
        if not any(results):
            known = {name for folder in folders for line in folder.metrics for name in line}
            raise Refusal(f"No run has '{by}'.", f"Choose from: {', '.join(sorted(known))}.")
    elif len({getattr(folder.read_status(), "trainer", None) for folder in folders}) > 1:
        return Ranking([], "")
    elif not any(results := [_best_score(folder) for folder in folders]):
        results = [_only_loss(folder) for folder in folders]
    found = [(number, result) for number, result in enumerate(results) if result]
    if not found:
        return Ranking([], "Not ranked: they have no score. Set scores.every, or use --by NAME.")
    if len({(result.name, result.method) for _, result in found}) > 1:
        return Ranking([], "Not ranked: they were scored in different ways. Use --by NAME.")
    first = found[0][1]
    found.sort(key=lambda pair: pair[1].value, reverse=first.higher_is_better)
    places = [Place(place, *pair) for place, pair in enumerate(found, 1)]
    note = f"Ranked by {first.name}, {'highest' if first.higher_is_better else 'lowest'} first"
    missing = len(folders) - len(found)
    return Ranking(places, note + f"; {missing} run(s) have no finite value" * bool(missing) + ".")


def _best_score(folder: RunFolder) -> Result | None:
    *_, series = [[], *folder.scores.series()]
    if not (finite := [evaluation for evaluation in series if evaluation.steers]):
        return None
    goal = finite[0].ranking
    best = goal.best_of(finite)
    value, method = best.scores[goal.score], repr(sorted(best.method.items()))
    return Result(goal.score, value, best.step or 0, goal.higher_is_better, method)


def _only_loss(folder: RunFolder) -> Result | None:
    """A GAN has several, and none of them says how good it is."""
    names = {name for line in folder.metrics.last() for name in line}
    phases = {name.partition("/")[0] for name in names if "/" in name}
    losses = [name for name in names if name.rpartition("/")[2] == "loss"]
    return _named(folder, losses[0]) if len(losses) == 1 and len(phases) <= 1 else None


def _named(folder: RunFolder, by: str) -> Result | None:
    """A score's best value, or a metric's last."""
    name, is_higher = by.removeprefix("max:"), by.startswith("max:")
    values = [
        (e.scores.get(name), e.step) for series in folder.scores.series()[-1:] for e in series
    ]
    if not any(value is not None for value, _ in values):
        lines = list(deque((line for line in folder.metrics if name in line), 2))
        values = [(line[name], line["step"]) for line in lines[-1:] if not _is_stuck(lines)]
    finite = [(v, s or 0) for v, s in values if isinstance(v, int | float) and math.isfinite(v)]
    return Result(name, *(max if is_higher else min)(finite), is_higher) if finite else None


def _is_stuck(lines: list[dict[str, Any]]) -> bool:
    """Where most updates were skipped, a metric is that of the few before it diverged."""
    before, last = [{}, *lines][-2:]
    steps, skipped = (last.get(key, 0) - before.get(key, 0) for key in ("step", "skipped_updates"))
    return 2 * skipped > steps
