"""An adapted script under slurm/train.sh."""

import os

import pytest

from tests.adapters.checks import TWO, assert_same_runs
from tests.adapters.conftest import OFFLINE, SCRIPTS
from tests.support.runs import is_training, lines_of
from tests.support.slurm import TRAIN_SH, Cluster, missing_programs, sandbox

pytestmark = [pytest.mark.ranks, pytest.mark.cluster, pytest.mark.xdist_group("slurm")]


def test_a_preempted_trainer_goes_on_with_fewer_nodes_and_the_same_bits(scripts):
    if missing := missing_programs():
        assert not os.environ.get("CI"), f"CI must install Slurm; missing: {missing}"
        pytest.skip(f"Slurm is not installed (no {', '.join(missing)})")
    own, folder = ["--epochs=1", "--samples=1200"], scripts.folder / "preempted"
    folder.mkdir()
    with sandbox() as configuration:
        cluster = Cluster(configuration, folder)
        command = [TRAIN_SH, SCRIPTS / "with_trainer.py", "--deterministic", "--run-dir=run"]
        job = cluster.sbatch("-N1-2", *command, "--", *own, env=OFFLINE | {"PAUSE": "0.5"})
        job.until(lambda: is_training(folder / "run"), 300)
        cluster.sbatch("-p", "urgent", "-N1", "--exclusive", "--wrap", "sleep 900")
        job.until(lambda: job.field("JobState") == "COMPLETED", 400)
        assert job.end() == ("COMPLETED", 0, 1)
        cluster.clear()
    attempts = lines_of(folder / "run", "attempts.jsonl")
    assert [attempt["world_size"] for attempt in attempts] == [2, 1]
    assert 0 < attempts[1]["step"] < 150
    scripts.run("with_trainer", *own, flags=TWO, cwd="straight")
    assert_same_runs(scripts, "straight", "preempted")
