"""Ranks that compute wrongly, or slowly."""

import json
import re
import socket

import pytest

from tests import simulated_cuda
from tests.support.commands import anyrank
from tests.support.planted import BAD, plant
from tests.support.processes import PYTHON, REPOSITORY, TOY
from tests.support.runs import assert_identical, lines_of, losses_of, saved_steps, status_of

pytestmark = pytest.mark.ranks

SCRIPT = REPOSITORY / "tests" / "support" / "planted.py"


@pytest.fixture
def launch(processes, run_dir, tmp_path):
    data = plant(tmp_path / "data")

    def launch(ranks, *flags, own=(), status=0, folder=run_dir):
        words = [SCRIPT, "--deterministic", f"--run-dir={folder}", *flags, "--", data, *own]
        env = {"ANYRANK_OUTCOME_FILE": str(tmp_path / "outcome.json")}
        return processes.torchrun(ranks, "anyrank.script", *words, env=env).finish(status)

    return launch


@pytest.mark.parametrize(("rank", "since", "checked"), [(0, 6, 4), (2, 2, 0)])
def test_after_a_wrong_bit_the_run_goes_back_and_keeps_the_node_out(
    rank, since, checked, launch, run_dir, tmp_path
):
    flags = ["--set=spot_check_every=4", "--save-every=3", "--set=keep_checkpoints=1"]
    fault = ["--fault=last-bit", f"--rank={rank}", f"--since={since}"]
    output = launch(3, *flags, own=fault, status=1)
    assert re.search(
        rf"Failed: Rank {rank} on \S+ \((cpu|cuda:{rank}\b.*)\) is faulty: .* step {checked + 4}\.",
        output,
    )
    assert saved_steps(run_dir) == [*[4] * bool(checked), checked + 4]
    assert json.loads((tmp_path / "outcome.json").read_text())["retry"]
    anyrank("report", run_dir, "--out", tmp_path / "report.html")
    for text in (output, anyrank("status", run_dir).output, (tmp_path / "report.html").read_text()):
        assert f"Rank {rank} on " in text and f"goes on from step {checked}" in text

    # Without GPUs the node is the culprit, and this is the only one.
    host, refused = socket.gethostname(), launch(3, *flags, status=1)
    culprit = status_of(run_dir)["faulty"][0]["gpu_uuid"] if simulated_cuda.is_on() else host
    assert f"--exclude={host}" in refused and f"--set repaired={culprit}" in refused
    assert json.loads((tmp_path / "outcome.json").read_text())["faulty"][0]["host"] == host

    assert f"Going back to step {checked}" in launch(2, *flags, f"--set=repaired={host}")
    assert lines_of(run_dir, "attempts.jsonl")[-1]["step"] == checked
    assert (status_of(run_dir)["doubts"], status_of(run_dir)["faulty"]) == ([], [])
    assert list(run_dir.glob(f"checkpoints/set-aside-1/step-*{checked + 4}"))
    launch(1, folder=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm")


def test_a_trainers_faulty_rank_is_taken_over(processes, train, run_dir, tmp_path, monkeypatch):
    flags = ["--deterministic", "--set=spot_check_every=1"]
    job = processes.torchrun(4, TOY, *flags, "--set=fault=miscomputes", "--run-dir", run_dir)
    assert re.search(r"Rank 1 on .* of phase main at step 3\.", job.finish(1))
    assert saved_steps(run_dir) == [2, 3]
    monkeypatch.setenv("SLURMD_NODENAME", "another")
    assert "resuming from step 2" in train(*flags, "--set=fault=''")
    assert len(status_of(run_dir)["faulty"]) == 1
    train(*flags, run_dir=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm")
    assert losses_of(run_dir) == losses_of(tmp_path / "calm")


@pytest.mark.parametrize(
    ("ranks", "fault", "where"), [(2, "last-bit", 1), (3, "random", "all"), (3, "draws", 0)]
)
def test_where_nobody_can_be_blamed_training_goes_on(ranks, fault, where, launch, run_dir):
    own = [f"--fault={fault}", f"--rank={where}", "--since=5"]
    output = launch(ranks, "--set=spot_check_every=2", own=own)
    assert output.count("No one rank can be blamed") == 1 and "anyrank verify" in output
    assert (status_of(run_dir)["state"], status_of(run_dir)["checked_step"]) == ("finished", 4)


def test_checks_change_nothing_also_with_an_idle_rank(processes, train, run_dir, tmp_path):
    flags = ["--deterministic", "--batch=6", "--set=spot_check_every=1", "--steps=40"]
    output = processes.torchrun(4, TOY, *flags, "--run-dir", run_dir).finish(0)
    assert "blamed" not in output and status_of(run_dir)["checked_step"] == 40
    train(*flags, run_dir=tmp_path / "alone")
    assert_identical(run_dir, tmp_path / "alone")
    assert losses_of(run_dir) == losses_of(tmp_path / "alone")


def test_a_slow_rank_is_named_everywhere(launch, run_dir, tmp_path):
    output = launch(3, own=["--fault=slow"])
    anyrank("report", run_dir, "--out", tmp_path / "report.html")
    for text in (output, anyrank("status", run_dir).output, (tmp_path / "report.html").read_text()):
        assert re.search(r"Rank 1 on \S+ \((cpu|cuda:1)\) keeps the others waiting", text)
    assert lines_of(run_dir, "timing.jsonl")[-1]["slow"]["rank"] == 1


def test_a_bad_sample_on_three_ranks_is_found_on_one_or_two(launch, processes, run_dir, tmp_path):
    launch(3, "--set=log_every=5", "--save-every=4")
    (step,) = {spike["step"] for spike in lines_of(run_dir, "spikes.jsonl")}
    before = {file: file.read_bytes() for file in run_dir.rglob("*") if file.is_file()}
    words = ["-m", "launch", "replay", run_dir, f"--step={step}", f"--script={SCRIPT}"]
    for ranks in (1, 2):
        job = processes.start(PYTHON, *words, f"--nproc={ranks}", "--", tmp_path / "data")
        output = job.finish(0)
        assert BAD in output.partition("samples\n")[2].splitlines()[0]
        assert "The result equals what the run logged" in output
        assert "After the loop" not in output
    assert (tmp_path / f"replay-step-{step}.png").exists()
    assert before == {file: file.read_bytes() for file in run_dir.rglob("*") if file.is_file()}


def test_leaving_a_step_out_keeps_the_promise(launch, run_dir, tmp_path):
    launch(1, "--save-every=1", own=["--fault=unreadable", "--rank=all"], status=1)
    skip = f"--set=skip_steps={saved_steps(run_dir)[-1] + 1}"
    assert "Leaving out the data" in launch(3, skip, own=["--fault=unreadable", "--rank=all"])
    launch(1, skip, folder=tmp_path / "alone")
    assert_identical(run_dir, tmp_path / "alone")
    assert "skip_steps" in lines_of(run_dir, "attempts.jsonl")[-1]["changes"]
