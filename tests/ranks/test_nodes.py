"""Several torchrun agents: nodes that join and leave, and a link that is cut."""

import time

import pytest

from benchmarks.hosts import ADDRESSES, can_make_hosts, ip, two_hosts
from common.distributed.network import free_port
from tests.support.processes import ANYRANK, TOY
from tests.support.runs import (
    assert_each_step_logged_once,
    assert_identical,
    is_training,
    last_step,
    lines_of,
    saved_steps,
    status_of,
)

pytestmark = [pytest.mark.ranks, pytest.mark.cluster]

TRAINING = ["--deterministic", "--steps", 100000, "--set", "pause=0.05", "--save-every", 5]


@pytest.fixture
def assert_undisturbed(processes, run_dir, tmp_path):
    def check():
        flags = ["--deterministic", "--steps", saved_steps(run_dir)[-1]]
        processes.torchrun(1, TOY, *flags, "--run-dir", tmp_path / "calm").finish(0)
        assert_identical(run_dir, tmp_path / "calm")
        assert_each_step_logged_once(run_dir)

    return check


def test_a_node_joins_and_leaves(processes, run_dir, assert_undisturbed):
    meeting = ["--nnodes", "1:2", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    command = [*ANYRANK, "run", TOY, *meeting, "--run-dir", run_dir, *TRAINING]
    first = processes.start(*command)
    first.until(lambda: is_training(run_dir, 1, world_size=1))
    second = processes.start(*command)
    first.until(lambda: is_training(run_dir, 2, world_size=2))
    second.popen.terminate()
    second.finish(75)
    first.until(lambda: is_training(run_dir, 3, world_size=1))
    first.popen.terminate()
    first.finish(75)
    assert "Failed" not in first.output + second.output
    assert_undisturbed()


@pytest.fixture
def namespaces():
    if not can_make_hosts():
        pytest.skip("network namespaces need iproute2 and root")
    with two_hosts() as names:
        yield names


def test_two_hosts_survive_a_cut_link(processes, run_dir, namespaces, assert_undisturbed):
    meeting = ["--nnodes", 2, "--rdzv-endpoint", f"{ADDRESSES[0]}:29400"]
    command = [
        *ANYRANK,
        "run",
        TOY,
        *meeting,
        "--run-dir",
        run_dir,
        *TRAINING,
        "--set=hang_timeout=12",
    ]
    agents = [processes.start(*command, host=name) for name in namespaces]
    agents[0].until(lambda: is_training(run_dir, 1, world_size=2))

    # A short cut is only a pause.
    ip("-n", namespaces[1], "link", "set", "cable", "down")
    time.sleep(2)
    paused_at = last_step(run_dir)
    time.sleep(1)
    assert last_step(run_dir) == paused_at
    ip("-n", namespaces[1], "link", "set", "cable", "up")
    agents[0].until(lambda: last_step(run_dir) > paused_at + 5)
    assert len(lines_of(run_dir, "attempts.jsonl")) == 1

    # A long one ends the attempt, and the agents start another once the link is back.
    ip("-n", namespaces[1], "link", "set", "cable", "down")
    agents[0].until(lambda: status_of(run_dir)["state"] == "failed")
    assert "frozen or cut off" in status_of(run_dir)["reason"]
    assert saved_steps(run_dir)[-1] == last_step(run_dir)
    agents[1].until(lambda: "hold the run folder" in agents[1].output)
    ip("-n", namespaces[1], "link", "set", "cable", "up")
    agents[0].until(lambda: is_training(run_dir, 2, world_size=2), seconds=200)

    processes.start(*ANYRANK, "stop", run_dir).finish(0)
    for agent in agents:
        agent.finish(75)
    assert_undisturbed()
