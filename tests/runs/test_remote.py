"""Runs at an fsspec address, here file://. tests/ranks/test_bucket.py has a real S3 server."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import anyrank as api
from common.engine.checkpointer import Checkpointer
from common.identity import JobId
from common.runs.folder import RunFolder
from common.runs.lease import Lease
from common.runs.remote import stamps, uploader
from common.runs.remote.bucket import Bucket
from common.urls import address_of
from launch.lookup import trainer_class
from tests.support import scripts
from tests.support.commands import anyrank
from tests.support.processes import PYTHON, wait_for
from tests.support.runs import (
    assert_each_step_logged_once,
    assert_identical,
    checkpoint,
    flip_bit,
    saved_steps,
    status_of,
)
from trainers.biggan.trainer import BigGAN

ERRORS = ["--set=scores.every=1", "--set=errors=[5,1,4,4,4,4,4,4]", "--set=keep_checkpoints=2"]


@pytest.fixture
def address(run_dir):
    return f"file://{run_dir}"


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return lambda: shutil.rmtree(tmp_path / "cache")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("s3://b/run/", "s3://b/run"),
        ("file:///x/run", "file:///x/run"),
        ("simplecache::gs://b/a b", "simplecache::gs://b/a b"),
        ("S3://b", "s3://b"),
        ("s3://", "s3://"),
        ("runs/s3://b", None),
        ("run:1", None),
    ],
)
def test_an_address_survives_being_a_path(typed, meant):
    assert address_of(typed) == address_of(Path(typed)) == meant


def test_an_empty_machine_fetches_one_checkpoint_and_keeps_the_best(
    train, address, run_dir, new_machine, tmp_path
):
    train("--steps=5", *ERRORS, run_dir=address)
    assert saved_steps(run_dir) == [2, 4, 5]
    new_machine()
    assert f"{address} (resuming from step 5)" in train("--steps=6", run_dir=address)
    assert saved_steps(run_dir) == [2, 5, 6]
    assert not list(tmp_path.glob("cache/**/step-00000002/*.safetensors"))
    assert (status_of(run_dir)["state"], status_of(run_dir)["saved_step"]) == ("finished", 6)
    assert_each_step_logged_once(run_dir)
    assert api.find_model(address, "best").read("head")
    train("--steps=6", *ERRORS, run_dir=tmp_path / "calm")
    assert_identical(run_dir, tmp_path / "calm")


def test_going_back_sets_aside_in_the_bucket_too(train, address, run_dir, new_machine):
    train("--save-every=2", run_dir=address)
    later = (checkpoint(run_dir) / "head.safetensors").read_bytes()
    new_machine()
    train("--checkpoint=4", "--steps=6", "--set=lr=0.5", run_dir=address)
    new_machine()
    assert "resuming from step 6" in train("--steps=7", run_dir=address)
    assert saved_steps(run_dir) == [2, 4, 6, 7]
    assert (
        run_dir / "checkpoints/set-aside-1/step-00000008/head.safetensors"
    ).read_bytes() == later
    assert_each_step_logged_once(run_dir)


def test_damage_falls_back_in_the_bucket_and_is_mended_on_the_disk(
    train, address, run_dir, new_machine, tmp_path
):
    train("--steps=4", "--save-every=2", run_dir=address)
    flip_bit(next(tmp_path.glob("cache/runs/**/step-00000004/head.safetensors")))
    assert "resuming from step 4" in train("--steps=6", run_dir=address)
    flip_bit(checkpoint(run_dir) / "head.safetensors")
    new_machine()
    assert "resuming from step 4" in train("--steps=8", run_dir=address)


def test_what_could_not_be_uploaded_is_sent_by_the_same_command(
    train, address, run_dir, new_machine, monkeypatch
):
    def refuse(*_):
        raise ConnectionError("away")

    train("--steps=2", run_dir=address)
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "upload", refuse)
        output = train("--steps=4", "--set=disk_patience=0", run_dir=address, status=1)
    assert "lacks its last steps: away" in output
    assert saved_steps(run_dir) == [2]
    assert "Already finished at step 4" in train("--steps=4", run_dir=address)
    assert (saved_steps(run_dir), status_of(run_dir)["state"]) == ([2, 4], "finished")


def test_a_local_folder_never_overrules_what_happened_in_the_bucket(
    train, address, run_dir, new_machine, tmp_path, monkeypatch
):
    train("--steps=6", "--save-every=2", run_dir=address)
    with monkeypatch.context() as patch:
        patch.setenv("ANYRANK_CACHE", str(tmp_path / "elsewhere"))
        train("--checkpoint=2", "--steps=3", run_dir=address)
    assert "resuming from step 3" in train("--steps=4", run_dir=address)
    assert_each_step_logged_once(run_dir)
    shutil.rmtree(run_dir)
    assert "(new)" in train("--seed=1", run_dir=address)


LATE = """
import sys
from tests.support.scripts import X, fit, start, tracked
with start(sys.argv[1], 2) as run:
    model, optimizer = tracked(run)
    (still_open := open(run.folder / "open.csv", "a")).write("1,2")
    for step in run.steps(X):
        fit(step, model)
        optimizer.step()
