import subprocess
from dataclasses import astuple

import pytest

from common.distributed.bootstrap import refuse_together
from common.distributed.environment import choose_device, describe_device, read_placement
from common.distributed.hostlist import expand_counts, expand_hosts
from common.distributed.world import Member
from common.errors import Refusal


def srun(rank=0, local=0, node=0, tasks=4, layout="4", nodes="n1", **more):
    values = {
        "JOB_ID": 77,
        "STEP_ID": 0,
        "PROCID": rank,
        "LOCALID": local,
        "NODEID": node,
        "STEP_NUM_TASKS": tasks,
        "STEP_TASKS_PER_NODE": layout,
        "STEP_NODELIST": nodes,
        "JOB_NODELIST": f"elsewhere,{nodes}",
    }
    return {f"SLURM_{name}": str(value) for name, value in (values | more).items()}


def torchrun(rank=1, size=2):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {k: str(v) for k, v in ranks.items()} | {"MASTER_ADDR": "h", "MASTER_PORT": "1234"}


def test_without_a_launcher_a_process_is_alone():
    placement = read_placement({})
    assert (placement.launcher, placement.rank, placement.world_size) == ("none", 0, 1)
    assert placement.warning is None


def test_local_ranks_follow_uneven_tasks_per_node():
    places = [(node, local) for node, count in enumerate([3, 3, 2]) for local in range(count)]
    for rank, (node, local) in enumerate(places):
        placement = read_placement(srun(rank, local, node, 8, "3(x2),2", "n[1-3]"))
        assert (placement.rank, placement.world_size, placement.local_rank) == (rank, 8, local)
        assert placement.local_world_size == (2 if node == 2 else 3)


def test_jobs_and_steps_get_ports_of_their_own():
    envs = [srun(JOB_ID=job, STEP_ID=step) for job in range(1000, 1200) for step in range(5)]
    ports = {read_placement(env).master_port for env in envs}
    assert len(ports) == len(envs)
    assert max(ports) < 32768


@pytest.mark.parametrize(("nodes", "first"), [("b9,a1,c", "b9"), ("gpu[08-10,12],cpu7", "gpu08")])
def test_all_ranks_choose_the_steps_first_host_unless_told(nodes, first):
    assert {read_placement(srun(rank, nodes=nodes)).master_addr for rank in range(4)} == {first}
    told = read_placement(srun(nodes=nodes) | {"MASTER_ADDR": "ib0", "MASTER_PORT": "5"})
    assert (told.master_addr, told.master_port) == ("ib0", 5)


def test_a_task_with_one_gpu_of_its_own_uses_it():
    assert choose_device(read_placement(srun(3, 3)), "auto", 1) == "cuda:0"
    assert choose_device(read_placement(srun(3, 3)), "auto", 4) == "cuda:3"
    refuse_together([Member(device="cuda:0", gpu_uuid=f"card-{n}") for n in range(4)])


def test_ranks_that_would_share_a_gpu_are_refused():
    with pytest.raises(Refusal, match="Ranks 0 and 2 would share"):
        refuse_together([Member(device="cuda:0", gpu_uuid=uuid) for uuid in "aba"])
    with pytest.raises(Refusal, match="nproc_per_node=1"):
        choose_device(read_placement(torchrun(rank=0)), "auto", 1)


def test_ranks_with_and_without_a_gpu_are_refused():
    with pytest.raises(Refusal, match="rank 1 is on cpu"):
        refuse_together([Member(device="cuda:0", gpu_uuid="a"), Member()])


def test_visible_devices_are_counted_logically():
    env = torchrun() | {"CUDA_VISIBLE_DEVICES": "5,7"}
    assert describe_device(choose_device(read_placement(env), "auto", 2), env) == "cuda:1 (card 7)"


def test_torchrun_wins_over_srun():
    placement = read_placement(srun(tasks=1, layout="1") | torchrun())
    assert (placement.launcher, placement.rank, placement.world_size) == ("torchrun", 1, 2)


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "3"},
        {"SLURM_JOB_NUM_NODES": "2"},
        srun(NTASKS=4, PTY_PORT=1),
        srun(NTASKS=4, STEP_ID=4294967290),
    ],
)
def test_a_slurm_job_without_srun_runs_alone_and_says_so(env):
    placement = read_placement(env)
    assert placement.world_size == 1
    assert "without srun" in placement.warning


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
        (torchrun(rank=2), "rank 2 of only 2"),
        (torchrun() | {"RANK": "x"}, "RANK is 'x'"),
        (torchrun() | {"MASTER_PORT": "70000"}, "70000"),
        (srun(nodes="n[1-"), "host list"),
    ],
)
def test_broken_environments_are_refused(env, cause):
    with pytest.raises(Refusal, match=cause):
        read_placement(env)


def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(Refusal, match="sees no GPU"):
        choose_device(read_placement({}), "cuda", 0)


def test_slurms_notations():
    assert expand_hosts("gpu[08-10,12],cpu7") == ["gpu08", "gpu09", "gpu10", "gpu12", "cpu7"]
    assert expand_hosts("r[1-2]n[01-02]") == ["r1n01", "r1n02", "r2n01", "r2n02"]
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


def test_the_tasks_of_an_srun_from_an_interactive_shell_join():
    task = subprocess.Popen(["sleep", "60"], start_new_session=True)
    try:
        for rank in range(2):
            assert read_placement(srun(rank, PTY_PORT=1, TASK_PID=task.pid)).world_size == 4
    finally:
        task.kill()
        task.wait()


@pytest.mark.parametrize(
    "names",
    [
        [f"OMPI_COMM_WORLD_{part}" for part in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ],
)
def test_mpirun_wins_over_the_srun_that_started_its_daemons(names):
    env = srun(tasks=2) | dict(zip(names, "5814", strict=True))
    with pytest.raises(Refusal, match="MASTER_ADDR=HOST"):
        read_placement(env)
    placement = read_placement(env | {"MASTER_ADDR": "n1"})
    assert astuple(placement)[:6] == ("mpirun", 5, 8, 1, 4, "n1")
    assert read_placement(srun(1) | {"PMI_RANK": "1", "PMI_SIZE": "4"}).launcher == "srun"


@pytest.mark.parametrize(
    "env",
    [
        {"WORLD_SIZE": "4"},
        {"PMIX_RANK": "1"},
        {"FLUX_JOB_SIZE": "2"},
        srun(2) | torchrun(0, 1),
        srun(tasks=2) | torchrun(0, 8) | {"TORCHELASTIC_RUN_ID": "x", "GROUP_WORLD_SIZE": "1"},
    ],
)
def test_processes_that_would_each_train_alone_say_so(env):
    assert read_placement(env).warning


def test_a_rank_that_was_exported_for_all_tasks_is_refused():
    with pytest.raises(Refusal, match="set once for all tasks"):
        read_placement(srun(2) | torchrun(0, 4))
    assert read_placement(srun(2) | torchrun(2, 4)).warning is None
