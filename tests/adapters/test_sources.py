"""Which scripts are adapted, and what is read from their loops."""

import ast

import pytest

from anyrank.adapters.accelerate import reading
from anyrank.adapters.sources import names_used_by
from anyrank.adapters.tallies import Tallies
from launch.scripts import script_called


@pytest.mark.parametrize(
    ("source", "is_adapted", "is_a_script"),
    [
        ("from trl import SFTTrainer", True, True),
        ("import helper", True, True),
        ("import anyrank.adapt, elsewhere", True, True),
        ("import anyrank, transformers; anyrank.Run()", False, True),
        ("import anyrank, accelerate; anyrank.bootstrap()", False, False),
        ("import transformers; from anyrank import Trainer", False, False),
        ("import torch", False, False),
    ],
)
def test_only_scripts_that_do_not_use_anyrank_are_adapted(
    source, is_adapted, is_a_script, tmp_path
):
    (tmp_path / "helper.py").write_text("import lightning as L")
    (file := tmp_path / "train.py").write_text(source)
    assert names_used_by(file).needs_an_adapter == is_adapted
    assert bool(script_called(str(file))) == is_a_script


def loop_of(source):
    return ast.parse(source).body[0]


def test_the_sums_of_a_loop():
    body = reading.body_of(
        loop_of("""for i, x in enumerate(loader):
            loss = f(x)
            loss += penalty
            early += loss.item()
            accelerator.backward(loss)
            state.step += 1
            seen += len(x)
            losses.append(loss.item())
            meter.update(x)
            if accelerator.sync_gradients:
                steps += 1
        """)
    )
    assert (body.has_one_backward, body.index, body.reads_index_early) == (True, "i", False)
    assert (body.early, list(body.late), body.partial) == (
        ["early"],
        ["state.step", "seen"],
        ["seen"],
    )
    assert body.grown == {"losses": True, "meter": False}


@pytest.mark.parametrize(
    ("line", "is_shared"),
    [
        ("kept.append(accelerator.gather_for_metrics(f(x)))", True),
        ("kept.append(accelerator.gather_for_metrics(f(x)).mean())", False),
        ("total += accelerator.gather_for_metrics(f(x))", False),
        ("kept.append(f(x))", False),
    ],
)
def test_an_evaluation_is_shared_only_if_it_keeps_whole_rows(line, is_shared):
    assert reading.gathers_whole_rows(loop_of(f"for x in loader: {line}")) == is_shared


class Counting:
    def __init__(self):
        self.calls, self.last, self.seen = 10, 0, {"train": [1]}

    def step(self, value):
        self.calls += 1
        self.last = value
        self.seen["train"].append(value)


def test_tallies_are_taken_back_and_added_for_all_micro_batches():
    holder, found = Counting(), []
    tallies = Tallies(holder)
    for value in (5, 6):
        with tallies.taking() as added:
            holder.step(value)
        found.append(added)
        assert (holder.calls, holder.seen) == (10, {"train": [1]})
    tallies.add(found, processes=2)
    assert (holder.calls, holder.last, holder.seen) == (11, 6, {"train": [1, 5, 6]})
