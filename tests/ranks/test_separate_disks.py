"""Nodes that cannot see rank 0's folder."""

import pytest

from tests.support.nodes import Nodes
from tests.support.processes import REPOSITORY, TOY
from tests.support.runs import assert_each_step_logged_once, assert_identical, saved_steps
from tests.support.sharding import SCRIPT, assert_same

pytestmark = [pytest.mark.ranks, pytest.mark.cluster]

RUN = ["--deterministic", "--run-dir", "run"]


@pytest.fixture
def nodes(processes):
    return Nodes(processes)


def test_a_run_continues_from_whichever_node_has_its_newest_step(nodes, train, run_dir):
    nodes.train({"a": 1}, TOY, *RUN, "--steps", 2)
    # Rank 0 dies in step 3, which then is only on b.
    dies = ["--set=fault=dies", "--set=fault_rank=0", "--checkpoint=2"]
    output = nodes.train({"a": 1, "b": 2}, TOY, *RUN, "--steps", 8, *dies, status=1)
    assert "finished step 3 and saved it" in output
    assert [saved_steps(nodes.disk(name) / "run")[-1] for name in "ab"] == [2, 3]
    output = nodes.train({"c": 1, "a": 1, "b": 1}, TOY, *RUN, "--steps", 8)
    assert "The newest copy of this run, at step 3" in output
    train("--deterministic")
    for name in "abc":
        assert_identical(nodes.disk(name) / "run", run_dir, but=["config.fault"])
        assert_each_step_logged_once(nodes.disk(name) / "run")


def test_another_run_at_the_same_path_is_refused_and_can_be_started_from(nodes, train):
    for name, seed in (("a", 0), ("b", 1)):
        train("--seed", seed, run_dir=nodes.disk(name) / "run")
    output = nodes.train({"a": 1, "b": 1}, TOY, "--run-dir=run", "--steps=9", status=1)
    assert output.count("holds another run") == 1
    flags = ["--init-from=run", "--deterministic", "--steps=1"]
    nodes.train({"a": 1, "b": 1}, TOY, *flags, "--run-dir=tuned")
    train(*flags, f"--init-from={nodes.disk('a') / 'run'}", run_dir=nodes.disk("calm"))
    assert_identical(nodes.disk("b") / "tuned", nodes.disk("calm"), but=["config.init_from"])


def test_a_script_restores_its_best_checkpoint_on_every_node(nodes):
    text = (REPOSITORY / "tests/support/own_loop.py").read_text()
    text += "run.restore('best')\nprint('Restored', G[0].weight.sum().item())\n"
    for name in "ab":
        (nodes.disk(name) / "own.py").write_text(text)
    output = nodes.train({"a": 1, "b": 1}, "own")
    first, second = (line for line in output.splitlines() if line.startswith("Restored"))
    assert first == second


def test_pictures_are_prepared_and_scored_on_nodes_with_caches_of_their_own(nodes):
    scores = "--set=scores={every: 2, extractor: pixels, size: 2, count: 8, reference_count: 8}"
    for steps in (2, 4):
        flags = [*RUN, "--preset=smoke", "--steps", steps, scores]
        assert f"Scores at step {steps}" in nodes.train({"a": 1, "b": 1}, "trainers.biggan", *flags)


def test_groups_of_a_sharded_run_need_not_share_a_disk(nodes):
    def train(layout, *flags, status=0):
        own = ["--", "--shard"] * (sum(layout.values()) > 1)
        return nodes.train(layout, "anyrank.script", SCRIPT, *RUN, *flags, *own, status=status)

    assert "set shard_group to the ranks of one node" in train({"x": 1, "y": 1}, status=1)
    train({"a": 2, "b": 2}, "--set=shard_group=2", "--steps=3")
    assert "resuming from step 3" in train({"c": 2, "b": 2}, "--set=shard_group=2", "--steps=5")
    train({"calm": 1}, "--steps=5")
    for name in "bc":
        assert_same(nodes.disk(name) / "run", nodes.disk("calm") / "run")