(run.folder / "late.txt").write_text("after the run")
"""


@pytest.mark.ranks
def test_files_that_are_open_or_written_after_closing_arrive(address, run_dir, processes, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    processes.start(PYTHON, tmp_path / "late.py", address).finish(0)
    assert [(run_dir / n).read_text() for n in ("open.csv", "late.txt")] == ["1,2", "after the run"]


def test_frozen_weights_and_a_scripts_late_files_are_uploaded(address, run_dir, new_machine):
    def train(steps):
        with scripts.start(address, steps) as run:
            base, model = torch.nn.Linear(200, 200).requires_grad_(False), scripts.network()
            run.track(base=base, model=model, adam=(adam := torch.optim.Adam(model.parameters())))
            for step in run.steps(scripts.X):
                scripts.fit(step, model)
                adam.step()
            with (run.folder / "result.txt").open("a") as file:
                file.write(str(steps))
        return base.weight

    train(2)
    new_machine()
    weight = train(3)
    assert len(list(run_dir.glob("frozen/*"))) == 1
    assert (run_dir / "result.txt").read_text() == "23"
    assert api.find_model(address).read("base")["weight"].equal(weight)


def files_in(folder):
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    ours = re.compile(r"\.lease|\.uploaded|logs/|status|checkpoints/step-\d{8}/(?!own)")
    return {name: (folder / name).read_bytes() for name in names if not ours.match(name)}


def test_the_bucket_equals_the_folder_on_every_machine(address, run_dir, new_machine):
    names = ["samples/final.txt", "export/frozen/a.bin", "frozen/b.safetensors", ".hydra/c.yaml"]
    names += ["checkpoints/step-10/d.bin", "checkpoints/step-00000002/own.txt"]

    def train(steps):
        with scripts.start(address, steps) as run:
            model, optimizer = scripts.tracked(run)
            for step in run.steps(scripts.X):
                scripts.fit(step, model)
                optimizer.step()
            for file in (run.folder / name for name in [*names, f"only-{steps}"]):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(str(steps))
            with (run.folder / "samples/appended.txt").open("a") as file:
                file.write(str(steps))
            (run.folder / f"only-{steps - 1}").unlink(missing_ok=True)
        assert files_in(run_dir) == files_in(run.folder)

    train(2)
    new_machine()
    train(3)
    train(4)
    assert {(run_dir / name).read_text() for name in names} == {"4"}
    assert (run_dir / "samples/appended.txt").read_text() == "234"
    assert [file.name for file in run_dir.glob("only-*")] == ["only-4"]


def test_a_restart_does_not_upload_again_what_has_not_changed(
    address, run_dir, new_machine, monkeypatch
):
    def each(step, _):
        if step.index == 0:
            next(Path("cache/runs").glob("*/run/samples")).joinpath("old.txt").write_text("a")

    monkeypatch.setattr(stamps, "_TICK_SECONDS", -1)
    scripts.loop(address, 2, each=each)
    before = (run_dir / "samples/old.txt").stat().st_ino
    scripts.loop(address, 3)
    assert (run_dir / "samples/old.txt").stat().st_ino == before


@pytest.mark.parametrize(
    ("interval", "held"), [(300, [[1], [1], [3], [3]]), (0, [[1], [2], [3], [3, 4]])]
)
def test_interim_checkpoints_go_up_seldom_but_an_attempts_last_always(
    interval, held, address, run_dir, new_machine, monkeypatch
):
    found = []

    def each(step, _):
        if step.index:
            local = next(Path("cache/runs").glob("*/run"))
            before = [3] * (step.index == 4)
            wait_for(lambda: saved_steps(local) == [*before, step.index])
            # The second round to end from now on has seen that, and a round ends with the status.
            for _ in range(2):
                (run_dir / "status.json").unlink(missing_ok=True)
                wait_for((run_dir / "status.json").exists)
            found.append(saved_steps(run_dir))

    monkeypatch.setattr(Checkpointer, "clocks", lambda _: [False, True, False])
    monkeypatch.setattr(uploader, "_RECORDS_SECONDS", 0)
    monkeypatch.setattr(uploader, "_INTERIM_SECONDS", interval)
    scripts.loop(address, 5, each=each, save_every=3)
    assert found == held
    assert saved_steps(run_dir) == [3, 5]


def test_an_interim_checkpoint_goes_up_when_the_attempt_fails(
    train, address, run_dir, new_machine, monkeypatch
):
    monkeypatch.setattr(Checkpointer, "clocks", lambda _: [False, True, False])
    monkeypatch.setattr(uploader.Uploader, "_can_wait", lambda *_: True)
    train("--set=fault=raises", "--set=fault_rank=0", run_dir=address, status=1)
    assert saved_steps(run_dir) == [2]
    assert '"interim": true' in (checkpoint(run_dir) / "manifest.json").read_text()


def test_a_bucket_that_is_away_after_the_loop_fails_the_script(
    address, run_dir, new_machine, monkeypatch, ends
):
    def refuse(*_):
        raise ConnectionError("away")

    def train(is_away):
        with monkeypatch.context() as patch, scripts.start(address, disk_patience=0) as run:
            model, optimizer = scripts.tracked(run)
            for step in run.steps(scripts.X):
                scripts.fit(step, model)
                optimizer.step()
            if is_away:
                (run.folder / "model.pt").write_text("weights")
                patch.setattr(Bucket, "write", refuse)

    assert "lacks its last files: away" in ends(1, lambda: train(is_away=True))
    assert not (run_dir / "model.pt").exists()
    train(is_away=False)
    assert (run_dir / "model.pt").read_text() == "weights"


def test_a_trainer_whose_last_status_does_not_arrive_fails(
    train, address, new_machine, monkeypatch
):
    write = Bucket.write

    def refuse_the_end(bucket, name, content):
        if b'"state": "finished"' in content:
            raise ConnectionError("away")
        write(bucket, name, content)

    monkeypatch.setattr(Bucket, "write", refuse_the_end)
    assert "lacks its last" in train("--set=disk_patience=0", run_dir=address, status=1)


def test_commands_read_such_a_run(train, address, run_dir, new_machine, tmp_path):
    train("--preset=smoke", "--steps=2", trainer=BigGAN, run_dir=address)
    new_machine()
    assert '"saved_steps": [2]' in train("--dry-run", trainer=BigGAN, run_dir=address)
    for place in (address, f"file://{tmp_path}"):
        assert f"{address}: finished" in anyrank("status", place).output
    anyrank("report", address)
    assert "data:image/png" in Path("report.html").read_text()
    anyrank("sample", address, "--count=2", "--out=out")
    assert len(list(Path("out").rglob("*.png"))) >= 2
    anyrank("export", address, "--out=model")
    assert api.find_model(f"file://{tmp_path}/model").step == 2
    for number, source in enumerate((address, f"{address}/checkpoints/step-00000002")):
        flags = ["--preset=smoke", "--steps=1", "--init-from", source]
        assert "Took " in train(*flags, trainer=BigGAN, run_dir=f"tuned-{number}")
    train("--steps=2", f"--init-from={source}/", trainer=BigGAN, run_dir="tuned-1")
    assert not Path("file:").exists()


def test_only_runs_and_shards_can_be_at_an_address(train, address, run_dir, new_machine):
    train("--preset=smoke", "--steps=1", trainer=BigGAN, run_dir=address)
    said = [
        *(anyrank(c, address, f"--out={address}/x", status=2).output for c in ("report", "export")),
        *(
            anyrank("sample", address, f"--{o}={address}/x", status=2).output
            for o in ("out", "grid")
        ),
        train(f"--config={address}/x", run_dir="other", status=2),
    ]
    assert all("only a run, or data in shards, can be at an address" in m for m in said)
    for name, remedy in (("biggan", "copied to a local path"), ("audio2motion", "a local folder")):
        flags = ["--preset=smoke", f"--data={address}/x.zip"]
        assert remedy in train(*flags, trainer=trainer_class(name), run_dir="other", status=2)
    assert not Path("file:").exists()
    Path(address).mkdir(parents=True)
    assert f"{address}: finished" in anyrank("status", address).output


def test_a_report_forgets_the_previews_of_a_deleted_run(train, address, run_dir, new_machine):
    for steps in (1, 2):
        shutil.rmtree(run_dir, ignore_errors=True)
        train("--preset=smoke", "--steps", steps, trainer=BigGAN, run_dir=address)
        anyrank("report", address)
    assert re.findall(r"<figcaption>.*(Real|step \d)", Path("report.html").read_text()) == [
        "Real",
        "step 2",
    ]


def test_a_folder_has_one_lease_under_either_name(train, address, run_dir, new_machine):
    train("--steps=1")
    lease = Lease(RunFolder(run_dir).claims, JobId.of_this_process())
    try:
        assert "in use" in train(run_dir=address, status=2)
    finally:
        lease.release()


def test_what_is_no_run_is_refused(train, address, run_dir, new_machine):
    assert "Cannot open nosuch://b/run" in train(run_dir="nosuch://b/run", status=2)
    for nowhere in ("s3://", "memory://run"):
        assert "Nothing can be kept" in train(run_dir=nowhere, status=2)
    assert "is not a run" in anyrank("status", address, status=2).output
    assert "There is nothing at" in anyrank("sample", address, status=2).output
    run_dir.mkdir()
    (run_dir / "config.yaml").write_text("mine")
    assert "would overwrite its config.yaml" in train(run_dir=address, status=2)
