"""anyrank data check for sound and motion, and anyrank data example"""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from common.errors import refusing_os_errors
from common.files import building
from common.settings import layers
from common.settings.schema import Section
from launch.models import require_unused
from trainers.audio2motion.data.settings import TakeSettings


class _TakesOnly(Section):
    data: TakeSettings = TakeSettings()


def check_takes(path: Path, assignments: list[str] | None, as_json: bool) -> None:
    from trainers.audio2motion.data.splits import split_takes
    from trainers.audio2motion.data.survey import survey_takes

    settings = layers.validate(_TakesOnly, layers.changes_from(_TakesOnly, assignments, {})).data
    survey, _ = survey_takes(path, settings)
    is_whole = survey.takes and not survey.problems
    split = split_takes(survey, settings).names(survey) if is_whole else {}
    if as_json:
        found = {
            "count": len(survey.takes),
            "classes": [],
            "frames": sum(take.frames for take in survey.takes),
            "fps": survey.fps,
            "channels": len(survey.names),
            "channel_names": survey.names,
            "split": split,
            "converted": dict(survey.converted),
            "ignored": survey.ignored,
            "unreadable": [{"file": name, "reason": why} for name, why in survey.problems],
            "warnings": survey.warnings,
            "fingerprint": survey.fingerprint,
        }
        print(json.dumps(found, indent=1))
    else:
        print(f"{survey.summary}.")
        for topic, text in survey.describe(split).items():
            print(f"{topic:11} {text}")
        for warning in survey.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
    survey.require_usable()


def example(out: Annotated[Path, Argument(help="A new or empty folder.")]) -> None:
    """Write the bundled synthetic takes as WAV and CSV, to show how your own are laid out."""
    from trainers.audio2motion.data.synthetic import write_example

    require_unused(out)
    with (
        refusing_os_errors(f"write {out}", "Choose another place."),
        building(out.resolve()) as folder,
    ):
        write_example(folder)
    print(f"Wrote synthetic takes to {out}.")
