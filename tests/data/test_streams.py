"""Iterable datasets: where a resume goes on, and what it costs."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import anyrank
from common.errors import Refusal
from common.settings.run import RunSettings
from tests.support import scripts
from tests.support.shards import streamed, write_shards
from tests.support.threads import on_ranks


class Numbers(IterableDataset):
    """Shuffled by Python's own generator. It counts what all its copies give."""

    given = 0

    def __iter__(self):
        for number in random.sample(range(21), 21):
            Numbers.given += 1
            yield number + random.random()


class Counter(IterableDataset):
    def __init__(self, end=10**9):
        self.at, self.end = torch.tensor(0), end

    def __iter__(self):
        while self.at < self.end:
            self.at += 1
            Numbers.given += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class CountsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(100 * self.passes, 100 * self.passes + 13))


def items_of(run_dir, data, steps, /, **settings):
    seen = []
    with scripts.start(run_dir, steps, **settings) as run:
        model, optimizer = scripts.tracked(run)
        for step in run.steps(data):
            for batch in step.micro_batches(optimizer):
                seen += (batch["n"] if isinstance(batch, dict) else batch).tolist()
                step.backward(model(scripts.X).sum())
            optimizer.step()
    return seen


def assert_resumes(make, tmp_path, stops, **settings):
    parts = [items_of(tmp_path / "parts", make(), steps, **settings) for steps in stops]
    whole = items_of(tmp_path / "whole", make(), stops[-1])
    assert list(itertools.chain(*parts)) == whole and len(whole) == 8 * stops[-1]
    return whole


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Numbers, Counter, lambda: Counter(16), CountsPasses])
def test_a_resume_goes_on_with_the_very_items(make, workers, tmp_path):
    assert_resumes(make, tmp_path, [2, 3, 6, 9], data={"workers": workers})


@pytest.mark.parametrize(
    ("make", "most", "account"),
    [(Counter, 16, "from the stream's state_dict"), (Numbers, 37, "has no state_dict")],
)
def test_a_resume_reads_no_more_than_it_says(make, most, account, run_dir, capsys):
    items_of(run_dir, make(), 40)
    assert account in "".join(capsys.readouterr())
    Numbers.given = 0
    items_of(run_dir, make(), 41)
    assert 8 < Numbers.given <= most


@pytest.mark.parametrize("form", ["plain", "batched", "shuffled"])
def test_hugging_faces_streams_resume_exactly(form, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.2, raising=False)

    def make():
        stream = streamed(folder)
        if form == "batched":
            return stream.filter(lambda s: s["n"] % 5).map(dict, batched=True, batch_size=7)
        return stream.shuffle(seed=1, buffer_size=10) if form == "shuffled" else stream

    folder = write_shards(tmp_path / "shards", "parquet", 40, 2)
    whole = assert_resumes(make, tmp_path, [2, 5, 7, 12])
    first = [sample["n"] for sample in make()]
    assert whole[: len(first)] == first
    assert (whole[len(first) : 2 * len(first)] != first) == (form == "shuffled")
    output = "".join(capsys.readouterr())
    assert ("saves no shuffle buffer" in output) == (form == "shuffled")
    assert "does not repeat itself" not in output and "not tracked" not in output


def test_the_batch_may_change_and_a_data_loader_may_hold_it(run_dir):
    first = items_of(run_dir, DataLoader(Counter(), 2), 2)
    assert first + items_of(run_dir, Counter(), 4, batch=4) == list(range(1, 25))


@pytest.mark.parametrize(
    ("data", "steps", "message"),
    [
        (lambda: anyrank.Stream(itertools.count(5)), 3, "does not give the items"),
        (lambda: anyrank.Stream(iter(range(20))), 9, "ended after 20 items"),
        (lambda: anyrank.Stream(itertools.count()), "2 epochs", "no epochs to count"),
    ],
)
def test_what_cannot_go_on_says_why(data, steps, message, run_dir, capsys):
    items_of(run_dir, anyrank.Stream(itertools.count()), 2)
    with pytest.raises(SystemExit):
        items_of(run_dir, data(), steps)
    assert message in "".join(capsys.readouterr())


def test_a_length_gives_epochs(run_dir):
    assert len(items_of(run_dir, anyrank.Stream(Counter(), length=16), "2 epochs")) == 32


def test_a_stream_that_splits_itself_between_ranks_is_refused():
    def attempt(world):
        stream = anyrank.Stream(itertools.count(world.rank, world.size))
        stream.begin(None, RunSettings(), 1, 0)
        with pytest.raises(Refusal, match="gives rank 1 other items"):
            stream.require_same_on(world)

    on_ranks(2, attempt)


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().random, None)


def test_a_stream_that_cannot_repeat_itself_is_refused_before_it_trains(run_dir, capsys):
    with pytest.raises(SystemExit):
        items_of(run_dir, Unseeded(), 2)
    assert "other items each time" in "".join(capsys.readouterr())
    for steps in (2, 4):
        assert len(items_of(run_dir, anyrank.Stream(Unseeded(), check=False), steps)) == 16
