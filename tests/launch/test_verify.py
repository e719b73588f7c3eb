import pytest

from common.runs.folder import RunFolder
from launch.commands.verify.causes import likely_cause
from launch.commands.verify.comparing import first_difference
from tests.support.commands import anyrank
from tests.support.faulty import write_trainer


@pytest.mark.parametrize(
    ("fault", "repeats_itself", "after_restart", "cause"),
    [
        (None, False, False, "random without a seed"),
        (None, True, True, "some state is not saved"),
        ("seeds", True, False, "asks for its rank or the number of processes, at "),
        (None, True, False, "something depends on the rank"),
    ],
)
def test_a_likely_cause_is_named(fault, repeats_itself, after_restart, cause, tmp_path):
    write_trainer(tmp_path, fault)
    source = str(tmp_path / "mine.py")
    assert cause in likely_cause(source, repeats_itself=repeats_itself, after_restart=after_restart)


def test_the_first_difference_is_found(train, tmp_path):
    flags = ["--save-every", 1, "--set", "keep_checkpoints=9"]
    for name in "ab":
        train(*flags, "--steps", 3, run_dir=tmp_path / name)
    runs = RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b")
    assert first_difference(*runs) is None
    train("--steps", 6, run_dir=tmp_path / "a")
    train("--steps", 6, "--set", "lr=0.5", run_dir=tmp_path / "b")
    difference = first_difference(*runs)
    assert (difference.step, next(iter(difference.tensors))) == (4, "body.first.bias")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nobody"], "There is no trainer 'nobody'"),
        (["mine", "--batch", 16], "a single micro-batch"),
        (["mine.py", "--run-dir", "x"], "makes its own runs"),
        (["mine", "--set", "wdth=1"], "Did you mean width?"),
        (["json.tool"], "has no trainer"),
    ],
)
def test_what_cannot_be_verified_is_refused(words, message, own_folder):
    write_trainer(own_folder)
    assert message in anyrank("verify", *words, status=2).output
