"""Cards that hang or assert, and NCCL's own ways of failing."""

import json

import pytest

from tests.support.processes import REPOSITORY, TOY
from tests.support.runs import saved_steps, status_of

pytestmark = [pytest.mark.cards, pytest.mark.ranks]

IMPATIENT = "--set=hang_timeout=4"
SHARDED = ["anyrank.script", REPOSITORY / "tests/support/sharded.py", "--set=shard_group=2"]


def test_peers_that_wait_in_nccl_are_freed(sabotaged, assert_no_trace):
    deaths = [[[n % 3, 0, 4 + n]] for n in range(5)]
    output = sabotaged(3, TOY, "--steps=30", deaths=deaths, restarts=5, status=0, ON_CARDS="1")
    assert output.count("and saved it.") == 5
    assert_no_trace(TOY)


@pytest.mark.parametrize(
    ("rank", "flags", "env"),
    [
        (0, ["--set=fault=hangs", "--set=fault_rank=0"], {}),
        (1, [], {"FATE": "hangs", "ON_CARDS": "1", "deaths": [[[1, 0, 11]]]}),
        (2, [], {"FATE": "hangs", "SMALL_BUCKETS": "1", "deaths": [[[2, 0, 3]]]}),
    ],
    ids=["in a micro-batch", "in a sum", "in an overlapped sum"],
)
def test_a_hung_card_is_named_and_taken_over(rank, flags, env, sabotaged, assert_no_trace):
    output = sabotaged(3, TOY, IMPATIENT, *flags, **env)
    assert f"is stuck: cuda:{rank} does not finish" in output and "and saved it." in output
    assert_no_trace(TOY)


def test_a_hung_card_of_a_sharded_model_is_taken_over(sabotaged, run_dir):
    env = {"FATE": "hangs", "ON_CARDS": "1", "deaths": [[[1, 0, 150]]]}
    output = sabotaged(4, *SHARDED, IMPATIENT, "--", "--shard", **env)
    assert "is stuck: cuda:1 does not finish" in output and "and saved it." in output
    assert saved_steps(run_dir)


@pytest.mark.parametrize("fault", ["hangs", "hangs-in-long-work"])
def test_a_lone_rank_whose_card_hangs_ends(fault, sabotaged, run_dir):
    flags = [f"--set=fault={fault}", "--set=fault_rank=0", "--set=preview_every=2"]
    output = sabotaged(1, TOY, "--set=hang_timeout=2", "--save-every=2", *flags)
    assert "is stuck: cuda:0 does not finish" in output and "resumes from step 2." in output
    assert status_of(run_dir)["state"] == "failed"


def test_a_rank_that_freezes_in_a_sum_gets_the_blame(sabotaged, assert_no_trace):
    env = {"FATE": "freezes", "ON_CARDS": "1", "deaths": [[[1, 0, 11]]]}
    output = sabotaged(3, TOY, IMPATIENT, **env)
    assert "is frozen" in output and "is stuck" not in output and "and saved it." in output
    assert_no_trace(TOY)


def test_a_slow_abort_is_waited_for(sabotaged, assert_no_trace):
    output = sabotaged(3, TOY, deaths=[[[0, 0, 11]]], ON_CARDS="1", ABORT_SECONDS="4")
    assert "and saved it." in output
    assert_no_trace(TOY)


def test_an_abort_that_frees_nobody_falls_back_on_the_last_save(sabotaged, run_dir, tmp_path):
    env = {"ON_CARDS": "1", "ABORT_SECONDS": "1e6", "ANYRANK_OUTCOME_FILE": str(tmp_path / "o")}
    output = sabotaged(3, TOY, IMPATIENT, "--save-every=1", deaths=[[[1, 0, 20]]], **env)
    assert output.count("Failed: ") == 1 and "does not finish its work" in output
    assert f"resumes from step {saved_steps(run_dir)[-1]}." in output
    assert json.loads((tmp_path / "o").read_text())["retry"]


@pytest.mark.parametrize(
    ("fate", "is_taken_over"),
    [
        ("device-side assert triggered", False),
        ("ncclInternalError", False),
        ("ncclInvalidUsage", False),
        ("uncorrectable ECC error encountered", True),
        ("ncclRemoteError", True),
    ],
)
def test_an_error_in_a_sum_is_shown_in_its_own_words(
    fate, is_taken_over, sabotaged, assert_no_trace, run_dir, tmp_path
):
    env = {"FATE": fate, "ON_CARDS": "1", "ANYRANK_OUTCOME_FILE": str(tmp_path / "o")}
    output = sabotaged(3, TOY, deaths=[[[1, 0, 12]]], **env)
    assert output.count("Failed: ") == 1 and fate in output
    assert ("and saved it." in output) == is_taken_over
    assert json.loads((tmp_path / "o").read_text())["retry"] == is_taken_over
    assert fate in (run_dir / "logs" / "rank-1.log").read_text()
    assert_no_trace(TOY)


FULL = """
import sys, torch, anyrank
from tests import simulated_cuda
from tests.support import scripts

simulated_cuda.set_memory(float(sys.argv[1]))
run = scripts.start("run", deterministic=sys.argv[2] == "deterministic")
model = torch.nn.Sequential(torch.nn.Linear(4, 2000), torch.nn.Linear(2000, 4))
model = run.shard(model) if sys.argv[2] == "sharded" else model.to(run.device)
model, optimizer = scripts.tracked(run, model)
left = torch.cuda.mem_get_info()[0] - int(0.95 * 2**20)
filler = torch.empty(left, dtype=torch.uint8, device=run.device)
for step in run.steps(scripts.X):
    scripts.fit(step, model)
    optimizer.step()
"""


@pytest.mark.parametrize("mode", ["default", "deterministic", "sharded"])
def test_nccl_has_its_buffers_before_the_card_is_full(mode, processes):
    (processes.folder / "full.py").write_text(FULL)
    assert "Finished at step 4" in processes.ranks(2, "full.py", 1e8, mode)


def test_nccls_cause_is_shown_at_the_start(processes):
    (processes.folder / "full.py").write_text(FULL)
    assert "Cuda failure 2 'out of memory'" in processes.ranks(2, "full.py", 1e5, "default")
