"""Scripts with a run for each fold, and starts with other data."""

import os
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from common.distributed.signals import stop_request
from common.training.script import ScriptPlan
from tests.support.processes import ANYRANK
from tests.support.runs import assert_identical, saved_steps
from tests.support.scripts import X, fit, start, tracked


def train(run_dir, data, steps=4, stop_at=None):
    with start(run_dir, steps) as run:
        model, optimizer = tracked(run)
        taken = 0
        for step in run.steps(data):
            for x in step.micro_batches():
                step.backward(model(x[0] if isinstance(x, list) else x).square().mean())
            optimizer.step()
            taken += 1
            if taken == stop_at:
                signal.raise_signal(signal.SIGUSR1)
    return run.folder, taken


def fold(number):
    return [x for index, x in enumerate(X[:30]) if index % 3 != number]


@pytest.mark.parametrize("flags", ["", "--run-dir=out"])
def test_each_fold_has_a_folder_and_goes_on_in_it(flags, own_folder, monkeypatch, ends):
    def script(stop_in=None):
        monkeypatch.setattr(ScriptPlan, "_finished", Counter())
        monkeypatch.setattr(stop_request, "_reason", None)
        return [train(None, fold(n), stop_at=1 if n == stop_in else None) for n in range(3)]

    monkeypatch.setenv("ANYRANK_FLAGS", flags)
    ends(75, lambda: script(stop_in=1))
    folders, taken = zip(*script(), strict=True)
    assert taken == (0, 3, 4)
    assert [str(folder).removeprefix(str(folders[0])) for folder in folders] == [
        "",
        ".run-2",
        ".run-3",
    ]
    monkeypatch.delenv("ANYRANK_FLAGS")
    for number, folder in enumerate(folders):
        assert_identical(folder, train(f"alone-{number}", fold(number))[0])


def test_running_a_notebooks_cell_again_means_the_same_runs(own_folder, monkeypatch):
    shell = SimpleNamespace(execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    first = [train(None, fold(number))[0] for number in range(2)]
    shell.execution_count = 2
    assert [train(None, fold(number), 6) for number in range(2)] == [(f, 2) for f in first]


LONG = torch.randn(200_000, 4, generator=torch.Generator().manual_seed(0))
ONE_OTHER = torch.cat([LONG[:-1], X[:1]])


class Own:
    def __init__(self, rows, noise=0):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.noise * os.urandom(1)[0]


@pytest.mark.parametrize(
    ("data", "other", "steps"),
    [
        (fold(0), fold(1), 4),
        (fold(0), fold(1), 9),
        (LONG, ONE_OTHER, 4),
        (TensorDataset(LONG), TensorDataset(ONE_OTHER), 4),
        (Subset(LONG, range(1, 200_000)), Subset(LONG, [0, *range(2, 200_000)]), 4),
        (Own(LONG), Own(ONE_OTHER), 4),
        (Own(fold(0), 1e-4), Own(fold(1), 1e-4), 4),
    ],
    ids=["folds", "and longer", "one row", "in a dataset", "leaving one out", "own", "noisy"],
)
def test_a_finished_run_refuses_other_data(data, other, steps, run_dir, ends):
    train(run_dir, data)
    assert "trained on other data" in ends(2, lambda: train(run_dir, other, steps))
    assert saved_steps(run_dir) == [4]
    assert [train(run_dir, data, length)[1] for length in (4, 5)] == [0, 1]


def test_so_does_an_unfinished_run(run_dir, ends, monkeypatch):
    monkeypatch.setattr(stop_request, "_reason", None)
    ends(75, lambda: train(run_dir, fold(0), stop_at=2))
    stop_request._reason = None
    assert "had up to step 2" in ends(2, lambda: train(run_dir, fold(1)))


@pytest.mark.parametrize("noise", [lambda: torch.randn(4), lambda: os.urandom(1)[0]])
def test_random_items_are_the_same_data(noise, run_dir):
    class Noisy(list):
        def __getitem__(self, index):
            return super().__getitem__(index) + noise()

    assert [train(run_dir, Noisy(X))[1] for _ in range(2)] == [4, 0]


FOLDS = """
import os, anyrank
from tests.support.scripts import X, fit, tracked
for fold in range(2):
    run = anyrank.Run(batch=8, micro_batch=2, steps=4)
    model, optimizer = tracked(run)
    for step in run.steps(X[fold::2]):
        fit(step, model)
        optimizer.step()
        if (fold, step.index, os.environ.get("TORCHELASTIC_RESTART_COUNT"), run.is_main) == DEATH:
            os.kill(os.getpid(), 9)
"""


@pytest.mark.ranks
def test_folds_on_several_ranks_survive_a_kill_and_verify(processes, own_folder):
    Path("folds.py").write_text("DEATH = (1, 1, '0', True)" + FOLDS)
    flags = ["--nproc=2", "--deterministic", "--run-dir=killed"]
    assert "died" in processes.start(*ANYRANK, "run", "folds.py", *flags).finish(0)
    for number, folder in enumerate(["killed", "killed.run-2"]):
        with start(f"calm-{number}", deterministic=True) as run:
            model, optimizer = tracked(run)
            for step in run.steps(X[number::2]):
                fit(step, model)
                optimizer.step()
        assert_identical(own_folder / folder, own_folder / f"calm-{number}")

    fault = FOLDS.replace(
        "        fit(", "        model[0].bias.data += fold * run.world.size\n        fit("
    )
    Path("folds.py").write_text("DEATH = None" + fault)
    assert "2 processes" + " " * 18 + "DIFFERENT" in processes.start(
        *ANYRANK, "verify", "folds.py"
    ).finish(1)
