import re
import signal
import sys
from unittest.mock import MagicMock

import pytest

from anyrank import Tracker
from launch.template import MyTrainer
from tests.support.runs import lines_of, status_of

calls = []


class Recording(Tracker):
    def __init__(self, run):
        calls.append(("start", run))

    def add_metrics(self, step, values):
        calls.append(("metrics", {"step": step, **values}))

    def close(self):
        calls.append(("close", None))


class Offline(Tracker):
    def add_metrics(self, step, values):
        raise ConnectionError("no route")


class LoggedOut(Tracker):
    def __init__(self, run):
        raise PermissionError("no key")


class Greedy(Tracker):
    def __init__(self, run):
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))


def tracked_by(*names):
    return ["--set", "trackers=" + ",".join(f"{__name__}:{name}" for name in names)]


def test_a_tracker_gets_every_line_under_one_id(train, run_dir):
    calls.clear()
    for steps in (2, 4):
        train("--steps", steps, *tracked_by("Recording"))
    assert [kind for kind, _ in calls] == ["start", "metrics", "metrics", "close"] * 2
    assert [value for kind, value in calls if kind == "metrics"] == lines_of(run_dir)
    first, second = (run for kind, run in calls if kind == "start")
    assert (first.id, first.step, second.step, second.settings["steps"]) == (second.id, 0, 2, 4)


def test_runs_that_start_in_one_second_differ_in_their_ids(train, tmp_path):
    calls.clear()
    for name in "abc":
        train("--steps", 1, *tracked_by("Recording"), run_dir=tmp_path / name)
    assert len({run.id for kind, run in calls if kind == "start"}) == 3


def test_a_checkpoint_never_chooses_what_is_imported(train):
    train("--steps", 2, *tracked_by("Recording"))
    calls.clear()
    assert "Changed     trackers" in train("--steps", 4)
    assert not calls


def test_a_broken_tracker_is_told_of_once_and_ends_nothing(train, run_dir):
    calls.clear()
    output = train(*tracked_by("LoggedOut", "Offline", "Recording"))
    assert output.count("no route") == output.count("no key") == 1
    assert (status_of(run_dir)["state"], len(calls)) == ("finished", 10)


@pytest.mark.parametrize("path", ["nowhere:Tracker", "json:loads", "json:Missing", "a/b.py"])
def test_what_is_no_tracker_is_refused(path, train):
    assert "module:Class" in train("--set", f"trackers={path}", status=2)


def test_the_examples_pass_on_metrics_and_previews(train, run_dir, monkeypatch):
    wandb, clearml = MagicMock(), MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "clearml", clearml)
    names = "examples.trackers:WeightsAndBiases,examples.trackers:ClearML"
    assert "Warning" not in train("--steps", 2, "--set", f"trackers={names}", trainer=MyTrainer)
    (line,), (preview,) = lines_of(run_dir), (run_dir / "samples").iterdir()
    wandb.init().log.assert_any_call(line)
    wandb.Image.assert_called_once_with(str(preview))
    wandb.init().finish.assert_called_once()
    logger = clearml.Task.init().get_logger()
    logger.report_scalar.assert_any_call("denoise", "loss", line["denoise/loss"], 2)
    logger.report_image.assert_called_once()


def test_clearml_continues_the_runs_task_wherever_the_run_has_moved(train, tmp_path, monkeypatch):
    names, clearml = ["another-1"], MagicMock()
    clearml.Task.query_tasks = lambda project_name, task_name: [
        f"id of {name}" for name in names if re.search(task_name, name)
    ]
    monkeypatch.setitem(sys.modules, "clearml", clearml)
    flags = ["--set", "trackers=examples.trackers:ClearML"]
    train("--steps=1", *flags, run_dir=tmp_path / "here")
    names.append(clearml.Task.init.call_args.kwargs["task_name"])
    train("--steps=2", *flags, run_dir=(tmp_path / "here").rename(tmp_path / "there"))
    first, second = (call.kwargs for call in clearml.Task.init.call_args_list)
    assert first["reuse_last_task_id"] is first["continue_last_task"] is False
    assert second["reuse_last_task_id"] == f"id of {names[1]}"
    assert repr(second["continue_last_task"]) == "0"


def test_a_tracker_cannot_take_over_the_signals(train):
    before = signal.getsignal(signal.SIGUSR1)
    train(*tracked_by("Greedy"))
    assert signal.getsignal(signal.SIGUSR1) == before
