import errno
import json
import shutil

import pytest
import torch
import yaml

from common.runs import tensor_files
from tests.support.runs import (
    assert_each_step_logged_once,
    assert_identical,
    checkpoint,
    flip_bit,
    lines_of,
    losses_of,
    saved_steps,
    status_of,
)
from tests.support.toy import Toy
from trainers.biggan.trainer import BigGAN


@pytest.fixture
def straight(train, tmp_path):
    train(run_dir=tmp_path / "straight")
    return tmp_path / "straight"


def test_one_process_resumes_exactly(train, run_dir, straight):
    train("--steps", 4)
    assert "resuming from step 4" in train("--steps", 8)
    assert_identical(run_dir, straight)
    assert losses_of(run_dir) == losses_of(straight)
    status = status_of(run_dir)
    assert (status["state"], status["step"], status["attempt"]) == ("finished", 8, 2)


def test_a_finished_run_is_left_alone(train, run_dir, straight):
    train()
    assert "Already finished at step 8" in train("--steps", 3)
    assert_identical(run_dir, straight)
    assert_each_step_logged_once(run_dir)


def test_a_bounded_number_of_checkpoints_is_kept_and_the_last_step_is_one(train, run_dir):
    train("--steps", 11, "--save-every", 2, "--set", "keep_checkpoints=3")
    assert saved_steps(run_dir) == [8, 10, 11]
    assert {path.suffix for path in checkpoint(run_dir).iterdir()} == {".safetensors", ".json"}


def test_the_clock_saves_too(train, run_dir):
    train("--steps", 3, "--set", "save_minutes=1e-9")
    assert saved_steps(run_dir) == [1, 2, 3]


def test_budgets_and_intervals_in_epochs_and_kimg(train, run_dir):
    train("--steps", "2 epochs", "--save-every", "0.04 kimg")
    assert saved_steps(run_dir) == [4, 7, 9]


def truncate(folder):
    (folder / "body.safetensors").write_bytes((folder / "body.safetensors").read_bytes()[:100])


def edit_manifest(folder, old='"lr": 0.01', new='"lr": 0.03'):
    text = (folder / "manifest.json").read_text()
    assert old in text
    (folder / "manifest.json").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        truncate,
        edit_manifest,
        lambda folder: flip_bit(folder / "head.safetensors"),
        lambda folder: (folder / "memory.safetensors").unlink(),
        lambda folder: (folder / "manifest.json").write_text(""),
    ],
)
def test_resume_falls_back_past_damage(train, run_dir, straight, damage):
    train("--steps", 6, "--save-every", 3)
    damage(checkpoint(run_dir))
    assert "is damaged" in train("--checkpoint", 6, status=2)
    output = train("--steps", 8)
    assert "step-00000006 is damaged" in output
    assert "resuming from step 3" in output
    assert_identical(run_dir, straight)
    assert_each_step_logged_once(run_dir)


def test_with_no_whole_checkpoint_nothing_restarts_silently(train, run_dir):
    train()
    truncate(checkpoint(run_dir))
    before = status_of(run_dir)
    assert "No checkpoint is whole" in train(status=2)
    assert status_of(run_dir) == before
    assert saved_steps(run_dir) == [8]


