"""slurm/train.sh and `anyrank submit` against real Slurm daemons."""

import json
import os
import re

import pytest

from tests.support import slow_takeover
from tests.support.processes import ANYRANK, PYTHON, REPOSITORY, TOY, python_path
from tests.support.runs import (
    assert_each_step_logged_once,
    assert_identical,
    is_training,
    lines_of,
    saved_steps,
    status_of,
)
from tests.support.sharding import SCRIPT, assert_same
from tests.support.slurm import TRAIN_SH, Cluster, Job, missing_programs, sandbox
from tests.support.watched import Ledger

pytestmark = [pytest.mark.ranks, pytest.mark.cluster, pytest.mark.xdist_group("slurm")]

ENDLESS = [TOY, "--run-dir", "run", "--steps", 100000, "--set", "pause=0.1"]
WATCHED = "tests.support.watched"
OWN_LOOP = REPOSITORY / "tests" / "support" / "own_loop.py"
FIRST_TASK_TYPES = "[ $SLURM_PROCID = 1 ] || . ./typed.sh"
FROM_CHECKOUT = {"PYTHONPATH": python_path()}


@pytest.fixture(scope="module")
def configuration():
    if missing := missing_programs():
        assert not os.environ.get("CI"), f"CI must install Slurm; missing: {missing}"
        pytest.skip(f"Slurm is not installed (no {', '.join(missing)})")
    with sandbox() as path:
        yield path


@pytest.fixture
def cluster(configuration, tmp_path):
    cluster = Cluster(configuration, tmp_path)
    yield cluster
    cluster.clear()


def attempts(run):
    return [(line["launcher"], line["world_size"]) for line in lines_of(run, "attempts.jsonl")]


def test_the_bare_script_trains_and_scancel_saves_without_a_requeue(cluster, tmp_path):
    job = cluster.sbatch(TRAIN_SH)
    job.until(lambda: re.search(r"^step \d+/", job.output, re.MULTILINE))
    cluster.call("scancel", job.number)
    state, _, requeues = job.end()
    assert (state, requeues) == ("CANCELLED", 0)
    (run,) = tmp_path.glob("runs/biggan-quickstart-*")
    assert (status_of(run)["state"], status_of(run)["step"]) == ("stopped", saved_steps(run)[-1])


def test_an_own_script_and_an_own_trainer_run_under_srun(cluster, tmp_path):
    script = REPOSITORY / "examples" / "ddp_script.py"
    assert "on 2 rank(s)" in cluster.call("srun", "-N2", PYTHON, script, env=FROM_CHECKOUT)
    cluster.call(*ANYRANK, "new", "mine", env=FROM_CHECKOUT)
    job = cluster.sbatch("-N2", TRAIN_SH, "mine", "--steps", 5, "--run-dir", "run")
    assert job.end()[0] == "COMPLETED", job.output
    assert attempts(tmp_path / "run") == [("srun", 2)]


def test_uneven_tasks_and_several_on_each_node_equal_one_process(cluster, tmp_path):
    def flags(name):
        return [TOY, "--deterministic", "--run-dir", name]

    uneven = cluster.sbatch("-N2", "-n3", TRAIN_SH, *flags("uneven"))
    nested = cluster.sbatch("-N2", TRAIN_SH, *flags("nested"), env={"ANYRANK_NPROC": "2"})
    assert uneven.end() == ("COMPLETED", 0, 0)
    assert nested.end() == ("COMPLETED", 0, 0)
    assert "2 ranks and their loaders share 1 CPU(s) on node1" in nested.output
    assert "2 x cpu on node1, 1 x cpu on node2" in uneven.output
    forgetful = cluster.sbatch(
        "-N2", "-n3", "--wrap", f"{PYTHON} -m {' '.join(flags('alone'))}", env=FROM_CHECKOUT
    )
    assert forgetful.end() == ("COMPLETED", 0, 0)
    assert "without srun and trains alone" in forgetful.output
    cluster.call("srun", "-N2", "-n2", PYTHON, "-m", *flags("direct"), env=FROM_CHECKOUT)
    expected = {
        "uneven": ("srun", 3),
        "nested": ("srun", 4),
        "direct": ("srun", 2),
        "alone": ("none", 1),
    }
    for name, attempt in expected.items():
        assert attempts(tmp_path / name) == [attempt]
        assert_identical(tmp_path / name, tmp_path / "alone")


