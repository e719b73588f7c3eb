"""Somebody's own `common`, `launch` or `trainers`, which hides ours."""

import pytest

from tests.support.commands import anyrank
from tests.support.processes import PYTHON


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        ("common", ["run", "biggan"]),
        ("trainers", ["run", "biggan"]),
        ("launch", ["submit", "--dry-run"]),
    ],
)
def test_commands_notice_a_package_that_hides_ours(hidden, words, own_folder):
    (own_folder / hidden).mkdir()
    anyrank("submit", "--dry-run")
    (own_folder / hidden / "__init__.py").touch()
    assert f"hides anyrank's own package `{hidden}`" in anyrank(*words, status=2).output


def test_so_do_a_trainer_and_the_api(processes, tmp_path):
    (tmp_path / "common.py").touch()
    for words, status in (
        (["-m", "trainers.biggan"], 2),
        (["-m", "anyrank", "status"], 2),
        (["-c", "from anyrank import bootstrap"], 1),
    ):
        assert "common.py hides anyrank's" in processes.start(PYTHON, *words, afresh=True).finish(
            status
        )
