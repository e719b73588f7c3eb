"""Faults under real torchrun on one node."""

import json
import signal
import socket

import pytest

from common.distributed.network import free_port
from tests.support.processes import ANYRANK, PYTHON, TOY, wait_for
from tests.support.runs import (
    assert_each_step_logged_once,
    is_training,
    lines_of,
    saved_steps,
    status_of,
)

pytestmark = pytest.mark.ranks

ENDLESS = ["--steps", 100000, "--set", "pause=0.02"]


def fault(kind, **settings):
    return [f"--set={key}={value}" for key, value in {"fault": kind, **settings}.items()]


def assert_stopped_and_saved(run):
    status = status_of(run)
    assert (status["state"], status["step"]) == ("stopped", saved_steps(run)[-1])
    assert_each_step_logged_once(run)


def test_the_group_forms_again_after_every_kill(processes, run_dir):
    flags = ["--run-dir", run_dir, "--save-every", 1, *ENDLESS]
    job = processes.torchrun(2, TOY, *flags, options=["--max-restarts=6"])
    for attempt in range(1, 7):
        job.until(lambda attempt=attempt: is_training(run_dir, attempt))
        job.workers()[attempt % 2].kill()
    job.until(lambda: is_training(run_dir, 7))
    job.popen.terminate()
    output = job.finish()
    assert output.count("died or became unreachable") == 6
    assert "Connection" not in output
    assert_stopped_and_saved(run_dir)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_and_is_not_restarted(processes, run_dir, number):
    job = processes.start(*ANYRANK, "run", TOY, "--nproc", 2, "--run-dir", run_dir, *ENDLESS)
    job.until(lambda: is_training(run_dir))
    worker = job.workers()[1]
    worker.send_signal(number)
    worker.send_signal(number)
    assert f"({number.name}). The same command continues" in job.finish(75)
    assert_stopped_and_saved(run_dir)
    assert status_of(run_dir)["attempt"] == 1


def test_a_warning_to_the_launcher_saves(processes, run_dir):
    flags = ["--nproc", 2, "--run-dir", run_dir, *ENDLESS]
    job = processes.start(*ANYRANK, "run", TOY, *flags, afresh=True)
    job.until(lambda: is_training(run_dir))
    job.popen.send_signal(signal.SIGUSR1)
    assert "Traceback" not in job.finish(75)
    assert_stopped_and_saved(run_dir)
    assert not processes.alive()


def test_workers_whose_launcher_died_save_and_leave(processes, run_dir):
    job = processes.torchrun(2, TOY, "--run-dir", run_dir, *ENDLESS)
    job.until(lambda: is_training(run_dir))
    job.popen.kill()
    wait_for(lambda: not processes.alive())
    assert_stopped_and_saved(run_dir)
    assert status_of(run_dir)["reason"] == "the launcher died"


def test_status_a_second_run_and_stop(processes, run_dir):
    def reported():
        return json.loads(processes.start(*ANYRANK, "status", run_dir, "--json").finish(0))[0]

    job = processes.torchrun(2, TOY, "--run-dir", run_dir, *ENDLESS, options=["--max-restarts=2"])
    job.until(lambda: is_training(run_dir))
    second = processes.torchrun(2, TOY, "--run-dir", run_dir, options=["--max-restarts=2"])
    assert second.finish(1).count("in use by a live run") == 1
    assert (reported()["state"], reported()["alive"]) == ("running", True)
    assert "Stopped at step" in processes.start(*ANYRANK, "stop", run_dir).finish(0)
    job.finish()
    assert_stopped_and_saved(run_dir)
    assert (reported()["reason"], reported()["restarts"]) == ("anyrank stop", 0)

    by_hand = processes.start(PYTHON, "-m", TOY, "--run-dir", run_dir)
    by_hand.until(lambda: is_training(run_dir, 2))
    by_hand.popen.kill()
    by_hand.finish()
    assert (reported()["state"], reported()["alive"]) == ("dead", False)


def test_a_refusal_is_said_once_and_not_retried(processes, run_dir):
    output = processes.start(*ANYRANK, "run", TOY, "--nproc", 2, "--set", "sed=1").finish(2)
    assert output.count("Did you mean seed?") == 1
    assert "Traceback" not in output


def test_an_error_on_one_rank_is_shown_once(processes, run_dir):
    flags = ["--nproc", 3, "--max-restarts", 0, "--run-dir", run_dir, "--save-every", 2]
    output = processes.start(*ANYRANK, "run", TOY, *flags, *fault("raises")).finish(1)
    assert output.count("ValueError: the toy broke") == output.count("Traceback") == 1
    assert "Failed: Rank 1 on " in output
    assert "Connection" not in output
    assert "at step 3, computing phase main" in status_of(run_dir)["reason"]
    assert saved_steps(run_dir) == [2]
    assert not processes.alive()


def test_an_error_on_every_rank_is_shown_once(processes, run_dir):
    output = processes.torchrun(
        2, TOY, "--run-dir", run_dir, *fault("raises", fault_rank=-1)
    ).finish(1)
    assert output.count("ValueError: the toy broke") == 1


def test_all_ranks_skip_what_is_not_finite_on_one(processes, run_dir):
    flags = ["--run-dir", run_dir, *fault("nan", precision="fp16")]
    processes.torchrun(2, TOY, *flags).finish(0)
    assert (lines_of(run_dir)[-1]["skipped_updates"], lines_of(run_dir)[-1]["loss_scale"]) == (
        1,
        2**13,
    )


