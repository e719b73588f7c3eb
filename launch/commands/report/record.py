"""What a run folder has to show. Its files may be half written, or edited by hand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from common.credentials import without_credentials
from common.runs.folder import RunFolder
from common.runs.scores import Evaluation
from common.settings.documents import read_document
from launch.commands.report.curves import Curves
from launch.commands.report.story import Spikes, Times
from launch.commands.status import report_on
from launch.lookup import existing_run

_COLOURS = 8  # Those of style.css.


@dataclass(frozen=True)
class Record:
    name: str
    status: dict[str, Any]
    settings: dict[str, Any]
    metrics: Curves
    evaluations: list[Evaluation]
    attempts: list[dict[str, Any]]
    previews: dict[int, Path]
    real: Path
    spikes: Spikes
    times: Times
    colour: str = "run0"

    @cached_property
    def scores(self) -> Curves:
        curves = Curves()
        for evaluation in self.evaluations:
            curves.add({"step": evaluation.step, **evaluation.scores})
        return curves


def read_record(path: Path | RunFolder, name: str, number: int = 0) -> Record:
    folder = existing_run(path, with_samples=True)[0] if isinstance(path, Path) else path
    status = report_on(folder)
    numbered = ((file.stem.removeprefix("step-"), file) for file in folder.samples.glob("*"))
    previews = {int(step): file for step, file in numbered if step.isdecimal()}
    metrics, spikes, times = Curves(), Spikes(folder), Times()
    for line in folder.metrics:
        metrics.add(line)
        spikes.read(line)
    for line in folder.timing:
        times.read(line)
    config = read_document(folder.config) if folder.config.exists() else {}
    return Record(
        without_credentials(name),
        without_credentials(status),
        without_credentials(dict(_dotted(config))),
        metrics,
        [evaluation for series in folder.scores.series() for evaluation in series],
        without_credentials(folder.attempts.read()),
        # After going back to an earlier checkpoint, later previews are of steps that were undone.
        {step: previews[step] for step in sorted(previews) if step <= status["step"]},
        folder.real_pictures,
        spikes,
        times,
        f"run{number % _COLOURS}",
    )


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