def test_what_a_kill_during_a_save_leaves_is_cleared(train, run_dir, straight):
    train("--steps", 4)
    (run_dir / "checkpoints/.partial-0123/contents").mkdir(parents=True)
    with (run_dir / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5}\n{"step": 6, "ki')
    assert "A save was interrupted" in train("--steps", 8)
    assert not list(run_dir.rglob(".partial*"))
    assert losses_of(run_dir) == losses_of(straight)


def test_a_newer_format_is_refused_not_skipped(train, run_dir):
    train("--save-every", 4)
    edit_manifest(checkpoint(run_dir), '"format_version": 2', '"format_version": 4')
    assert "Upgrade anyrank" in train("--steps", 9, status=2)
    assert "resuming from step 4" in train("--checkpoint", 4)


def test_going_back_deletes_nothing(train, run_dir):
    train("--save-every", 2)
    train("--checkpoint", 2, "--steps", 5, "--set", "lr=0.1")
    assert saved_steps(run_dir) == [2, 4, 5]
    aside = run_dir / "checkpoints/set-aside-1"
    assert sorted(path.name[-1] for path in aside.glob("step-*")) == ["4", "6", "8"]
    assert len(lines_of(aside)) == 8
    assert_each_step_logged_once(run_dir)


def test_a_requeued_job_does_not_go_back_a_second_time(train, monkeypatch):
    train("--steps", 4, "--save-every", 2)
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    assert "resuming from step 2" in train("--checkpoint", 2, "--steps", 6)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "resuming from step 6" in train("--checkpoint", 2, "--steps", 8)


def test_settings_come_from_the_checkpoint_and_changes_are_recorded(train, run_dir):
    train("--steps", 2, "--batch", 6, "--seed", 4)
    output = train("--steps", 4, "--set", "lr=0.5", "--micro-batch", 3)
    assert "lr: 0.01 -> 0.5" in output
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    assert (config["seed"], config["batch"], config["lr"]) == (4, 6, 0.5)
    assert lines_of(run_dir, "attempts.jsonl")[-1]["changes"]["micro_batch"] == [2, 3]


def test_a_changed_learning_rate_takes_effect(train, run_dir):
    train("--steps", 2)
    train("--steps", 4, "--set", "lr=0")
    assert (
        len({(checkpoint(run_dir, step) / "head.safetensors").read_bytes() for step in (2, 4)}) == 1
    )


def test_conflicts_are_refused_with_both_values(train, run_dir):
    train("--preset", "smoke", "--steps", 1, "--set", "generator.latent=20", trainer=BigGAN)
    output = train("--set", "generator.width=8", "--seed", 1, trainer=BigGAN, status=2)
    assert "generator.width: 4 in the checkpoint, 8 now" in output
    assert "seed: 0 in the checkpoint, 1 now" in output
    assert "generator.width" in train("--preset", "bench", trainer=BigGAN, status=2)
    assert "is a run of biggan, not of toy" in train(status=2)
    assert "resuming" in train("--preset", "smoke", "--steps", 2, trainer=BigGAN)


def test_a_trainer_whose_code_no_longer_fits_is_refused(train):
    class Wider(Toy):
        def state(self):
            return super().state() | {"memory": torch.nn.Linear(1, 1)}

    train("--steps", 1)
    assert "memory.codes is [3, 4] there and absent here" in train(trainer=Wider, status=2)


def test_a_folder_of_other_things_is_not_overwritten(train, run_dir):
    run_dir.mkdir()
    (run_dir / "config.yaml").write_text("mine")
    assert "is not a run" in train(status=2)
    assert [path.read_text() for path in run_dir.iterdir()] == ["mine"]


def test_a_run_can_be_moved(train, run_dir, tmp_path, straight):
    train("--steps", 4, run_dir=tmp_path / "before")
    shutil.move(tmp_path / "before", run_dir)
    train("--steps", 8)
    assert_identical(run_dir, straight)


@pytest.fixture
def fill_disk(monkeypatch):
    """Makes the saves with these numbers, counted from 1, run out of space part of the way."""

    def fill(numbers):
        real, started = tensor_files.save_file, []

        def save_file(tensors, path):
            if path.stem == "body":
                started.append(path)
            if path.stem == "memory" and len(started) in numbers:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(tensors, path)

        monkeypatch.setattr(tensor_files, "save_file", save_file)

    return fill


def test_training_goes_on_while_the_disk_is_full(train, run_dir, straight, fill_disk):
    fill_disk({2, 4})
    output = train("--save-every", 2)
    assert "step 4: No space left on device. Step 2 is unharmed" in output
    assert "old checkpoints make room, from step 2 on" in output
    assert saved_steps(run_dir) == [6, 8]
    assert_identical(run_dir, straight)


def test_a_last_save_that_never_fits_is_a_failure(train, run_dir, fill_disk):
    fill_disk(range(2, 100))
    output = train(
        "--save-every", 4, "--set", "disk_patience=0", "--set", "keep_checkpoints=1", status=1
    )
    assert "Step 8 could not be saved" in output
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["step-00000004"]


def test_the_outcome_file_tells_this_attempts_end(train, run_dir, tmp_path, monkeypatch):
    outcome = tmp_path / "outcome.json"
    monkeypatch.setenv("ANYRANK_OUTCOME_FILE", str(outcome))
    for flags, status, state in [
        (["--steps", 2], 0, "finished"),
        (["--seed", 1], 2, "refused"),
        (["--unknown"], 2, "refused"),
        (["--steps", 4, "--set", "fault=raises", "--set", "fault_rank=0"], 1, "failed"),
    ]:
        train(*flags, status=status)
        assert json.loads(outcome.read_text())["state"] == state
        assert status_of(run_dir)["state"] == ("failed" if status == 1 else "finished")


def test_running_out_of_memory_suggests_a_micro_batch(train):
    output = train(
        "--micro-batch", 6, "--set", "fault=runs-out-of-memory", "--set", "fault_rank=0", status=1
    )
    assert "ran out of memory at step 3" in output
    assert "--micro-batch 3" in output
    assert "batch norm sees fewer samples" in output
    assert "Traceback" not in output
