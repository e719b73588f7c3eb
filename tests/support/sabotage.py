"""Fixtures for runs whose ranks fail where they are told to. See watched.py."""

import json

import pytest

from tests.support.runs import assert_identical, lines_of, losses_of, saved_steps
from tests.support.watched import Ledger


@pytest.fixture
def sabotaged(processes, run_dir):
    def launch(ranks, *words, deaths=(), restarts=0, status=1, folder=run_dir, **env):
        own = words.index("--") if "--" in words else len(words)
        flags = [*words[:own], "--deterministic", f"--run-dir={folder}", *words[own:]]
        env |= {"SABOTAGE": json.dumps(deaths), "LEDGER": f"{folder}.ledger"}
        options = [f"--max-restarts={restarts}"]
        job = processes.torchrun(ranks, "tests.support.watched", *flags, env=env, options=options)
        return job.finish(status)

    return launch


@pytest.fixture
def assert_no_trace(sabotaged, run_dir, tmp_path):
    def check(*program):
        calm = tmp_path / "calm"
        sabotaged(1, *program, f"--steps={saved_steps(run_dir)[-1]}", folder=calm, status=0)
        assert_identical(run_dir, calm, but=["config.fault", "config.fault_rank"])
        assert losses_of(run_dir) == losses_of(calm)
        assert lines_of(run_dir, "scores.jsonl") == lines_of(calm, "scores.jsonl")
        assert Ledger(f"{run_dir}.ledger").steps_computed_again() == 0

    return check
