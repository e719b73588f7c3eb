"""Plain torch Datasets as training data."""

import os
import random
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

import anyrank as api
from common.data.agreement import compare_datasets
from common.data.data_loaders import training_data
from common.data.loader import Loader
from launch.template import MyTrainer
from tests.support.runs import assert_identical
from tests.support.threads import on_ranks


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.rand(1, 16, 16) + random.random() + np.random.rand()


def with_data(dataset):
    class Own(MyTrainer):
        open_data = classmethod(lambda cls, settings, world: dataset)

    return Own


def test_a_plain_datasets_draws_depend_on_position_alone(train, tmp_path):
    trainer = with_data(Noisy())
    train("--steps", 5, trainer=trainer, run_dir=tmp_path / "straight")
    for steps, workers in ((2, 3), (5, 2)):
        flags = ["--steps", steps, "--set", f"data.workers={workers}"]
        train(*flags, trainer=trainer, run_dir=tmp_path / "resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "straight")
    first, second = (
        api.TorchData(Noisy()).read(np.arange(2), np.random.default_rng(n)) for n in (0, 1)
    )
    assert len({*first[:, 0, 0, 0].tolist(), *second[:, 0, 0, 0].tolist()}) == 4


def test_a_random_split_is_the_same_in_every_attempt(train, tmp_path):
    splits = []

    class Splitting(MyTrainer):
        @classmethod
        def open_data(cls, settings, world):
            splits.append(torch.utils.data.random_split(Noisy(), [0.5, 0.5])[0])
            return splits[-1]

    for steps in (1, 2):
        torch.seed()
        train("--steps", steps, trainer=Splitting)
    assert splits[0].indices == splits[1].indices


@pytest.mark.parametrize("data", [iter(()), None])
def test_data_that_cannot_be_indexed_is_refused(data, train):
    assert "cannot be read by index" in train(trainer=with_data(data), status=2)


def raise_unpicklable():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    raise Odd("a", "b")


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (lambda: 1 / 0, "in __getitem__"),
        (raise_unpicklable, "raised Odd: a b"),
        (lambda: os._exit(1), "reads the data was killed"),
    ],
)
def test_trouble_in_a_dataset_is_shown(mishap, message, train):
    class Broken(Noisy):
        def __getitem__(self, index):
            mishap()

    assert message in train(trainer=with_data(Broken()), status=1)


SHARED = np.random.default_rng()


class Drawing(torch.utils.data.Dataset):
    """It holds a generator of every kind, in every place that people keep one."""

    of_class = np.random.RandomState()

    def __init__(self):
        self.transforms = [SimpleNamespace(rng=random.Random())]
        self.source = torch.Generator()
        self.source.seed()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        vars(self).setdefault("lazy", np.random.default_rng())
        draws = [self.of_class.rand(), self.transforms[0].rng.random(), SHARED.random()]
        # In double precision, so that no two are equal by chance.
        draws += [self.lazy.random(), torch.rand((), generator=self.source, dtype=torch.double)]
        return torch.tensor(draws, dtype=torch.double)


def batches_of(data, workers, steps=3, position=0, **settings):
    loader = Loader(data, api.World(), api.RunSettings(**settings), 1, position, workers)
    batches = [batch for _ in range(steps) for batch in loader.next_step()[0].values()]
    loader.close()
    return batches


def test_a_datasets_own_generators_follow_the_position():
    here, forked = (torch.cat(batches_of(api.TorchData(Drawing()), n)) for n in (0, 2))
    assert torch.equal(here, forked)
    assert here.unique().numel() == here.numel()


def test_workers_can_share_a_file_that_was_opened_before(tmp_path):
    with zipfile.ZipFile(tmp_path / "items.zip", "w") as archive:
        for n in range(64):
            archive.writestr(str(n), bytes([n]) * 100_000)

    class Zipped(list):
        archive = zipfile.ZipFile(tmp_path / "items.zip")

        def __getitem__(self, index):
            return self.archive.read(str(index))[-1]

    read = torch.cat(batches_of(api.TorchData(Zipped(range(64))), 3, steps=20))
    assert read.bincount().tolist() == [20] * 64


def order_of(steps=50, position=0, **options):
    data = training_data(
        DataLoader(range(100), 8, **options), api.RunSettings(batch=8, micro_batch=4)
    )
    return torch.cat(batches_of(data, 0, steps, position, batch=8, micro_batch=4)).tolist()


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({}, lambda order: order == [*range(100)] * 4),
        ({"shuffle": True}, lambda order: order[:100] != sorted(order[:100]) == [*range(100)]),
        (
            {"sampler": SubsetRandomSampler([7, 9])},
            lambda order: sorted(order) == [7] * 200 + [9] * 200,
        ),
        (
            {"sampler": WeightedRandomSampler([3, 1] + [0] * 98, 10)},
            lambda order: set(order) == {0, 1} and 270 < order.count(0) < 330,
        ),
        (
            {"sampler": WeightedRandomSampler([99] * 5 + [1] * 45 + [0] * 50, 10, False)},
            lambda order: len(set(order[:10])) == 10 and max(order) < 50 and order.count(0) > 35,
        ),
    ],
)
def test_a_data_loaders_sampler_keeps_its_meaning_from_any_position(options, holds):
    order = order_of(**options)
    assert holds(order)
    assert order_of(5, 104, **options) == order[104:144]


def test_grouping_by_length_pads_little_and_keeps_the_epochs():
    lengths = np.random.default_rng(0).integers(1, 100, 1003)
    data = api.TorchData(range(1003), lengths=lengths)
    batches = torch.stack(batches_of(data, 0, 260, batch=8, micro_batch=4)).numpy()
    for epoch in batches.flatten()[:2006].reshape(2, -1):
        assert sorted(epoch) == [*range(1003)]
    assert lengths[batches].max(1).mean() < 1.03 * lengths.mean()
    assert 0.3 < (np.diff(lengths[batches].max(1)) > 0).mean() < 0.7
    assert batches_of(data, 0, 1, 1000, batch=8, micro_batch=4)[0].tolist() == [*batches[250]]


@pytest.mark.parametrize(
    ("of_rank", "message"),
    [
        (lambda rank: [*range(300)], None),
        (lambda rank: [*range(300 + rank)], "Rank 1 has other data than rank 0"),
        (lambda rank: [*range(299), 299 + rank], "Rank 1 and rank 0 read different data"),
        (lambda rank: [{"text": "ab"[(n + rank) % 2]} for n in range(8)], "read different data"),
    ],
)
def test_ranks_whose_items_differ_are_refused(of_rank, message, monkeypatch):
    monkeypatch.setattr("common.data.agreement._SECONDS", 60)

    def compare(world):
        try:
            return compare_datasets(api.TorchData(of_rank(world.rank)), world, 4, workers=0)
        except api.Refusal as refusal:
            return refusal.cause

    for result in on_ranks(2, compare):
        assert message in result if message else result is None


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e5m2])
def test_workers_send_tensors_of_any_dtype(dtype):
    (batch,) = batches_of(api.TorchData(torch.full((16, 2), 3).to(dtype)), 1, 1, batch=16)
    assert (batch.dtype, batch.tolist()) == (dtype, [[3, 3]] * 16)
