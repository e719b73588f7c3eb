"""Resources, containers, inherited variables and the Kubernetes example."""

import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes
from torch.distributed.run import parse_args

import launch.commands.run
import launch.job
from common.compile.setup import keep_compiled_code
from common.errors import Refusal
from common.runs.outcome import Culprit, Outcome
from launch import torchrun_patience
from launch.flag_words import values_of
from launch.slurm import allocation, requeue_watcher
from launch.slurm.inherited import misleading
from launch.slurm.rank_command import srun_command
from launch.slurm.tasks import Tasks
from launch.sweep import refusal_of
from tests.support.commands import anyrank
from tests.support.processes import REPOSITORY, wait_for


@pytest.fixture
def script_for(tmp_path):
    def script_for(profile, *flags):
        (tmp_path / "site.yaml").write_text(profile)
        return anyrank("submit", "--dry-run", "--profile", tmp_path / "site.yaml", *flags).output

    return script_for


@pytest.mark.parametrize(
    ("profile", "asked"),
    [
        ("gpus_per_node: 4", ["cpus-per-gpu=4", "mem-per-gpu=32G"]),
        ("gres: gpu:a100:2\nmem: 9G", ["cpus-per-gpu=4"]),
        ("sbatch: {gpus: 2, mem-per-gpu: false}\ncpus_per_gpu: 8", ["cpus-per-gpu=8"]),
        ("gpus_per_node: 4\ncpus_per_task: 9\nsbatch: {mem-per-cpu: 1G}", []),
        ("gpus_per_node: 4\nsbatch: {exclusive: true}", []),
        ("nodes: 2", []),
        ("gpus_per_node: 0", []),
        ("gres: gpu:0", []),
        ("gpus_per_node: 1\nsbatch: {mem: 0}", ["cpus-per-gpu=4"]),
    ],
)
def test_submit_asks_for_cpus_and_memory_for_each_gpu(profile, asked, script_for):
    assert [line[10:] for line in script_for(profile).splitlines() if "per-gpu" in line] == asked


@pytest.mark.parametrize(
    ("profile", "line"),
    [
        ("sbatch: {gpus-per-task: 1}", "#SBATCH --gpus-per-task=1"),
        ("sbatch: {mem: 0}", "#SBATCH --mem=0"),
        ("sbatch: {nice: '0'}", "#SBATCH --nice=0"),
        ("sbatch: {exclusive: true}", "#SBATCH --exclusive"),
        ("mem: 0", "#SBATCH --mem=0"),
        ("array: 0", "#SBATCH --array=0"),
        ("env: {NCCL_P2P_DISABLE: 1}", "export NCCL_P2P_DISABLE=1"),
        ("max_requeues: 0", "export ANYRANK_MAX_REQUEUES=0"),
    ],
)
def test_one_and_zero_are_numbers(profile, line, script_for):
    assert line in script_for(profile).splitlines()


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (
            "python: apptainer exec --nv 'my $(x).sif' python",
            ["apptainer", "exec", "--nv", "my $(x).sif", "python"],
        ),
        (
            "python: /absent/apptainer exec t.sif python3",
            ["/absent/apptainer", "exec", "t.sif", "python3"],
        ),
        ("python: /absent/box /env/bin/python", ["/absent/box", "/env/bin/python"]),
        ("rank_python: /my env/bin/python", ["/my env/bin/python"]),
        ("prefix: |\n  wrap \\\n  --nv\n", ["wrap", "--nv", sys.executable]),
        ("prefix: wrap\xa0--nv", ["wrap", "--nv", sys.executable]),
        ("prefix: [wrap, a;b c]", ["wrap", "a;b c", sys.executable]),
        (
            "srun: --container=a#b:1\nrank_python: python",
            ["--container=a#b:1", "python"],
        ),
    ],
)
def test_a_containers_words_reach_srun_as_they_were_written(profile, words, script_for):
    *setup, last = script_for(profile).splitlines()
    assert sys.executable in last
    shown = subprocess.check_output(["bash", "-c", "\n".join([*setup, "env -0"])], text=True)
    command = srun_command("m", [], dict(pair.split("=", 1) for pair in shown.split("\0")[:-1]))
    assert command[-len(words) - 3 :] == [*words, "-u", "-m", "m"]


