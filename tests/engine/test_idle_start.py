"""A start that takes no step."""

import pytest
import torch

from tests.support import scripts
from tests.support.runs import status_of

PATIENT = ["--set=scores={every: 1, patience: 1}", "--set=errors=[1,2,3,4,5,6,7,8]"]


def records_of(run):
    files = (file for file in run.rglob("*") if file.is_file())
    return {f: f.read_bytes() for f in files if not {"logs", ".lease"} & set(f.parts)}


@pytest.mark.parametrize("first", [[], PATIENT])
@pytest.mark.parametrize("again", [[], ["--steps=2"], ["--set=log_every=3"]])
def test_it_changes_no_record(first, again, train, run_dir):
    train(*first)
    before = records_of(run_dir)
    assert "Already finished" in train(*again)
    assert records_of(run_dir) == before


def test_nor_does_going_back_to_go_nowhere(train, run_dir):
    train("--save-every=2")
    before = records_of(run_dir)
    train("--checkpoint=4", "--steps=4")
    assert records_of(run_dir) == before


@pytest.mark.parametrize("first", [[], PATIENT])
@pytest.mark.parametrize("change", ["lr=0.5", "batch=6", "precision=bf16"])
def test_settings_that_it_would_ignore_are_refused(first, change, train, run_dir):
    train(*first)
    before = records_of(run_dir)
    assert f"\n  {change.partition('=')[0]}: " in train("--set", change, status=2)
    assert records_of(run_dir) == before


def test_so_is_a_rate_that_a_script_has_changed(run_dir, capsys):
    def with_rate(rate):
        return lambda model: {"optimizer": torch.optim.Adam(model.parameters(), rate)}

    scripts.loop(run_dir, build=with_rate(0.1))
    with pytest.raises(SystemExit, match="2"):
        scripts.loop(run_dir, build=with_rate(0.2))
    assert "0.1 in the run, 0.2 now" in "".join(capsys.readouterr())


def test_so_are_a_scripts_other_arguments(run_dir, capsys, monkeypatch):
    for words in (["--noise=0"], ["--local-rank=0", "--noise=0"]):
        monkeypatch.setattr("sys.argv", ["own.py", *words])
        scripts.loop(run_dir)
    monkeypatch.setattr("sys.argv", ["own.py", "--noise=5"])
    with pytest.raises(SystemExit, match="2"):
        scripts.loop(run_dir)
    assert "the script's arguments" in "".join(capsys.readouterr())
    assert "noise=" not in (run_dir / "attempts.jsonl").read_text()


def test_a_changed_rate_is_recorded_once_a_step_has_used_it(train, run_dir):
    train("--steps=2")
    train("--steps=4", "--set=lr=0.5", "--set=fault=raises", "--set=fault_rank=0", status=1)
    assert "lr: 0.01" in (run_dir / "config.yaml").read_text()
    train("--steps=4", "--set=lr=0.5")
    assert "lr: 0.5" in (run_dir / "config.yaml").read_text()


def test_a_run_that_was_killed_after_its_last_save_is_marked_as_finished(train, run_dir):
    train()
    file = run_dir / "status.json"
    file.write_text(file.read_text().replace("finished", "running"))
    train()
    assert status_of(run_dir)["state"] == "finished"