def test_the_time_warning_requeues_up_to_the_limit(cluster, run_dir):
    job = cluster.sbatch(
        "-n2", "-t2", "--signal=TERM@70", TRAIN_SH, *ENDLESS, env={"ANYRANK_MAX_REQUEUES": "1"}
    )
    job.until(lambda: is_training(run_dir, 2))
    assert job.end() == ("FAILED", 75, 1)
    assert job.output.count("Stopped and saved") == 2
    assert "Not requeued" in job.output
    assert_each_step_logged_once(run_dir)


def test_a_preempted_job_comes_back_and_stop_ends_it(cluster, run_dir):
    job = cluster.sbatch("-N2", TRAIN_SH, *ENDLESS)
    job.until(lambda: is_training(run_dir))
    urgent = cluster.sbatch("-p", "urgent", "-N2", "--exclusive", "--wrap", "true")
    job.until(lambda: is_training(run_dir, 2))
    assert urgent.end()[0] == "COMPLETED"
    resumed_from = lines_of(run_dir, "attempts.jsonl")[1]["step"]
    assert f"Stopped and saved at step {resumed_from} (SIGTERM)" in job.output
    cluster.call(*ANYRANK, "stop", run_dir, env=FROM_CHECKOUT)
    assert job.end() == ("FAILED", 75, 1)
    assert_each_step_logged_once(run_dir)


def test_a_preempted_script_ends_with_the_bits_of_an_undisturbed_one(cluster, tmp_path):
    def submit(nodes, name, pause):
        flags = ["--deterministic", "--steps", 40, "--run-dir", name, "--", "--pause", pause]
        return cluster.sbatch(f"-N{nodes}", TRAIN_SH, OWN_LOOP, *flags)

    job = submit(2, "preempted", 0.15)
    job.until(lambda: is_training(tmp_path / "preempted"))
    cluster.sbatch("-p", "urgent", "-N2", "--exclusive", "--wrap", "true")
    assert job.end() == ("COMPLETED", 0, 1)
    assert job.output.count("Stopped and saved") == 1
    assert job.output.count("After the loop.") == 2
    assert submit(1, "straight", 0).end()[0] == "COMPLETED"
    assert_identical(tmp_path / "preempted", tmp_path / "straight")


def test_a_preempted_sharded_script_has_the_bits_of_an_unsharded_one(cluster, run_dir, tmp_path):
    flags = [SCRIPT, "--deterministic", "--batch=8"]
    job = cluster.sbatch("-N2", TRAIN_SH, *flags, "--run-dir=run", "--steps=99999", "--", "--shard")
    job.until(lambda: is_training(run_dir))
    cluster.sbatch("-p", "urgent", "-N2", "--exclusive", "--wrap", "true")
    job.until(lambda: is_training(run_dir, 2))
    cluster.call(*ANYRANK, "stop", run_dir, env=FROM_CHECKOUT)
    assert job.end() == ("FAILED", 75, 1)
    calm = cluster.sbatch(TRAIN_SH, *flags, "--run-dir=calm", f"--steps={saved_steps(run_dir)[-1]}")
    assert calm.end()[0] == "COMPLETED"
    assert_same(run_dir, tmp_path / "calm")


def test_an_array_requeues_only_the_task_that_was_warned(cluster, tmp_path):
    flags = [*ENDLESS, "--run-dir", "run-%a", "--seed", "%a"]
    array = cluster.sbatch("--array=1-2", TRAIN_SH, *flags)
    other, last = (Job(cluster, f"{array.number}_{index}") for index in (1, 2))
    last.until(lambda: is_training(tmp_path / "run-1") and is_training(tmp_path / "run-2"))
    # The last task is the one whose job id also names the whole array.
    assert last.field("JobId") == array.number
    cluster.call("scancel", "--signal=USR1", last.number)
    last.until(lambda: is_training(tmp_path / "run-2", 2))
    assert (last.field("Restarts"), other.field("Restarts")) == ("1", "0")
    assert (status_of(tmp_path / "run-1")["state"], status_of(tmp_path / "run-1")["attempt"]) == (
        "running",
        1,
    )


