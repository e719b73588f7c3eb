"""A save reads no more in a long run than in a short one, and what it remembers stays right."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from common.checks import witness
from common.runs import lines
from common.runs.folder import RunFolder
from common.runs.remote.folder import RemoteFolder
from common.runs.remote.uploader import Uploader
from common.runs.scores import ScoreHistory
from tests.support.runs import checkpoint, saved_steps
from tests.support.scripts import X, fit, loop, start, tracked

FROZEN = ["a" * 64, "b" * 64]


@pytest.fixture
def counts(monkeypatch):
    """Files opened, names listed, files asked about and lines parsed, on any thread."""
    found = Counter()

    def count(owner, name, amount=lambda *arguments: 1):
        own = getattr(owner, name)

        def counting(*arguments, **options):
            found[name] += amount(*arguments)
            return own(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    def names_in(path=".", listdir=os.listdir):
        return len(listdir(path)) if os.path.isdir(path) else 0

    count(Path, "open")
    count(Path, "stat")
    count(os, "scandir", names_in)
    count(os, "listdir", names_in)
    count(lines, "_parsed")
    return found


def score(step, value, **method):
    return {"step": step, "scores": {"e": value}, "method": method}


def put(folder, step, frozen=FROZEN[0]):
    (path := folder.checkpoints.path(step)).mkdir(parents=True)
    (path / "state.json").write_text(json.dumps({"model": {"frozen_sha256": frozen}}))
    (path / "manifest.json").write_text(json.dumps({"step": step}))
    (folder.path / "frozen").mkdir(exist_ok=True)
    (folder.path / f"frozen/{frozen}.safetensors").touch()


def save(folder, step, keep, value=None, frozen=FROZEN[0]):
    """As the checkpoint writer does."""
    put(folder, step, frozen)
    folder.scores.append(score(step, step if value is None else value))
    folder.checkpoints.note_saved(step)
    folder.checkpoints.prune(keep)


def require_counted_folders(path):
    (path / "probe" / "inner").mkdir(parents=True)
    if (path / "probe").stat().st_nlink != 3:
        pytest.skip("this file system does not count a folder's folders")


def test_a_save_and_a_judgement_read_as_much_late_as_early(tmp_path, counts):
    def read_in_a_run_of(length):
        folder = RunFolder(tmp_path / str(length))
        for step in range(1, length):
            put(folder, step, FROZEN[step > 1])
            folder.scores.append(score(step, step))
        for step in (length, length + 1, length + 2):
            counts.clear()
            save(folder, step, length - 2, frozen=FROZEN[1])
            assert folder.scores.best().step == folder.scores.at(1).step == 1
            assert f"in {step - 1} evaluation" in folder.scores.reason_to_stop(1, False)
            found = dict(counts)
        assert saved_steps(folder.path) == [1, *range(5, length + 3)]
        return found

    require_counted_folders(tmp_path)
    assert read_in_a_run_of(200) == read_in_a_run_of(10)


def test_so_does_a_scripts_whole_step(run_dir, tmp_path, counts):
    require_counted_folders(tmp_path)
    by_step = []
    with start(run_dir, 26, keep_checkpoints=100, micro_batch=8) as run:
        model, optimizer = tracked(run)
        for step in run.steps(X):
            run._loop.checkpointer.writer.wait()
            by_step.append([counts.pop(name, 0) for name in ("scandir", "listdir", "_parsed")])
            fit(step, model)
            optimizer.step()
            run.evaluate(X[:2], lambda x: {"e": x[:, 0]}, best="e")
    assert by_step[-3:] == by_step[3:6]
    assert len(json.loads((run_dir / "witnesses.json").read_text())) == witness._STEPS_AT_HAND + 1


def test_a_resume_from_an_old_checkpoint_is_still_checked(run_dir, monkeypatch, capsys):
    monkeypatch.setattr(witness, "_STEPS_AT_HAND", 1)
    loop(run_dir, 6, save_every=1, keep_checkpoints=9)
    assert (checkpoint(run_dir, 2) / "witnesses.json").exists()
    monkeypatch.setenv("ANYRANK_FLAGS", "--checkpoint 2")
    loop(run_dir, 6, save_every=1, keep_checkpoints=9)
    assert "The resume is checked: step 3" in "".join(capsys.readouterr())
    assert saved_steps(run_dir) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("deleted", "restored", "left"),
    [([5], [], [1, 4, 6, 7]), ([1], [], [4, 5, 6, 7]), ([1], [2], [2, 5, 6, 7])],
    ids=["a recent one", "the best", "one for another"],
)
def test_pruning_notices_what_is_done_by_hand(deleted, restored, left, run_dir):
    folder = RunFolder(run_dir)
    for step in range(1, 7):
        save(folder, step, 3)
    for step in deleted:
        shutil.rmtree(checkpoint(run_dir, step))
    for step in restored:
        put(folder, step)
    save(folder, 7, 3)
    assert saved_steps(run_dir) == left


def test_frozen_weights_stay_for_as_long_as_any_checkpoint_needs_them(run_dir):
    folder = RunFolder(run_dir)
    for step in range(1, 5):
        save(folder, step, 9, frozen=FROZEN[step > 2])
    for step, left in ((2, FROZEN), (1, FROZEN[1:])):
        shutil.rmtree(checkpoint(run_dir, step))
        folder.checkpoints.prune(9)
        assert sorted(file.stem for file in run_dir.glob("frozen/*")) == left


def test_a_successor_goes_on_from_what_the_last_writer_left(run_dir):
    first, successor = RunFolder(run_dir), RunFolder(run_dir)
    save(first, 1, 2)
    successor.checkpoints.prune(2)
    for step in (2, 3, 4):
        save(first, step, 2, value=0 if step == 2 else None)
    put(first, 5)
    successor.scores.remember(score(5, 5))
    successor.scores.catch_up()
    save(successor, 6, 2)
    assert saved_steps(run_dir) == [2, 5, 6]
    assert json.loads((checkpoint(run_dir, 5) / "scores.jsonl").read_text()) == score(5, 5)


@pytest.mark.parametrize("seed", range(3))
def test_a_history_that_is_followed_says_what_a_fresh_one_does(seed, run_dir):
    chance, folder, step = random.Random(seed), RunFolder(run_dir), 1
    save(folder, step, 3)
    followed = [folder.scores, ScoreHistory(run_dir)]
    for _ in range(60):
        match chance.choice(["save"] * 6 + ["back", "again", "lost", "deleted", "damaged"]):
            case "save":
                save(folder, step := step + 1, 3, chance.choice([None, 1, 2, 3, chance.random()]))
            case "back":
                folder.checkpoints.set_aside_after(step := max(1, step - 2))
                folder.scores.truncate(step)
            case "again":
                folder.scores.append(score(step, chance.random(), count=chance.randrange(2)))
            case "lost":
                folder.scores.path.unlink(missing_ok=True)
            case "deleted":
                for path in sorted(run_dir.glob("checkpoints/step-*"))[:1]:
                    shutil.rmtree(path)
            case "damaged":
                with folder.scores.path.open("a") as file:
                    file.write("{nonsense\n")
        saved = saved_steps(run_dir)
        said = [
            (h.best(), h.best_steps(saved), h.at(step), h.reason_to_stop(2, True))
            for h in (*followed, ScoreHistory(run_dir))
        ]
        assert said[0] == said[1] == said[2]


@pytest.mark.parametrize("width", [1, 3000])
def test_the_last_lines_are_read_from_the_end(width, tmp_path, monkeypatch):
    file = lines.JsonLines(tmp_path / "lines")
    assert file.last() == []
    for step in range(5):
        file.append({"step": step, "text": "x" * width})
    with file.path.open("a") as torn:
        torn.write('{"step": 5}')
    whole = file.read()
    monkeypatch.delattr(lines.JsonLines, "_lines")
    assert [file.last(count) for count in (1, 3, 9)] == [whole[-1:], whole[-3:], whole]


def test_the_uploader_opens_as_many_files_late_as_early(tmp_path, counts):
    class Held:
        check = staticmethod(lambda: None)

    def opened_in_a_run_of(length):
        folder = RemoteFolder(f"file://{tmp_path}/{length}", to_train=True)
        uploader = Uploader(folder, Held)
        for step in range(1, length):
            put(folder, step)
        uploader.flush(0)
        put(folder, length)
        counts.clear()
        uploader._next_walk = float("inf")
        assert not uploader._try(may_put_off=True)
        found = counts["open"], counts["stat"]
        assert saved_steps(tmp_path / str(length)) == list(range(1, length + 1))
        return found

    assert opened_in_a_run_of(30) == opened_in_a_run_of(3)