def test_flags_and_sweeps_replace_whatever_the_profile_says_on_the_matter(script_for):
    profile = "mem_per_gpu: 1G\nsbatch: {array: '%2', --time: 9, cpus_per_gpu: 2, mail-type: END}"
    script = script_for(profile, "--time=5", "--mem=9G", "--cpus-per-task=3", "--sweep=seed=1,2,3")
    for option in ("array=0-2%2", "time=5", "mem=9G", "cpus-per-task=3", "mail-type=END"):
        assert f"#SBATCH --{option}\n" in script
    assert "per-gpu" not in script


def test_an_interpreters_path_may_have_a_space(script_for):
    assert "exec '/my env/bin/python' -m" in script_for("python: /my env/bin/python")


def test_what_a_job_inherits_from_an_interactive_step_is_dropped():
    job = {"NumTasks": "2", "CPUs/Task": "1", "NtasksPerN:B:S:C": "0:0:*:*", "TresPerNode": "gpu:2"}
    own = {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_PER_NODE": "2", "MASTER_PORT": "5", "HOME": "/"}
    names = (
        "CPU_BIND CPU_BIND_LIST STEP_ID PTY_PORT NTASKS CPUS_PER_TASK GPUS MEM_PER_CPU MEM_PER_GPU"
    )
    stale = {f"SLURM_{name}": "7" for name in names.split()} | {"WORLD_SIZE": "7"}
    assert misleading(own | stale, job) == stale.keys()
    assert not misleading(own | {"SLURM_NTASKS": "2", "SLURM_CPU_BIND": "cores"}, job)


@pytest.mark.parametrize(
    ("flags", "conf"),
    [
        ([], "read_timeout=300"),
        (["--set", "rendezvous_timeout=900"], "read_timeout=900,join_timeout=900"),
    ],
)
def test_torchruns_agents_get_the_rendezvous_timeout(flags, conf, monkeypatch):
    calls = []
    monkeypatch.setattr(launch.commands.run, "_torchrun", lambda words, _: calls.append(words))
    monkeypatch.setattr(launch.commands.run.signal, "signal", lambda *_: None)
    monkeypatch.setattr(launch.commands.run.os, "environ", dict(launch.commands.run.os.environ))
    anyrank("run", "biggan", "--nnodes=2", "--rdzv-endpoint=127.0.0.1:1", *flags)
    assert parse_args(calls[0]).rdzv_conf == conf


def test_doctor_finds_a_folder_that_cannot_be_renamed(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "rename", refuse)
    assert "cannot write and rename" in anyrank("doctor", "--run-dir", tmp_path, status=1).output
    assert not list(tmp_path.iterdir())


def test_the_kubernetes_example_is_consistent():
    service, job = yaml.safe_load_all((REPOSITORY / "examples/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    command = container["command"]
    assert (command[:2], job["spec"]["completionMode"]) == (["anyrank", "run"], "Indexed")
    (nodes,), (endpoint,) = values_of(command, "--nnodes"), values_of(command, "--rdzv-endpoint")
    assert int(nodes) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert endpoint.partition(":")[0] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["restartPolicy"] == "Never"
    rules = job["spec"]["podFailurePolicy"]["rules"]
    assert {r["onExitCodes"]["containerName"] for r in rules if "onExitCodes" in r} == {
        container["name"]
    }


def test_an_endpoint_that_has_no_address_yet_is_waited_for(monkeypatch):
    answers = ["127.0.0.1", None]

    def address_towards(_):
        if answers and (answer := answers.pop()):
            return answer
        raise socket.gaierror(-2, "Name or service not known")

    monkeypatch.setattr(launch.commands.run, "_torchrun", lambda *_: 0)
    monkeypatch.setattr(launch.commands.run.network, "address_towards", address_towards)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    command = ["run", "biggan", "--nnodes=2", "--rdzv-endpoint=127.0.0.1:1"]
    assert anyrank(*command).output.count("Trying on for 300 s") == 1
    assert "Check --rdzv" in anyrank(*command, "--set=rendezvous_timeout=1", status=1).output


def step_for(monkeypatch, held="", job=None, **variables):
    env = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_CPUS_PER_NODE": "8(x2)"}
    env["ANYRANK_NPROC"] = env.pop("SLURM_nproc", "")
    monkeypatch.setattr(allocation, "_output_of", lambda *_: f"  Nodes=n[1-2] Mem=0 GRES={held}")
    return Tasks.of_job(env, job or {}).step_in(env, overlaps=False)


@pytest.mark.parametrize(
    ("held", "job", "variables", "tasks", "gpus"),
    [
        ("", {}, {}, [], []),
        ("gpu:4(IDX:0-3)", {}, {"NTASKS": 4, "TASKS_PER_NODE": "2(x2)"}, [], []),
        ("gpu:4(IDX:0-3)", {}, {"NTASKS_PER_NODE": 2}, [], []),
        ("gpu:1(IDX:0)", {}, {"NTASKS": 2, "GPUS_PER_TASK": "a100:1"}, [], []),
        ("gpu:4(IDX:0-3)", {}, {"TASKS_PER_NODE": "64(x2)"}, ["4"], ["4"]),
        ("gpu:a100:1(IDX:0),gpu:2080:2(IDX:1-2),nvme:5", {}, {}, ["3"], ["3"]),
        ("gpu:h100:8(IDX:0-7)", {"TresPerNode": "gres/gpu:h100:2"}, {}, ["2"], []),
        ("gpu:8(IDX:0-7)", {"TresPerNode": "gres:gpu"}, {}, ["1"], []),
        ("gpu:4(IDX:0-3)", {"TresPerTask": "cpu=8,gres/gpu=4"}, {"nproc": 2}, ["2"], ["4"]),
        ("", {}, {"GPUS_ON_NODE": 4}, ["4"], ["4"]),
        ("", {}, {"nproc": 3}, ["3"], []),
    ],
)
def test_a_nodes_only_task_becomes_one_for_each_gpu(held, job, variables, tasks, gpus, monkeypatch):
    options, env = step_for(monkeypatch, held, job, CPUS_PER_TASK=8, **variables)
    assert values_of(options, "--ntasks-per-node") == tasks
    assert values_of(options, "--gpus-per-node") == gpus
    assert "--overcommit" not in options
    assert ("SRUN_CPUS_PER_TASK" in env) == ("SLURM_CPUS_PER_TASK" in env) == (not tasks)


def test_a_number_of_tasks_cannot_be_given_twice(monkeypatch):
    with pytest.raises(Refusal, match="unset ANYRANK_NPROC"):
        step_for(monkeypatch, nproc=2, NTASKS=4, TASKS_PER_NODE="2(x2)")


@pytest.fixture
def mute_slurm(tmp_path, monkeypatch):
    for name in ("sbatch", "scontrol"):
        (tmp_path / name).write_text("#!/bin/sh\nexec sleep 600\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(allocation, "_ANSWER_SECONDS", 0.2)
    monkeypatch.setattr("launch.commands.submit._SBATCH_SECONDS", 0.2)


def test_an_sbatch_that_does_not_answer_may_have_queued_the_job(mute_slurm):
    assert "squeue --me" in anyrank("submit", "biggan", "--array=0", status=1).output


def test_a_requeue_that_gets_no_answer_says_what_to_do(mute_slurm, monkeypatch, capsys):
    monkeypatch.setattr(allocation, "describe_job", lambda _: {"JobState": "RUNNING"})
    launch.job._requeue({"SLURM_JOB_ID": "1"}, 1)
    assert "did not answer. Submit the same command again" in capsys.readouterr().out


def test_a_deputy_whose_requeue_gets_no_answer_tries_again(mute_slurm, monkeypatch):
    jobs = [{"JobState": "PENDING"}, *[{"JobState": "RUNNING", "NodeList": "second"}] * 2]
    monkeypatch.setattr(allocation, "describe_job", lambda _: jobs.pop())
    monkeypatch.setattr(requeue_watcher.select, "select", lambda *_: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    requeue_watcher.main("first")
    assert not jobs


def test_flags_that_take_too_long_to_check_are_left_to_the_run(own_folder, monkeypatch, capsys):
    (own_folder / "slow.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr("launch.sweep._CHECKING_SECONDS", 0.2)
    assert refusal_of("slow", []) is None
    assert "could not be checked" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("outcome", "then", "limit", "status"),
    [
        (Outcome(state="running", step=0), "sleep 2", 600, 0),
        (Outcome(state="running", step=0), "exec sleep 600", 1, -9),
        (Outcome(state="running", step=0), "kill -STOP $$", 600, -9),
        (Outcome(state="running"), "exec sleep 600", 600, -9),
        (Outcome(state="failed", step=3), "exec sleep 600", 600, -9),
    ],
    ids=["saves", "hangs", "freezes", "has not begun", "has had its say"],
)
def test_torchrun_waits_only_for_workers_that_may_save(
    outcome, then, limit, status, tmp_path, monkeypatch
):
    monkeypatch.setattr(torchrun_patience, "_USUAL_SECONDS", 0.5)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (file := tmp_path / "outcome").write_text(outcome.model_dump_json())
    script = f"trap '' TERM; touch {tmp_path}/ready; {then}"
    logs = DefaultLogsSpecs(str(tmp_path))
    workers = start_processes("worker", "/bin/sh", {0: ("-c", script)}, {0: {}}, logs)
    wait_for((tmp_path / "ready").exists)
    with torchrun_patience.patient_torchrun(file, limit):
        workers.close(timeout=0.5)
    assert workers.subprocess_handlers[0].proc.poll() == status


def test_a_torch_that_closes_otherwise_is_left_as_it_is(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(PContext, "close", theirs := lambda self, deadline: None)
    with torchrun_patience.patient_torchrun(tmp_path / "outcome", 600):
        assert PContext.close is theirs
    assert "only 30 s" in capsys.readouterr().err


def test_tritons_cache_stays_on_the_node(monkeypatch, tmp_path):
    others = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_DIR")}
    monkeypatch.setattr(os, "environ", others | {"ANYRANK_CACHE": str(tmp_path / "shared")})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "local"))
    keep_compiled_code()
    from torch._inductor.runtime.cache_dir_utils import cache_dir, triton_cache_dir

    assert Path(cache_dir()).is_relative_to(tmp_path / "shared")
    assert Path(triton_cache_dir(0)).is_relative_to(tmp_path / "local")


@pytest.mark.parametrize(
    ("options", "flags", "mounts", "workdir"),
    [
        ("--container-mounts=/data", [], "/data,{here}:{here}", "{here}"),
        (
            "--container-mounts {here}:/work --container-workdir=/work",
            [],
            "{here}:/work,{here}:{here}",
            "/work",
        ),
        ("--container-mounts={top}:{top}", ["--run-dir=../out/a"], "{top}:{top}", "{here}"),
        ("", ["--run-dir", "../out/a"], "{here}:{here},{top}/out:{top}/out", "{here}"),
        ("", ["--run-dir=s3://bucket/a"], "{here}:{here}", "{here}"),
    ],
)
def test_pyxis_starts_in_the_jobs_folder_and_mounts_the_runs(
    options, flags, mounts, workdir, tmp_path, monkeypatch
):
    (here := tmp_path / "project").mkdir()
    monkeypatch.chdir(here)
    options, mounts, workdir = (
        t.format(here=here, top=tmp_path) for t in (options, mounts, workdir)
    )
    command = srun_command("m", flags, {"ANYRANK_SRUN_OPTIONS": f"--container-image=a {options}"})
    assert values_of(command, "--container-mounts") == [mounts]
    assert values_of(command, "--container-workdir") == [workdir]
    assert values_of(command, "--export")[0].startswith("ALL,ANYRANK_MOUNTED=")


def test_a_folder_that_would_vanish_with_the_container_is_refused(train, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("ANYRANK_MOUNTED", f"/data:{tmp_path}/mounted")
    assert "would vanish with the container" in train(run_dir=tmp_path / "inside", status=2)
    train(run_dir=tmp_path / "mounted" / "run")


def test_anyrank_run_starts_again_without_a_faulty_card(monkeypatch):
    starts = []

    def torchrun(arguments, outcome_file):
        starts.append(
            (values_of(arguments, "--nproc-per-node"), os.environ["CUDA_VISIBLE_DEVICES"])
        )
        faulty = [Culprit(host="a", gpu_uuid="GPU-5", device="cuda:1 (card 5)")] * (
            len(starts) == 1
        )
        (outcome := Outcome(state="refused" if faulty else "finished", faulty=faulty)).publish()
        return outcome.exit_status

    monkeypatch.setattr(launch.commands.run, "_torchrun", torchrun)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", {**os.environ, "CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    anyrank("run", "biggan", "--nproc=3")
    assert starts == [(["3"], "4,5,6,7"), (["2"], "4,6")]
