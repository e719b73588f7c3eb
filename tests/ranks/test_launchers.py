"""mpirun, torch.distributed.launch, `anyrank run`, the Kubernetes example, and sweeps."""

import json
import os
import shutil

import pytest
import yaml

from common.distributed.network import free_port
from tests.support import slow_takeover
from tests.support.commands import anyrank
from tests.support.processes import ANYRANK, PYTHON, REPOSITORY, TOY
from tests.support.runs import assert_identical, is_training, lines_of, saved_steps

pytestmark = [pytest.mark.ranks, pytest.mark.cluster]

# Open MPI's daemon would listen on every interface.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi", "mpirun.mpich"])
def test_ranks_join_under_mpirun(mpirun, processes, train, run_dir, tmp_path):
    if not shutil.which(mpirun):
        assert not os.environ.get("CI"), f"CI must install {mpirun}"
        pytest.skip(f"{mpirun} is not installed")
    command = [PYTHON, "-m", TOY, "--deterministic", "--run-dir=joined"]
    processes.start(mpirun, "-n", 2, *command, env=OPEN_MPI).finish(0)
    (attempt,) = lines_of(tmp_path / "joined", "attempts.jsonl")
    assert (attempt["launcher"], attempt["world_size"]) == ("mpirun", 2)
    train("--deterministic")
    assert_identical(tmp_path / "joined", run_dir)


def test_ranks_join_under_the_old_launch_module(processes):
    launcher = [PYTHON, "-m", "torch.distributed.launch", f"--master-port={free_port()}"]
    assert "2 ranks" in processes.start(*launcher, "--nproc-per-node=2", "-m", TOY).finish(0)


def test_anyrank_run_gives_a_takeover_more_than_30_s(processes, run_dir, train, tmp_path):
    flags = [*slow_takeover.flags_for(2, 35), "--nproc=2", "--run-dir", run_dir]
    output = processes.start(*ANYRANK, "run", *flags).finish(0)
    assert output.count("Taking over, slowly.") == output.count("step 3 and saved it.") == 1
    assert [attempt["step"] for attempt in lines_of(run_dir, "attempts.jsonl")] == [0, 3]
    train("--deterministic", run_dir=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm", but=["config.fault"])


def test_kubernetes_replaces_evicted_pods_but_not_those_that_were_stopped(processes, run_dir):
    """Processes stand for the example's pods, and its policy judges their exit statuses."""
    _, job = yaml.safe_load_all((REPOSITORY / "examples/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    rules = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {n: rule["action"] for rule in reversed(rules) for n in rule["onExitCodes"]["values"]}

    def pods(uid):
        ours = [f"--rdzv-endpoint=127.0.0.1:{free_port()}", f"--run-dir={run_dir}"]
        flags = [*container["command"][3:], *ours, "--steps=100000", "--set=pause=0.1"]
        env = {container["env"][0]["name"]: uid}
        return [processes.start(*ANYRANK, "run", TOY, *flags, env=env) for _ in range(2)]

    def verdicts(started):
        said = [pod.finish() for pod in started]
        return [actions.get(pod.popen.returncode, said) for pod in started]

    evicted, other = pods("first")
    other.until(lambda: is_training(run_dir))
    evicted.popen.terminate()
    assert verdicts([evicted, other]) == ["Ignore"] * 2
    step = saved_steps(run_dir)[-1]
    anyrank("stop", run_dir)
    assert verdicts(pods("first")) == ["FailJob"] * 2
    assert saved_steps(run_dir)[-1] == step
    by_hand = pods("second")
    by_hand[0].until(lambda: is_training(run_dir, 2))
    anyrank("stop", run_dir)
    assert verdicts(by_hand) == ["FailJob"] * 2


def test_a_sweep_trains_each_combination_once_and_ranks_them(processes, tmp_path):
    def sweep(rates, status=0):
        words = [f"--sweep=lr={rates}", "--sweep=errors=[3,2],[1,4]", "--set=scores.every=1"]
        return processes.start(*ANYRANK, "run", TOY, "--steps=2", *words).finish(status)

    assert "lr" in sweep("0.1,fast", status=2)
    assert not (tmp_path / "runs").exists()
    assert "Ranked by error, lowest first" in sweep("0.1")
    assert sweep("0.1,0.2").count("Already finished") == 2
    (folder,) = tmp_path.glob("runs/*")
    reports = json.loads(anyrank("status", folder, "--json", "--by=error").output)
    ranked = sorted((report["rank"], report["result"]["value"]) for report in reports)
    assert ranked == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_a_sweep_over_a_scripts_own_flag_goes_on_after_a_failure(processes, tmp_path):
    script = REPOSITORY / "tests/support/own_loop.py"
    words = ["--max-restarts=0", "--run-dir=all", "--sweep", "--fault=raises-on-all,none"]
    output = processes.start(*ANYRANK, "run", script, *words).finish(1)
    assert "all/fault=raises-on-all: failed" in output
    assert "all/fault=none: finished" in output
