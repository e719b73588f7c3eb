"""Sharding and spot checks on cards. With too few for NCCL, the ranks share one and use gloo."""

import re

import pytest
import torch

from tests import simulated_cuda
from tests.support.processes import PYTHON
from tests.support.runs import saved_steps
from tests.support.sharding import Launcher, assert_same, flow_matching_through_it_all


@pytest.fixture
def launch(processes, device):
    shares = device == "cuda" and torch.cuda.device_count() < 4
    return Launcher(processes, f"--device={device}", f"--set=cuda.share={shares}")


def test_flow_matching_has_the_bits_of_an_undisturbed_run(launch, tmp_path):
    flow_matching_through_it_all(launch, tmp_path)


@pytest.mark.parametrize("own", [[], ["--checkpoints=reentrant"], ["--twist=twice"]])
def test_bf16_keeps_its_bits(own, launch, run_dir, tmp_path):
    launch(3, run_dir, "--set=precision=bf16", own=own)
    launch(1, tmp_path / "calm", "--set=precision=bf16", own=own)
    assert_same(run_dir, tmp_path / "calm")


def test_a_faulty_card_is_named(launch, run_dir):
    flags = ["--set=shard_group=2", "--set=spot_check_every=1"]
    output = launch(4, run_dir, *flags, own=["--twist=miscomputes"], status=1)
    assert re.search(r"Rank 1 on .* is faulty.* at step 4\.", output)
    assert saved_steps(run_dir)[-1] == 4


@pytest.mark.skipif(simulated_cuda.is_on(), reason="a simulated card has no workspaces or cache")
def test_a_rank_needs_under_two_fifths_of_the_memory(processes, cards):
    if cards < 4:
        pytest.skip("this needs four GPUs")
    job = processes.start(PYTHON, "-m", "benchmarks.sharding", "--device=cuda", "--only=memory")
    assert float(re.search(r"takes ([\d.]+)% of the smallest", job.finish(0, seconds=900))[1]) <= 40
