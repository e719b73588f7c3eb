"""Sharded runs, each against an unsharded one on one process."""

import json
import re
import socket

import pytest
import torch
import torch.distributed.checkpoint as dcp

import anyrank as api
from tests.support.commands import anyrank
from tests.support.processes import ANYRANK, Processes
from tests.support.runs import checkpoint, flip_bit, lines_of, losses_of, saved_steps, status_of
from tests.support.sharding import SCRIPT, Launcher, assert_same, flow_matching_through_it_all
from tests.support.watched import Ledger

pytestmark = pytest.mark.ranks
sharing_a_reference = pytest.mark.xdist_group("sharding")


@pytest.fixture
def launch(processes):
    return Launcher(processes)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with Processes(folder := tmp_path_factory.mktemp("unsharded")) as processes:
        Launcher(processes)(1, folder / "run", "--save-every=1", "--set=keep_checkpoints=9")
    return folder / "run"


@pytest.mark.long
def test_flow_matching_has_the_bits_of_an_undisturbed_run(launch, tmp_path):
    flow_matching_through_it_all(launch, tmp_path)


@sharing_a_reference
@pytest.mark.long
def test_a_run_moves_between_sharded_and_unsharded(launch, reference, run_dir, tmp_path):
    launch(1, run_dir, "--steps=1")
    launch(3, run_dir, "--steps=4")
    frozen = {file.name: file.stat().st_mtime_ns for file in run_dir.glob("frozen/*")}
    launch(4, run_dir, "--steps=5", "--set=shard_group=2", "--set=spot_check_every=1")
    assert frozen == {file.name: file.stat().st_mtime_ns for file in run_dir.glob("frozen/*")}
    assert status_of(run_dir)["checked_step"] == 5 and not status_of(run_dir)["omissions"]
    (run_dir / "preview-end.txt").unlink()

    anyrank("export", run_dir, "--out", tmp_path / "export")
    expected, key = api.find_model(reference, "5").read("model"), "blocks.1.out.weight"
    exported = api.find_model(tmp_path / "export").read("model")
    assert exported.keys() == expected.keys()
    assert all(torch.equal(exported[name], tensor) for name, tensor in expected.items())
    # torch's own reader takes the slices too.
    (slices := tmp_path / "slices").mkdir()
    for file in checkpoint(run_dir).glob("shard-*"):
        (slices / file.name).symlink_to(file)
    read = {f"model.{key}": torch.zeros_like(expected[key])}
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(slices), no_dist=True)
    assert torch.equal(read[f"model.{key}"], expected[key])

    flip_bit(max(checkpoint(run_dir).glob("shard-*")))
    assert "is damaged" in launch(1, run_dir, "--steps=6")
    assert_same(run_dir, reference)


@pytest.mark.parametrize(
    ("ranks", "flags", "own"),
    [
        (3, ["--set=precision=bf16", "--batch=8"], ["--twist=twice"]),
        (2, ["--set=precision=bf16", "--set=save_frozen=false"], ["--checkpoints=reentrant"]),
        (2, ["--set=precision=fp16", "--set=skip_steps=2"], ["--checkpoints=plain"]),
    ],
    ids=["an idle rank and two backward passes", "reentrant checkpoints", "fp16"],
)
@pytest.mark.long
def test_other_ways_to_train_keep_their_bits(ranks, flags, own, launch, run_dir, tmp_path):
    launch(ranks, run_dir, *flags, "--steps=4", own=own)
    launch(1, tmp_path / "calm", *flags, "--steps=4", own=own)
    assert_same(run_dir, tmp_path / "calm")


@sharing_a_reference
def test_without_deterministic_only_the_rounding_differs(launch, reference, run_dir, tmp_path):
    launch(3, run_dir, "--no-deterministic", "--steps=2")
    for ours, theirs in zip(losses_of(run_dir), losses_of(reference)[:2], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)
    for ranks in (1, 2):
        launch(ranks, tmp_path / f"tuned-{ranks}", f"--init-from={run_dir}", "--steps=2")
    assert_same(tmp_path / "tuned-2", tmp_path / "tuned-1")


