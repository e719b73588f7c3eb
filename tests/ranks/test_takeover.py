"""Ranks that are lost at chosen points. tests/chaos.py loses them at random ones."""

import json

import pytest

from tests.support.processes import REPOSITORY, TOY
from tests.support.runs import assert_identical, lines_of, losses_of, saved_steps, status_of
from tests.support.shards import write_shards
from tests.support.watched import Ledger

pytestmark = pytest.mark.ranks

SCRIPT = ["anyrank.script", REPOSITORY / "tests" / "support" / "own_loop.py"]
SCORED = [TOY, "--set=scores.every=2", f"--set=errors={list(range(90, 0, -1))}", "--save-every=3"]


@pytest.fixture
def launch(processes, run_dir):
    def launch(ranks, *words, deaths=(), restarts=0, status=1, folder=run_dir, **env):
        own = words.index("--") if "--" in words else len(words)
        flags = [*words[:own], "--deterministic", f"--run-dir={folder}", *words[own:]]
        env |= {"SABOTAGE": json.dumps(deaths), "LEDGER": f"{folder}.ledger"}
        options = [f"--max-restarts={restarts}"]
        job = processes.torchrun(ranks, "tests.support.watched", *flags, env=env, options=options)
        return job.finish(status)

    return launch


@pytest.fixture
def assert_no_trace(launch, run_dir, tmp_path):
    def check(*program):
        calm = tmp_path / "calm"
        launch(1, *program, f"--steps={saved_steps(run_dir)[-1]}", folder=calm, status=0)
        assert_identical(run_dir, calm, but=["config.fault", "config.fault_rank"])
        assert losses_of(run_dir) == losses_of(calm)
        assert lines_of(run_dir, "scores.jsonl") == lines_of(calm, "scores.jsonl")
        assert Ledger(f"{run_dir}.ledger").steps_computed_again() == 0

    return check


@pytest.mark.parametrize("program", [SCORED, SCRIPT], ids=["trainer", "script"])
@pytest.mark.long
def test_a_death_at_any_collective_costs_no_step(program, launch, assert_no_trace):
    # Each attempt's death comes later, and most are followed by one in the takeover.
    deaths = [[[n % 2, 0, 3 + 7 * n], [1 + n % 2, 1, 1 + 5 * (n % 4)]] for n in range(9)]
    output = launch(3, *program, "--steps=40", deaths=deaths, restarts=9, status=0)
    assert output.count("Failed: ") == output.count("and saved it.") == 9
    assert "Connection" not in output
    assert_no_trace(*program)


@pytest.mark.parametrize("kind", ["tar", "parquet", "stream"])
@pytest.mark.long
def test_shards_and_streams_lose_no_step_and_move_to_other_ranks(kind, launch, run_dir, tmp_path):
    folder = write_shards(tmp_path / "shards", "tar" if kind == "tar" else "parquet")
    program = ["anyrank.script", REPOSITORY / "tests" / "support" / "shard_loop.py"]
    own = ["--", kind, folder]
    output = launch(3, *program, "--steps=16", *own, deaths=[[[int(kind == "tar"), 0, 19]]])
    assert "and saved it." in output and 0 < saved_steps(run_dir)[-1] < 12
    launch(2, *program, "--steps=16", *own, status=0)
    launch(1, *program, "--steps=16", *own, folder=tmp_path / "calm", status=0)
    assert_identical(run_dir, tmp_path / "calm")
    assert losses_of(run_dir) == losses_of(tmp_path / "calm")
    assert Ledger(f"{run_dir}.ledger").steps_computed_again() == 0


@pytest.mark.long
def test_peers_that_block_as_nccl_does_are_freed(launch, assert_no_trace):
    deaths = [[[n % 3, 0, 14 + n]] for n in range(6)]
    output = launch(3, TOY, "--steps=30", deaths=deaths, restarts=6, status=0, LIKE_NCCL="1")
    assert output.count("and saved it.") == 6
    assert_no_trace(TOY)


@pytest.mark.parametrize("backend", ["LIKE_GLOO", "LIKE_NCCL"])
@pytest.mark.long
def test_a_death_in_an_overlapped_sum_costs_no_step(backend, launch, assert_no_trace):
    deaths = [[[n % 3, 0, 1 + 3 * n]] for n in range(3)]
    env = {"SMALL_BUCKETS": "1", backend: "1"}
    output = launch(3, TOY, "--steps=24", deaths=deaths, restarts=3, status=0, **env)
    assert output.count("and saved it.") == 3
    assert_no_trace(TOY)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_broken_card_is_taken_over(rank, launch, assert_no_trace, run_dir, tmp_path):
    outcome = tmp_path / "outcome.json"
    flags = ["--set=fault=ecc", f"--set=fault_rank={rank}"]
    output = launch(3, TOY, *flags, ANYRANK_OUTCOME_FILE=str(outcome))
    assert output.count("Failed: ") == 1
    assert f"Rank {rank} on " in status_of(run_dir)["reason"]
    assert (saved_steps(run_dir), json.loads(outcome.read_text())["retry"]) == ([3], True)
    assert_no_trace(TOY)


@pytest.mark.parametrize(
    "flags",
    [
        ["--set=fault=raises", "--set=fault_rank=0"],
        ["--set=fault=asserts-on-the-card"],
        ["--set=fault=dies", "--set=fault_rank=0", "--set=takeover=false"],
    ],
)
def test_without_a_takeover_the_last_whole_step_is_saved(flags, launch, assert_no_trace, run_dir):
    output = launch(2, TOY, *flags)
    assert output.count("Failed: ") == output.count("resumes from step 2.") == 1
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([2], "failed")
    assert_no_trace(TOY)


def test_data_that_a_phase_has_changed_is_not_read_again(launch, run_dir):
    output = launch(2, *SCRIPT, "--", "--fault=scales-its-data-and-dies")
    assert "one has changed its data in place" in output
    assert saved_steps(run_dir) == [2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_preview_that_hangs_is_noticed_and_costs_no_step(ranks, launch, run_dir):
    flags = ["--set=fault=preview-sticks", "--set=preview_every=3", "--set=hang_timeout=2"]
    assert "Rank 0 on " in launch(ranks, TOY, *flags)
    assert "is stuck" in status_of(run_dir)["reason"]
    assert saved_steps(run_dir) == [2 + ranks]


def test_a_preview_that_computes_is_no_hang_but_data_that_never_opens_is(launch, tmp_path):
    flags = ["--set=fault=preview-computes", "--set=hang_timeout=2", "--set=fault_seconds=5"]
    launch(1, TOY, *flags, status=0)
    flags = ["--set=fault=opening-sticks", "--set=hang_timeout=1"]
    assert "preparing data" in launch(2, TOY, *flags, folder=tmp_path / "other")
