"""What a run folder has to show. Its files may be half written, or edited by hand."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.runs.folder import RunFolder
from common.runs.scores import Evaluation
from common.settings.documents import read_document
from launch.lookup import existing_run
from launch.status import report_on

Curve = list[tuple[int, float]]

_COLOURS = 8  # Those of style.css.


@dataclass(frozen=True)
class Record:
    name: str
    status: dict[str, Any]
    settings: dict[str, Any]
    metrics: dict[str, Curve]
    evaluations: list[Evaluation]
    attempts: list[dict[str, Any]]
    previews: dict[int, Path]
    colour: str = "run0"

    @property
    def scores(self) -> dict[str, Curve]:
        return _curves({"step": e.step, **e.scores} for e in self.evaluations)


def read_record(path: Path | RunFolder, name: str, number: int = 0) -> Record:
    folder = existing_run(path, with_samples=True)[0] if isinstance(path, Path) else path
    status = report_on(folder)
    numbered = ((file.stem.removeprefix("step-"), file) for file in folder.samples.glob("step-*"))
    previews = {int(step): file for step, file in numbered if step.isdecimal()}
    return Record(
        name,
        status,
        dict(_dotted(read_document(folder.config))) if folder.config.exists() else {},
        _curves(folder.metrics.read()),
        [evaluation for series in folder.scores.series() for evaluation in series],
        [attempt for attempt in folder.attempts.read() if isinstance(attempt.get("step"), int)],
        # After going back to an earlier checkpoint, later previews are of steps that were undone.
        {step: previews[step] for step in sorted(previews) if step <= status["step"]},
        f"run{number % _COLOURS}",
    )


def _curves(lines: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in lines:
        for name, value in line.items() if isinstance(line.get("step"), int) else ():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(name, []).append((line["step"], value))
    return curves


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