@sharing_a_reference
@pytest.mark.long
def test_a_whole_group_takes_over_wherever_a_rank_dies(launch, reference, run_dir):
    deaths = [[[n % 4, 0, 9 + 67 * n]] for n in range(3)]
    output = launch(4, run_dir, "--set=shard_group=2", restarts=3, SABOTAGE=deaths)
    assert output.count("Failed: ") == output.count("and saved it.") == 3
    assert Ledger(f"{run_dir}.ledger").steps_computed_again() == 0
    assert_same(run_dir, reference)


@sharing_a_reference
@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 1])
def test_survivors_agree_on_what_is_frozen(rank, launch, reference, run_dir):
    flags, deaths = ["--set=shard_group=2"], [[[2, 0, 143]]]
    output = launch(4, run_dir, *flags, status=1, SABOTAGE=deaths, THAWED=rank)
    assert "and saved it." in output
    launch(1, run_dir)
    assert Ledger(f"{run_dir}.ledger").steps_computed_again() == 0
    assert_same(run_dir, reference)


@sharing_a_reference
def test_a_faulty_rank_is_found_and_its_step_replayed(launch, processes, reference, run_dir):
    flags = ["--set=shard_group=2", "--set=spot_check_every=2"]
    output = launch(4, run_dir, *flags, own=["--twist=miscomputes"], status=1)
    assert re.search("Rank 1 on .* is faulty", output) and saved_steps(run_dir) == [2, 4]
    words = ["replay", run_dir, "--step=4", "--nproc=2", "--script", SCRIPT, "--", "--shard"]
    assert "The result equals what" in processes.start(*ANYRANK, *words).finish(0)
    assert "faulty, and a rank is on it" in launch(2, run_dir, status=1)
    launch(1, run_dir, f"--set=repaired={socket.gethostname()}")
    assert_same(run_dir, reference)


def test_a_full_disk_on_one_rank_costs_only_that_save(launch, run_dir):
    output = launch(2, run_dir, "--steps=3", "--save-every=3", SAVE_FAULT=[1, [1, 2], "full"])
    assert "No space left" in output and saved_steps(run_dir)[-1] == 3
    assert not list(run_dir.glob("checkpoints/.partial*"))


@pytest.mark.parametrize(
    ("twist", "message"),
    [
        ("adafactor", "Refused: optimizer is Adafactor, which needs whole matrices"),
        ("penalty", "Refused: A second derivative (create_graph=True) goes through blocks.0"),
    ],
)
def test_what_cannot_work_is_refused_by_name(twist, message, launch, run_dir):
    assert launch(2, run_dir, own=[f"--twist={twist}"], status=1).count(message) == 1
    assert not saved_steps(run_dir)


@pytest.mark.parametrize(
    ("twist", "message"),
    [("torchs-clip", "use step.clip_grad_norm()"), ("swaps", "have been changed on only some")],
)
def test_what_would_be_silently_wrong_is_warned_of(twist, message, launch, run_dir):
    launch(2, run_dir, "--steps=3", own=[f"--twist={twist}"])
    assert message in json.dumps(status_of(run_dir)["omissions"])
    assert len(lines_of(run_dir)) == 3


def test_a_scripts_own_use_of_slices_is_right_or_refused(launch, run_dir):
    script = SCRIPT.with_name("sharded_uses.py")
    for steps in (1, 2):
        output = launch(3, run_dir, f"--steps={steps}", script=script)
        assert output.count("All as unsharded.") == 1
    assert "Something sums over sharded tensors" in output


def test_a_sharded_trainer_is_verified(processes):
    job = processes.start(*ANYRANK, "verify", "tests.support.sharded_trainer", "--steps=4")
    assert job.finish(0).count("identical") == 3
