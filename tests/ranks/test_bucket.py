"""Runs in a real MinIO, from nodes that share no folder."""

import json

import pytest

from tests.support import minio
from tests.support.nodes import Nodes
from tests.support.processes import ANYRANK, PYTHON, TOY, wait_for
from tests.support.runs import assert_each_step_logged_once, assert_identical, lines_of, saved_steps
from tests.support.sharding import SCRIPT, assert_same
from tests.support.shards import write_shards
from trainers.biggan.trainer import BigGAN

pytestmark = [pytest.mark.ranks, pytest.mark.cluster, pytest.mark.xdist_group("minio")]

ENDLESS = ["--deterministic", "--steps", 100000, "--set=pause=0.1", "--save-every", 2]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not minio.program():
        pytest.skip("MinIO is not installed (conda-forge has minio-server)")
    started = minio.Minio(tmp_path_factory.mktemp("minio"))
    yield started
    started.stop()


@pytest.fixture
def nodes(server, processes):
    return Nodes(processes, server.env)


@pytest.fixture
def finish(server, nodes, train, tmp_path):
    def continue_elsewhere(run, layout):
        """From the newest step that was published, to the bits of an undisturbed run."""
        step = server.published(run)[-1]
        flags = ["--run-dir", f"s3://bucket/{run}", "--steps", step + 3]
        assert f"resuming from step {step})" in nodes.train(layout, TOY, *flags)
        train("--deterministic", "--steps", step + 3, run_dir=tmp_path / "calm")
        copy = server.copy_of(run, tmp_path / "copy")
        assert_identical(copy, tmp_path / "calm", but=["config.fault"])
        assert_each_step_logged_once(copy)
        return copy

    return continue_elsewhere


def test_nodes_that_are_killed_and_lose_their_disks_continue_from_the_bucket(server, nodes, finish):
    first, _ = nodes.start({"a": 1, "b": 1}, TOY, "--run-dir", "s3://bucket/killed", *ENDLESS)
    first.until(lambda: len(server.published("killed")) >= 2)
    nodes.lose_everything("a", "b")
    copy = finish("killed", {"c": 1, "d": 2})
    assert [line["world_size"] for line in lines_of(copy, "attempts.jsonl")] == [2, 3]
    assert len(saved_steps(copy)) <= 6
    assert not list(nodes.processes.folder.glob("*/s3:"))


@pytest.mark.parametrize(("kind", "cache"), [("tar", "true"), ("parquet", "false")])
def test_nodes_train_on_shards_in_the_bucket(kind, cache, server, nodes, train, tmp_path):
    folder = write_shards(tmp_path / "shards", kind)
    server.files.put(f"{folder}/", f"bucket/{kind}/", recursive=True)
    flags = ["--preset=smoke", "--steps=2", "--deterministic"]
    remote = [f"--data=s3://bucket/{kind}", f"--set=data.cache={cache}", "--run-dir=run"]
    nodes.train({"a": 1, "b": 1}, "trainers.biggan", *flags, *remote)
    train(*flags, "--data", folder, trainer=BigGAN)
    assert_identical(nodes.disk("a") / "run", tmp_path / "run", but=["config.data.cache"])


def test_a_sharded_run_continues_from_the_bucket(server, nodes, tmp_path):
    def train(layout, run, steps, *own):
        flags = ["--deterministic", f"--run-dir={run}", f"--steps={steps}", "--", *own]
        return nodes.train(layout, "anyrank.script", SCRIPT, *flags)

    train({"a": 2}, "s3://bucket/sharded", 3, "--shard")
    assert "resuming from step 3" in train({"b": 3}, "s3://bucket/sharded", 5, "--shard")
    train({"calm": 1}, "run", 5)
    assert_same(server.copy_of("sharded", tmp_path / "copy"), nodes.disk("calm") / "run")


def test_a_kill_during_an_upload_loses_nothing_that_was_published(server, nodes, finish):
    (nodes.disk("a") / "dying.py").write_text("""
import os, runpy
from common.runs.remote.bucket import Bucket

upload, steps = Bucket.upload, []

def upload_and_die(bucket, file, name):
    upload(bucket, file, name)
    steps.append(name.split("/")[1])
    if len(set(steps)) == 3:
        os.kill(os.getpid(), 9)

Bucket.upload = upload_and_die
runpy.run_module("tests.support.toy", run_name="__main__")
""")
    nodes.train({"a": 1}, "dying", "--run-dir", "s3://bucket/torn", *ENDLESS, status=1)
    nodes.lose_everything("a")
    assert len(server.files.ls("bucket/torn/checkpoints")) == len(server.published("torn")) + 1
    copy = finish("torn", {"b": 2})
    assert all((path / "manifest.json").exists() for path in copy.glob("checkpoints/*"))


def test_a_server_that_is_away_catches_up_and_writers_are_kept_apart(server, nodes, finish):
    def command(*words, status=0):
        env = server.env | {"ANYRANK_CACHE": str(nodes.disk("login"))}
        return nodes.processes.start(*words, env=env).finish(status)

    run = "s3://bucket/away"
    (job,) = nodes.start({"a": 1}, TOY, "--run-dir", run, *ENDLESS)
    job.until(lambda: server.published("away"))
    assert "in use by a live run" in command(PYTHON, "-m", TOY, "--run-dir", run, status=2)
    server.stop()
    try:
        job.until(lambda: "Cannot upload" in job.output)
        (local,) = nodes.disk("a").glob("cache/runs/*/away")
        step = saved_steps(local)[-1]
        job.until(lambda: saved_steps(local)[-1] > step)
    finally:
        server.start()
    job.until(lambda: max(server.published("away"), default=0) > step)
    (reported,) = json.loads(command(*ANYRANK, "status", run, "--json"))
    assert (reported["run"], reported["state"], reported["alive"]) == (run, "running", True)
    stopped = command(*ANYRANK, "stop", run)
    job.finish()
    assert f"Stopped at step {saved_steps(local)[-1]}." in stopped
    nodes.lose_everything("a")
    finish("away", {"b": 1})


def test_the_survivor_of_rank_0_publishes_its_step(server, nodes, finish):
    flags = ["--deterministic", "--set=fault=dies", "--set=fault_rank=0"]
    output = nodes.train({"a": 1, "b": 1}, TOY, "--run-dir=s3://bucket/heir", *flags, status=1)
    assert "finished step 3 and saved it" in output
    wait_for(lambda: not nodes.processes.alive())
    nodes.lose_everything("a", "b")
    assert server.published("heir") == [3]
    finish("heir", {"c": 1})


@pytest.mark.parametrize(
    ("address", "env"),
    [("s3://no-such-bucket/run", {}), ("s3://bucket/run", {"AWS_SECRET_ACCESS_KEY": "wrong"})],
)
def test_a_wrong_bucket_or_key_is_refused(address, env, server, processes):
    job = processes.start(PYTHON, "-m", TOY, "--run-dir", address, env=server.env | env)
    assert f"Cannot use {address}" in job.finish(2)
    assert not server.files.exists("no-such-bucket")