def test_a_stuck_rank_is_named_with_its_stack(processes, run_dir):
    output = processes.torchrun(
        2, TOY, "--run-dir", run_dir, *fault("sticks", hang_timeout=3)
    ).finish(1)
    assert output.count("is stuck: no progress for 3 s") == 1
    assert "Failed: Rank 1 on " in output
    assert "step 3, computing phase main, micro-batch 3" in output
    assert "step 3, summing phase main, waiting for other ranks" in output
    assert "in misbehave" in (run_dir / "logs/rank-1.log").read_text()
    assert "in optimize" in (run_dir / "logs/rank-0.log").read_text()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.long
def test_a_frozen_rank_is_named_and_the_job_restarts(processes, run_dir, rank):
    flags = ["--run-dir", run_dir, "--set", "hang_timeout=3", *ENDLESS]
    job = processes.torchrun(3, TOY, *flags, options=["--max-restarts=1"])
    job.until(lambda: is_training(run_dir))
    job.workers()[rank].suspend()
    job.until(lambda: is_training(run_dir, 2))
    assert f"Failed: Rank {rank} on " in job.output
    # Waiting for the silent rank takes longer than hang_timeout, and is no second hang.
    assert "and saved it." in job.output
    assert "is frozen" in status_of(run_dir)["last_error"]
    assert "most recent call first" in (run_dir / f"logs/rank-{rank}.log").read_text()


def test_long_healthy_work_is_no_hang(processes, run_dir):
    flags = fault("works-long", hang_timeout=2, fault_seconds=7)
    assert "Finished at step 8" in processes.torchrun(2, TOY, "--run-dir", run_dir, *flags).finish(
        0
    )


def srun_task(rank, tasks, port, layout=None):
    values = {
        "STEP_ID": 0,
        "STEP_NUM_TASKS": tasks,
        "PROCID": rank,
        "LOCALID": 0 if layout else rank,
    }
    values |= {"STEP_TASKS_PER_NODE": layout or tasks}
    address = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(port)}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | address


def test_a_rendezvous_that_cannot_complete_says_who_is_missing(processes):
    port, command = free_port(), [PYTHON, "-m", TOY, "--set", "rendezvous_timeout=8"]
    first, third = (processes.start(*command, env=srun_task(r, 3, port, "1(x3)")) for r in (0, 2))
    output = first.finish(1)
    assert "2 of 3 ranks arrived" in output
    assert "missing: rank 1." in output
    assert "localhost is a loopback address" in output
    assert "GLOO_SOCKET_IFNAME" in output
    third.finish(1)


def test_an_occupied_port_is_refused_by_number(processes):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        output = processes.start(PYTHON, "-m", TOY, env=srun_task(0, 2, port)).finish(2)
    assert f"Port {port} on " in output


def test_a_problem_on_one_node_only_is_told_by_rank_0(processes, tmp_path):
    port, nodes = free_port(), [tmp_path / "node0", tmp_path / "node1"]
    for node in nodes:
        node.mkdir()
    (nodes[0] / "c.yaml").write_text("rendezvous_timeout: 10")

    def outputs():
        command = [PYTHON, "-m", TOY, "--config", "c.yaml"]
        jobs = [processes.start(*command, env=srun_task(r, 2, port), cwd=nodes[r]) for r in (0, 1)]
        return [job.finish(2) for job in jobs]

    told, silent = outputs()
    assert "On rank 1" in told
    assert "Cannot read c.yaml" in told
    assert "Refused" not in silent


def test_bootstrap_serves_a_script_of_ones_own(processes, tmp_path):
    (tmp_path / "own.py").write_text("""
import gc, psutil, torch
from common.distributed.bootstrap import bootstrap

with bootstrap() as world:
    model = torch.nn.Linear(1, 1, bias=False)
    if world.is_main:
        torch.save({"module.weight": torch.tensor([[7.0]])}, "weights.pt")
    world.load_weights(model, "weights.pt")
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(torch.tensor([world.rank * 2.0])).backward()
    print(f"rank {world.rank}: {model.weight.item()} {model.weight.grad.item()}\\n", end="")

# If the wrapper were the one to end gloo's threads, it would now and then deadlock on the GIL.
threads = psutil.Process().num_threads()
del wrapped
gc.collect()
assert psutil.Process().num_threads() == threads
""")
    output = processes.torchrun(2, "own").finish(0)
    assert "rank 0: 7.0 1.0" in output
    assert "rank 1: 7.0 1.0" in output


def test_a_benchmarks_run_steps_on_two_ranks(processes, tmp_path):
    (tmp_path / "timed.py").write_text("""
from anyrank import bootstrap
from benchmarks.speed.live import live_run
from benchmarks.speed.stack import STACK

with bootstrap() as world, live_run(STACK, None, ["width=1536"], world) as loop:
    for _ in range(4):
        loop.advance()
    print([forecast.hits for forecast in loop.loop.context.forecasts.values()])
""")
    assert processes.torchrun(2, "timed").finish(0, 60).count("[3]") == 2


def test_doctor_under_a_launcher(processes):
    output = processes.torchrun(2, "launch", "doctor").finish()
    assert output.count("MB/s") == 2
    assert output.count("runs is shared by all ranks") == 1
