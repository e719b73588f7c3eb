import json
import shlex
import sys

import pytest

from launch.slurm.allocation import requeue_target
from tests.support import commands


def anyrank(*words, status=0):
    return commands.anyrank(*words, status=status).output


def test_submit_renders_a_profile_under_flags(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "partition: gpu\ntime: 12:00:00\nnodes: 1-4\ngpus-per-node: 4\nmax_requeues: 7\n"
        "sbatch: {exclusive: true, mail_type: END}\nenv: {NCCL_SOCKET_IFNAME: ib0, NOTE: $x y}\n"
        "setup:\n  - module load cuda\n"
    )
    flags = ["--partition", "long", "--dry-run", "--data", "my $pictures"]
    assert anyrank(
        "submit", "biggan", "--profile", tmp_path / "site.yaml", *flags
    ).splitlines() == [
        "#!/usr/bin/env bash",
        "#SBATCH --job-name=anyrank",
        "#SBATCH --partition=long",
        "#SBATCH --time=12:00:00",
        "#SBATCH --nodes=1-4",
        "#SBATCH --gpus-per-node=4",
        "#SBATCH --signal=TERM@60",
        "#SBATCH --requeue",
        "#SBATCH --no-kill",
        "#SBATCH --open-mode=append",
        "#SBATCH --exclusive",
        "#SBATCH --mail-type=END",
        "set -e",
        "module load cuda",
        "export NCCL_SOCKET_IFNAME=ib0",
        "export NOTE='$x y'",
        "export ANYRANK_MAX_REQUEUES=7",
        f"exec {shlex.quote(sys.executable)} -m launch.job trainers.biggan --data 'my $pictures'",
    ]


def test_submit_needs_no_trainer_name():
    assert anyrank("submit", "--dry-run", "--steps", 5).endswith("trainers.biggan --steps 5\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["submit", "--dry-run", "--job-name", "a\nrm x"], "one line"),
        (["submit", "--dry-run", "--time", "noon"], "such as 12:00:00"),
        (["submit", "--dry-run", "--profile", "nowhere"], "Cannot read nowhere"),
        (["submit", "bigan", "--dry-run"], "Did you mean biggan?"),
        (["run", "biggan", "--nnodes", "2"], "--rdzv-endpoint"),
        (["run", "biggan", "--nnodes", "4:1"], "such as 1:4"),
        (["status", "nowhere"], "not a run"),
        (["stop", "nowhere"], "not a run"),
    ],
)
def test_bad_commands_are_refused(words, message):
    assert message in anyrank(*words, status=2)


def test_a_profiles_unknown_key_gets_a_suggestion(tmp_path):
    (tmp_path / "site.yaml").write_text("partiton: gpu\n")
    output = anyrank("submit", "--dry-run", "--profile", tmp_path / "site.yaml", status=2)
    assert "Did you mean partition?" in output


def test_an_array_task_requeues_only_itself():
    env = {"SLURM_JOB_ID": "5", "SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "3"}
    assert requeue_target(env) == "5_3"


def test_status_lists_progress_restarts_and_the_last_error(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(
        "--save-every",
        1,
        "--set",
        "fault=raises",
        "--set",
        "fault_rank=0",
        run_dir="runs/a",
        status=1,
    )
    assert "runs/a: failed" in anyrank("status")
    train("--set", "fault=none", run_dir="runs/a")
    output = anyrank("status", "runs/a")
    assert "step 8 of 8 (100%), saved at 8" in output
    assert "1 restart(s)" in output
    assert "last error: Rank 0" in output
    assert json.loads(anyrank("status", "--json"))[0]["alive"] is False


def test_a_stop_while_a_job_is_queued_holds_for_that_job_only(train, run_dir, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    train("--set", "fault=raises", "--set", "fault_rank=0", status=1)
    assert "it will not train" in anyrank("stop", run_dir)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Not training" in train(status=75)
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    assert "Finished at step 8" in train("--set", "fault=none")


def test_doctor_gives_each_problem_a_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    output = anyrank("doctor", "--run-dir", tmp_path / "file" / "runs", status=1)
    assert "GLOO_SOCKET_IFNAME is nosuch0" in output
    assert "Name one of those above" in output
    assert "is not writable" in output
    assert "Choose another --run-dir" in output
