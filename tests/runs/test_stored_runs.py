"""Runs and exports that earlier releases stored. These fixtures are never made again."""

import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import anyrank
from tests.support.runs import lines_of
from trainers import TRAINERS

STORED = Path(__file__).parents[1] / "stored_runs"
OF_MOTION = [name for name in TRAINERS if name.startswith("audio2motion")]


@pytest.mark.parametrize("kind", ["run", "export"])
@pytest.mark.parametrize("name", [name for name in TRAINERS if name not in OF_MOTION])
def test_format_1_gives_the_same_samples(name, kind, tmp_path):
    stored, grid = STORED / f"{name}-format-1", tmp_path / "grid.png"
    anyrank("sample", stored / kind, "--out", tmp_path / "out", "--count", 10, "--grid", grid)
    now, then = (np.array(Image.open(path), int) for path in (grid, stored / "grid.png"))
    assert np.abs(now - then).max() <= 1


@pytest.mark.parametrize("kind", ["run", "export"])
@pytest.mark.parametrize("name", OF_MOTION)
def test_format_1_gives_the_same_scores(name, kind):
    stored = STORED / f"{name}-format-1"
    report = anyrank("evaluate", stored / kind, "--json", "--set=scores.repetitions=2").stdout
    then = json.loads((stored / "scores.json").read_text())
    assert json.loads(report)["scores"] == pytest.approx(then, rel=1e-3)


@pytest.mark.parametrize("name", TRAINERS)
def test_format_1_takes_the_same_next_step(name, train, run_dir):
    stored = STORED / f"{name}-format-1"
    shutil.copytree(stored / "run", run_dir)
    trainer = pkgutil.resolve_name(TRAINERS[name])
    assert "resuming from step 4" in train("--steps", 5, trainer=trainer)
    (expected,) = lines_of(stored, "next-step.jsonl")
    del expected["samples_per_second"]
    assert {key: lines_of(run_dir)[-1][key] for key in expected} == pytest.approx(
        expected, rel=1e-3, abs=1e-8
    )
