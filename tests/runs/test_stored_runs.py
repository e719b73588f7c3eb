"""Runs and exports that earlier releases stored. These fixtures are never made again."""

import json
import pkgutil
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from anyrank import find_model
from tests.support.commands import anyrank
from tests.support.runs import lines_of
from trainers import TRAINERS

STORED = Path(__file__).parents[1] / "stored_runs"
OF_MOTION = [name for name in TRAINERS if name.startswith("audio2motion")]


KINDS = [(1, "run"), (1, "export"), (2, "run")]
# These came after format 1.
LATER = ("icgan_stylegan2", "projected_gan", "diffusion_projected_gan")


def cases(names, variants):
    return [(name, *v) for name in names for v in variants if v[0] > 1 or name not in LATER]


def assert_took_the_recorded_step(run_dir, stored):
    (expected,) = lines_of(stored, "next-step.jsonl")
    del expected["samples_per_second"]
    assert {key: lines_of(run_dir)[-1][key] for key in expected} == pytest.approx(
        expected, rel=1e-3, abs=1e-8
    )


@pytest.mark.parametrize(
    ("name", "version", "kind"), cases([name for name in TRAINERS if name not in OF_MOTION], KINDS)
)
def test_each_format_gives_the_same_samples(name, version, kind, tmp_path):
    stored, grid = STORED / f"{name}-format-{version}", tmp_path / "grid.png"
    anyrank("sample", stored / kind, "--out", tmp_path / "out", "--count", 10, "--grid", grid)
    now, then = (np.array(Image.open(path), int) for path in (grid, stored / "grid.png"))
    assert np.abs(now - then).max() <= 1


@pytest.mark.parametrize(("version", "kind"), KINDS)
@pytest.mark.parametrize("name", OF_MOTION)
def test_each_format_gives_the_same_scores(name, version, kind):
    stored = STORED / f"{name}-format-{version}"
    report = anyrank("evaluate", stored / kind, "--json", "--set=scores.repetitions=2").stdout
    then = json.loads((stored / "scores.json").read_text())
    assert json.loads(report)["scores"] == pytest.approx(then, rel=1e-3)


@pytest.mark.parametrize(("name", "version", "step"), cases(TRAINERS, [(1, 4), (2, 5)]))
def test_each_format_takes_the_same_next_step(name, version, step, train, run_dir):
    stored = STORED / f"{name}-format-{version}"
    shutil.copytree(stored / "run", run_dir)
    trainer = pkgutil.resolve_name(TRAINERS[name])
    assert f"resuming from step {step}" in train("--steps", step + 1, trainer=trainer)
    assert_took_the_recorded_step(run_dir, stored)


def test_a_scripts_run_and_export_open_whole(run_dir, monkeypatch, capsys):
    stored = STORED / "script-format-2"
    shutil.copytree(stored / "run", run_dir)
    monkeypatch.setenv("ANYRANK_FLAGS", f"--run-dir {run_dir} --steps 6")
    script = runpy.run_path(str(STORED / "script.py"))
    script["run"].close()
    assert "resuming from step 5" in capsys.readouterr().out
    assert_took_the_recorded_step(run_dir, stored)
    exported = find_model(stored / "export").load("model", script["model"]).state_dict()
    assert all(t.equal(exported[k]) for k, t in find_model(stored / "run").read("model").items())


def test_a_sharded_run_opens_whole(run_dir, monkeypatch, capsys):
    """Three ranks wrote it, with frozen weights among their slices."""
    stored = STORED / "script-format-3"
    shutil.copytree(stored / "run", run_dir)
    monkeypatch.setenv("ANYRANK_FLAGS", f"--run-dir {run_dir} --steps 4")
    runpy.run_path(str(STORED / "sharded_script.py"))["run"].close()
    assert "resuming from step 3" in capsys.readouterr().out
    assert_took_the_recorded_step(run_dir, stored)


def test_a_run_with_attributes_and_a_witness_opens_whole(run_dir, monkeypatch, capsys):
    stored = STORED / "script-attributes"
    shutil.copytree(stored / "run", run_dir)
    monkeypatch.setenv("ANYRANK_FLAGS", f"--run-dir {run_dir}")
    runpy.run_path(str(STORED / "attributes_script.py"))["run"].close()
    assert "The resume is checked: step 4" in capsys.readouterr().out
    assert_took_the_recorded_step(run_dir, stored)
