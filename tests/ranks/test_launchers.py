"""mpirun, torch.distributed.launch, and sweeps."""

import json
import os
import shutil

import pytest

from common.distributed.network import free_port
from tests.support.commands import anyrank
from tests.support.processes import ANYRANK, PYTHON, REPOSITORY, TOY
from tests.support.runs import assert_identical, lines_of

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
