"""Plain torch Datasets as training data."""

import os
import random

import numpy as np
import pytest
import torch

import anyrank as api
from launch.template import MyTrainer
from tests.support.runs import assert_identical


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


@pytest.mark.parametrize("data", [torch.utils.data.DataLoader(Noisy()), iter(()), None])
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