@pytest.mark.parametrize("gpus", [[], ["--gpus-per-node=2"]], ids=["cpus", "gpus"])
def test_a_killed_rank_and_a_lost_node_cost_no_step_and_no_requeue(
    gpus, cluster, run_dir, tmp_path
):
    ranks, env = (4 if gpus else 2), {"LIKE_NCCL": "1"}
    job = cluster.sbatch("-N1-2", *gpus, TRAIN_SH, WATCHED, *ENDLESS, "--deterministic", env=env)
    job.until(lambda: is_training(run_dir, 1, ranks))
    os.kill(lines_of(run_dir, "attempts.jsonl")[0]["pid"], 9)
    job.until(lambda: is_training(run_dir, 2, ranks))
    try:
        cluster.kill_node("node2")
        job.until(lambda: is_training(run_dir, 3, ranks // 2))
    finally:
        cluster.revive_node("node2")
    cluster.call(*ANYRANK, "stop", run_dir, env=FROM_CHECKOUT)
    assert job.end() == ("FAILED", 75, 0)
    assert job.output.count("and saved it.") == 2
    assert Ledger(tmp_path / "ledger").steps_computed_again() == 0
    calm = ["--deterministic", "--run-dir", "calm", "--steps", saved_steps(run_dir)[-1]]
    cluster.call(PYTHON, "-m", TOY, *calm, env=FROM_CHECKOUT)
    assert_identical(run_dir, tmp_path / "calm")


def test_a_takeover_that_needs_a_minute_loses_no_step(cluster, run_dir, train, tmp_path):
    asked = ["-N2", "--gpus-per-node=2", "--cpus-per-gpu=4", "--mem-per-gpu=32G", "-t12:00:00"]
    job = cluster.sbatch(*asked, TRAIN_SH, *slow_takeover.flags_for(4, 60), "--run-dir=run")
    job.until(lambda: "Taking over, slowly." in job.output)
    job.until(lambda: "The other ranks finished step 3 and saved it." in job.output)
    assert job.end() == ("COMPLETED", 0, 0), job.output
    assert attempts(run_dir) == [("srun", 4)] * 2
    assert [attempt["step"] for attempt in lines_of(run_dir, "attempts.jsonl")] == [0, 3]
    train("--deterministic", run_dir=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm", but=["config.fault"])


@pytest.mark.parametrize(
    ("asked", "gpus", "cpus"),
    [
        ("-N2 --gpus-per-node=2 --cpus-per-gpu=4 --mem-per-gpu=32G", (2, 2), (8, 8)),
        ("-N2 --gres=gpu:2", (2, 2), (1, 1)),
        ("-N2 --gpus=4 --ntasks-per-node=1 -c3", (2, 2), (3, 3)),
        ("-n2 --gpus-per-task=2 -c6", (2, 2), (6, 6)),
        ("-N2 --exclusive", (2, 2), (16, 16)),
        ("-N2 --gpus=3 --cpus-per-gpu=2", (2, 1), (4, 2)),
        ("-N2 --gpus=3", (1, 2), (1, 1)),
    ],
)
def test_each_gpu_has_a_task_that_sees_its_whole_node_also_after_restarts(
    asked, gpus, cpus, cluster
):
    if gpus[0] == 1:
        other = cluster.sbatch("-wnode1", "--gres=gpu:1", "--wrap", "sleep 300")
        other.until(lambda: other.field("JobState") == "RUNNING")
    words = [*asked.split(), TRAIN_SH, "tests.support.slurm_task"]
    job = cluster.sbatch(*words, env={"ANYRANK_MIN_NODES": "1"})
    assert job.end() == ("COMPLETED", 0, 0), job.output
    first, second = ([[f"node{n + 1}", gpus[n], cpus[n]]] * gpus[n] for n in (0, 1))
    tasks = [first + second, first + second, second]
    expected = [[attempt, *task] for attempt, of in enumerate(tasks) for task in of]
    assert sorted(lines_of(cluster.folder, "tasks.jsonl")) == expected, job.output


def test_the_doctor_examines_an_allocation(cluster):
    # Whether a node counts as slow, and so the exit status, depends on this machine's load.
    doctor = ["sh", "-c", '"$@"; true', "-", *ANYRANK, "doctor", "--ranks"]
    output = cluster.call(
        "salloc", "-N2", "--gpus=3", "--cpus-per-gpu=1", *doctor, env=FROM_CHECKOUT
    )
    for line in (
        r"versions +slurm.* \d\d\.",
        r"launch +srun: 3 ranks",
        r"speed +node1: [\d,]+, [\d,]+ GFLOP/s",
        r"bits +3 x .* give the same bits",
        r"sums +over all: .* \(3 ranks",
        r"sums +within node1: .* \(2 ranks",
        r"takeover +rank 2 was killed in step 3",
    ):
        assert re.search(f"^ok +{line}", output, re.MULTILINE), output
    assert not list(cluster.folder.iterdir())


def test_below_its_minimum_a_job_saves_and_requeues(cluster, run_dir):
    job = cluster.sbatch("-N2", TRAIN_SH, *ENDLESS)
    job.until(lambda: is_training(run_dir))
    try:
        cluster.kill_node("node2")
        job.until(lambda: job.field("Restarts") == "1")
    finally:
        cluster.revive_node("node2")
    assert "Only 1 of the 2 nodes" in job.output
    assert_each_step_logged_once(run_dir)


def test_a_job_that_loses_its_first_node_is_requeued_on_the_rest(cluster, run_dir):
    job = cluster.sbatch("-N1-2", TRAIN_SH, *ENDLESS, "--save-every", 1)
    job.until(lambda: is_training(run_dir, world_size=2) and saved_steps(run_dir))
    try:
        cluster.kill_node("node1")
        job.until(lambda: is_training(run_dir, 2, world_size=1))
    finally:
        cluster.revive_node("node1")
    assert lines_of(run_dir, "attempts.jsonl")[1]["step"] > 0
    cluster.call(*ANYRANK, "stop", run_dir, env=FROM_CHECKOUT)
    assert_each_step_logged_once(run_dir)


@pytest.mark.parametrize("nodes", ["1-2", "2"])
def test_a_job_goes_on_without_a_faulty_node_or_says_how(nodes, cluster, run_dir, train, tmp_path):
    flags = ["--deterministic", "--set=spot_check_every=2", "--set=fault_rank=3"]
    faulty = [*flags, "--set=fault=miscomputes", "--set=fault_steps=3,4", "--run-dir=run"]
    job = cluster.sbatch("-N", nodes, "--ntasks-per-node=2", TRAIN_SH, TOY, *faulty)
    if nodes == "2":
        assert job.end() == ("FAILED", 2, 0)
        assert "sbatch --exclude=node2" in job.output
        job = cluster.sbatch("-n2", "--exclude=node2", TRAIN_SH, TOY, *faulty)
    assert job.end() == ("COMPLETED", 0, 0), job.output
    assert [(a["step"], a["world_size"]) for a in lines_of(run_dir, "attempts.jsonl")] == [
        (0, 4),
        (2, 2),
    ]
    train(*flags, "--set=fault_steps=3,4", run_dir=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm", but=["config.fault"])


def test_refusals_and_errors_fail_the_job_for_good(cluster):
    refused = cluster.sbatch("-n2", TRAIN_SH, TOY, "--set", "sed=1")
    crashed = cluster.sbatch("-n2", TRAIN_SH, TOY, "--set", "fault=raises", "--save-every", 1)
    assert refused.end() == ("FAILED", 2, 0)
    assert crashed.end() == ("FAILED", 1, 0)
    assert (
        refused.output.count("Did you mean seed?")
        == crashed.output.count("ValueError: the toy")
        == 1
    )
    assert not list(cluster.folder.glob(".anyrank-*"))


def test_restarts_need_progress_and_are_bounded(cluster):
    def submit(name, ranks, *settings, env=None):
        flags = ["--run-dir", name, "--save-every", 1, *(f"--set={s}" for s in settings)]
        return cluster.sbatch(f"-n{ranks}", TRAIN_SH, TOY, *flags, "--set=pause=0.2", env=env)

    alone = submit("alone", 1, "fault=dies", "fault_rank=0")
    once = {"ANYRANK_MAX_RESTARTS": "1", "ANYRANK_MAX_REQUEUES": "0"}
    broken = submit("broken", 2, "fault=ecc", "fault_steps=[1,2,3,4]", env=once)
    assert alone.end() == broken.end() == ("FAILED", 1, 0)
    assert alone.output.count("Every rank ended without a word") == 2
    assert status_of(cluster.folder / "alone")["state"] == "failed"
    assert saved_steps(cluster.folder / "broken") == [1, 2]
    assert "Not requeued" in broken.output


def test_submit_keeps_awkward_names_as_text(cluster, tmp_path):
    name = "my run; $(touch hacked) 'x'"
    (tmp_path / "site.yaml").write_text("time: 12:00:00\nnodes: 2\noutput: log files/%j.out\n")
    command = [
        *ANYRANK,
        "submit",
        TOY,
        "--profile",
        "site.yaml",
        "--job-name",
        "a b#c",
        "--run-dir",
        name,
    ]
    assert "Did you mean" in cluster.call(*command, "--set", "sed=1", env=FROM_CHECKOUT, status=2)
    job = Job(cluster, re.search(r"job (\d+)", cluster.call(*command, env=FROM_CHECKOUT))[1])
    assert job.end() == ("COMPLETED", 0, 0)
    assert job.field("TimeLimit") == "12:00:00"
    assert "JobName=a b#c\n" in cluster.call("scontrol", "show", "job", job.number)
    assert attempts(tmp_path / name) == [("srun", 2)]
    assert "Finished at step 8" in (tmp_path / "log files" / f"{job.number}.out").read_text()
    assert not (tmp_path / "hacked").exists()


def test_srun_and_sbatch_work_from_an_interactive_shell(cluster, tmp_path):
    train = f"{PYTHON} -m {TOY} --run-dir"
    # Slurm exports such a binding where its affinity plugin is on.
    binding = "SLURM_CPU_BIND=mask_cpu:0x100 SLURM_CPU_BIND_LIST=0x100"
    (tmp_path / "typed.sh").write_text(f"""
{PYTHON} -m {TOY} --dry-run > shell.json
srun --overlap -n2 {train} inner
{binding} sbatch --parsable -N2 {TRAIN_SH} {TOY} --run-dir submitted > job
""")
    cluster.call_on_terminal("srun", "-N1", "-n2", "--pty", "bash", "-c", FIRST_TASK_TYPES)
    assert '"world_size": 1' in (tmp_path / "shell.json").read_text()
    assert attempts(tmp_path / "inner") == [("srun", 2)]
    job = Job(cluster, (tmp_path / "job").read_text().strip())
    assert job.end()[0] == "COMPLETED", job.output
    assert "1 x cpu on node1, 1 x cpu on node2" in job.output


def test_ranks_start_behind_a_prefix_and_with_cpus_for_each_gpu(cluster, tmp_path):
    wrapper = tmp_path / "my container"
    wrapper.write_text('#!/bin/sh\necho "In $1 as $SLURM_JOB_NAME"\nshift\nexec "$@"\n')
    wrapper.chmod(0o755)
    profile = {"prefix": [str(wrapper), "$(touch hacked)"], "srun": "--job-name 'a b'", "nodes": 2}
    (tmp_path / "site.yaml").write_text(json.dumps(profile))
    words = [TOY, "--profile=site.yaml", "--gpus-per-node=2", "--device=cpu", "--run-dir=run"]
    job = cluster.submit(*words, env=FROM_CHECKOUT | {"ANYRANK_NPROC": "1"})
    assert job.end()[0] == "COMPLETED", job.output
    assert job.field("NumCPUs") == "16"
    assert job.output.count("In $(touch hacked) as ") == 2
    assert attempts(tmp_path / "run") == [("srun", 2)]


def test_a_sweep_of_four_comes_through_a_preemption(cluster, tmp_path, train):
    sweep = ["--sweep=lr=0.01,0.02", "--sweep=seed=1,2", "--run-dir=all", "--set=pause=0.3"]
    array = cluster.submit(TOY, "--deterministic", "--steps=40", *sweep, env=FROM_CHECKOUT)
    runs = [tmp_path / f"all/lr={lr},seed={seed}" for lr in (0.01, 0.02) for seed in (1, 2)]
    jobs = [Job(cluster, f"{array.number}_{index}") for index in range(4)]
    jobs[0].until(lambda: any(map(is_training, runs)))
    cluster.sbatch("-p", "urgent", "-N2", "--exclusive", "--wrap", "true")
    assert [job.end() for job in jobs] == [("COMPLETED", 0, 1)] * 4
    for run in runs:
        flags = [f"--set={pair}" for pair in run.name.split(",")]
        train("--deterministic", "--steps=40", *flags, run_dir=tmp_path / run.name)
        assert_identical(run, tmp_path / run.name)
    assert "   4. " in cluster.call(*ANYRANK, "status", "all", "--by=main/error", env=FROM_CHECKOUT)
