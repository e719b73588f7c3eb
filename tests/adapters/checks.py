"""What the adapters' tests compare."""

import pytest

from common.runs.folder import RunFolder
from launch.commands.verify.comparing import first_difference

LIBRARIES = ["with_trainer", "with_accelerate", "with_lightning"]
TWO = ["--set=nominal_processes=2"]


def assert_close(ours, theirs, but=()):
    for name in theirs.keys() - set(but):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-5, abs=2e-5), name


def assert_same_runs(scripts, *names):
    """In their checkpoints, and in all that the scripts have written down themselves."""
    runs = [RunFolder(scripts.folder / name / "run") for name in names]
    assert runs[0].checkpoints.steps()[-1] == runs[1].checkpoints.steps()[-1]
    difference = first_difference(*runs)
    assert not (difference and difference.tensors), difference
    assert scripts.result(names[0]) == scripts.result(names[1])


def warnings_in(output):
    return [line for line in output.splitlines() if line.startswith("Warning: ")]
