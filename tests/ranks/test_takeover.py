"""Ranks that are lost at chosen points. tests/chaos.py loses them at random ones."""

import json

import pytest

from tests.support.processes import REPOSITORY, TOY
from tests.support.runs import assert_identical, losses_of, saved_steps, status_of
from tests.support.shards import write_shards
from tests.support.watched import Ledger

pytestmark = pytest.mark.ranks

SCRIPT = ["anyrank.script", REPOSITORY / "tests" / "support" / "own_loop.py"]
SCORED = [TOY, "--set=scores.every=2", f"--set=errors={list(range(90, 0, -1))}", "--save-every=3"]


@pytest.mark.parametrize("program", [SCORED, SCRIPT], ids=["trainer", "script"])
@pytest.mark.long
def test_a_death_at_any_collective_costs_no_step(program, sabotaged, assert_no_trace):
    # Each attempt's death comes later, and most are followed by one in the takeover.
    deaths = [[[n % 2, 0, 3 + 7 * n], [1 + n % 2, 1, 1 + 5 * (n % 4)]] for n in range(9)]
    output = sabotaged(3, *program, "--steps=40", deaths=deaths, restarts=9, status=0)
    assert output.count("Failed: ") == output.count("and saved it.") == 9
    assert "Connection" not in output
    assert_no_trace(*program)


@pytest.mark.parametrize("kind", ["tar", "parquet", "stream"])
@pytest.mark.long
def test_shards_and_streams_lose_no_step_and_move_to_other_ranks(
    kind, sabotaged, run_dir, tmp_path
):
    folder = write_shards(tmp_path / "shards", "tar" if kind == "tar" else "parquet")
    program = ["anyrank.script", REPOSITORY / "tests" / "support" / "shard_loop.py"]
    own = ["--", kind, folder]
    output = sabotaged(3, *program, "--steps=16", *own, deaths=[[[int(kind == "tar"), 0, 19]]])
    assert "and saved it." in output and 0 < saved_steps(run_dir)[-1] < 12
    sabotaged(2, *program, "--steps=16", *own, status=0)
    sabotaged(1, *program, "--steps=16", *own, folder=tmp_path / "calm", status=0)
    assert_identical(run_dir, tmp_path / "calm")
    assert losses_of(run_dir) == losses_of(tmp_path / "calm")
    assert Ledger(f"{run_dir}.ledger").steps_computed_again() == 0


@pytest.mark.long
def test_a_death_in_an_overlapped_sum_costs_no_step(sabotaged, assert_no_trace):
    deaths = [[[n % 3, 0, 1 + 3 * n]] for n in range(3)]
    output = sabotaged(3, TOY, "--steps=24", deaths=deaths, restarts=3, status=0, SMALL_BUCKETS="1")
    assert output.count("and saved it.") == 3
    assert_no_trace(TOY)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_broken_card_is_taken_over(rank, sabotaged, assert_no_trace, run_dir, tmp_path):
    outcome = tmp_path / "outcome.json"
    flags = ["--set=fault=ecc", f"--set=fault_rank={rank}"]
    output = sabotaged(3, TOY, *flags, ANYRANK_OUTCOME_FILE=str(outcome))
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
def test_without_a_takeover_the_last_whole_step_is_saved(
    flags, sabotaged, assert_no_trace, run_dir
):
    output = sabotaged(2, TOY, *flags)
    assert output.count("Failed: ") == output.count("resumes from step 2.") == 1
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([2], "failed")
    assert_no_trace(TOY)


def test_data_that_a_phase_has_changed_is_not_read_again(sabotaged, run_dir):
    output = sabotaged(2, *SCRIPT, "--", "--fault=scales-its-data-and-dies")
    assert "one has changed its data in place" in output
    assert saved_steps(run_dir) == [2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_preview_that_hangs_is_noticed_and_costs_no_step(ranks, sabotaged, run_dir):
    flags = ["--set=fault=preview-sticks", "--set=preview_every=3", "--set=hang_timeout=2"]
    assert "Rank 0 on " in sabotaged(ranks, TOY, *flags)
    assert "is stuck" in status_of(run_dir)["reason"]
    assert saved_steps(run_dir) == [2 + ranks]


def test_a_preview_that_computes_is_no_hang_but_data_that_never_opens_is(sabotaged, tmp_path):
    flags = ["--set=fault=preview-computes", "--set=hang_timeout=2", "--set=fault_seconds=5"]
    sabotaged(1, TOY, *flags, status=0)
    flags = ["--set=fault=opening-sticks", "--set=hang_timeout=1"]
    assert "preparing data" in sabotaged(2, TOY, *flags, folder=tmp_path / "other")


def test_a_forked_child_does_not_hide_its_ranks_death(sabotaged, assert_no_trace, run_dir):
    output = sabotaged(2, TOY, "--set=fault=forks-and-dies")
    assert "died" in output and saved_steps(run_dir) == [3]
    assert_no_trace(TOY)


def test_long_work_that_does_nothing_at_all_has_an_end(sabotaged, run_dir):
    output = sabotaged(2, TOY, "--set=fault=works-long", "--set=hang_timeout=1")
    assert "is stuck: no progress for 12 s" in output and saved_steps(run_dir) == [3]
