"""Each replay starts a process, so these are few and look at much."""

import re
import subprocess

import pytest
from PIL import Image

from tests.support.commands import anyrank
from tests.support.planted import BAD, plant
from tests.support.processes import ANYRANK, PYTHON, REPOSITORY, TOY
from tests.support.runs import lines_of, saved_steps
from trainers.biggan.trainer import BigGAN

SCRIPT = REPOSITORY / "tests" / "support" / "planted.py"


@pytest.fixture
def replay(processes, run_dir):
    return lambda step, *flags, status=0: processes.start(
        *ANYRANK, "replay", run_dir, "--step", step, *flags
    ).finish(status)


@pytest.mark.ranks
def test_each_step_gets_the_settings_that_it_had(train, replay, run_dir):
    flags = ["--deterministic", "--set=keep_checkpoints=1", "--set=log_every=2"]
    train(*flags, "--steps=3")
    train("--steps=6", "--set=lr=0.05", "--set=skip_steps=4")
    train("--steps=9", "--set=lr=0.002")
    assert saved_steps(run_dir) == [9]
    output = replay(7, "--trainer", TOY)
    assert "from the beginning" in output and "equals what the run logged, up to step 8" in output
    assert "Step 7, phase main, worst first" in output and "Step 7, phase penalty" in output
    assert "DIFFERS from what the run logged: at step 2" in replay(
        2, "--trainer", TOY, "--set=lr=1"
    )
    assert "left out" in anyrank("replay", run_dir, "--step=4", "--trainer", TOY, status=2).output


@pytest.mark.ranks
def test_a_bundled_trainer_names_files_and_shows_them(train, replay, tmp_path):
    data = plant(tmp_path / "data", 40)
    train("--preset=smoke", "--steps=3", "--save-every=1", "--data", data, trainer=BigGAN)
    output = replay(3, "--out", tmp_path / "worst.png")
    assert "from the checkpoint of step 2" in output and "The result equals" in output
    assert ".png, " in output.partition("samples\n")[2].splitlines()[0]
    assert Image.open(tmp_path / "worst.png").width > 8


@pytest.mark.ranks
def test_an_error_shows_its_samples_and_the_debugger_stops_there(processes, run_dir, tmp_path):
    own = ["--", plant(tmp_path / "data"), "--fault=raises", "--rank=all"]
    processes.start(PYTHON, "-m", "anyrank.script", SCRIPT, "--run-dir", run_dir, *own).finish(1)
    step = saved_steps(run_dir)[-1] + 1
    command = [*ANYRANK, "replay", run_dir, f"--step={step}", "--script", SCRIPT, "--debug", *own]
    done = subprocess.run(
        command, input="p float(x.max()) > 5\nc\n", text=True, capture_output=True, timeout=200
    )
    assert done.returncode == 1, done.stderr
    assert BAD in done.stdout.partition("did not finish. Its samples:")[2].splitlines()[0]
    assert "planted.py" in done.stdout and "(Pdb) True" in done.stdout


@pytest.mark.ranks
def test_a_fine_tuned_run_is_replayed_from_the_weights_that_it_took(train, replay, tmp_path):
    train("--steps=2", run_dir=tmp_path / "base")
    train("--steps=3", "--deterministic", "--init-from", tmp_path / "base")
    train("--steps=4", run_dir=tmp_path / "base")
    assert "The result equals" in replay(2, "--trainer", TOY)


@pytest.mark.ranks
def test_a_sample_that_cannot_be_read_and_other_arguments_are_named(
    processes, replay, run_dir, tmp_path
):
    own = ["--", plant(tmp_path / "data"), "--fault=unreadable", "--rank=all"]
    job = processes.start(PYTHON, "-m", "anyrank.script", SCRIPT, "--run-dir", run_dir, *own)
    assert re.search(f"reading one of .*{BAD}", job.finish(1))
    step = saved_steps(run_dir)[-1] + 1
    output = replay(step, "--script", SCRIPT, *own, status=1)
    assert BAD in output and not re.search("other arguments|resumes from", output)
    assert f"at step {step} the script had other" in replay(step, "--script", SCRIPT, *own[:2])


def test_replay_writes_nothing_among_the_data(train, run_dir, tmp_path, monkeypatch):
    data = plant(tmp_path / "data", 40)
    train("--preset=smoke", "--steps=1", "--data", data, trainer=BigGAN)
    monkeypatch.chdir(data)
    assert "would change your pictures" in anyrank("replay", run_dir, "--step=1", status=2).output


def test_what_cannot_be_replayed_is_refused(train, run_dir):
    train("--steps=2")
    assert lines_of(run_dir)
    for words, message in (
        (["--step=1"], f"anyrank replay {run_dir} --step 1 --trainer MODULE"),
        (["--step=3", "--trainer", TOY], "has come to step 2"),
        (["--step=1", "--trainer", "biggan"], "holds 'biggan'"),
        (["--step=1", "--trainer", TOY, "--run-dir=x"], "takes its settings from the run"),
        (["--step=1", "--out=a.gif"], ".png"),
    ):
        assert message in anyrank("replay", run_dir, *words, status=2).output
