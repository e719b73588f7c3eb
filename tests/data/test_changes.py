"""Changes to a dataset or a sampler that would make the samples other than they seem."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler

import anyrank
from common.data.data_loaders import allow_distributed_samplers, training_data
from common.data.loader import Loader
from common.data.resuming import resume_order
from common.errors import Failure
from common.state.progress import Progress
from tests.support.runs import saved_steps
from tests.support.scripts import start, tracked

MOVED = "items change places between epochs"


class Shuffling(torch_data.Dataset):
    def __init__(self, count=21):
        self.order, self.epoch = [*range(count)], 0

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return int(self.order[index])

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, sorted(self.order)
        random.Random(epoch).shuffle(self.order)


class Computing(Shuffling):
    """No list shows it, and epoch 0 is as it was."""

    def __getitem__(self, index):
        return (index + 1009 * self.epoch) % len(self)


class AlsoAugmenting(Shuffling):
    def __getitem__(self, index):
        return self.order[index], torch.rand(2) + self.epoch


class Repeating(Shuffling):
    def __getitem__(self, index):
        return self.order[index] // 7


class Augmenting(Shuffling):
    def __getitem__(self, index):
        return index, torch.rand(2) + self.epoch


class DrawingAnew(Shuffling):
    def __getitem__(self, index):
        rng = random.Random(f"{self.epoch} {index}")
        return [rng.randrange(10**digits) for digits in range(1, 7)]


def train(run_dir, loader, top=None, epochs=3, **settings):
    seen = []
    with start(run_dir, f"{epochs} epochs", **{"data": {}} | settings) as run:
        model, optimizer = tracked(run)
        for epoch in run.epochs(loader):
            (top or loader.dataset.set_epoch)(int(epoch))
            for step in epoch.steps():
                for batch in step.micro_batches():
                    seen += (batch if torch.is_tensor(batch) else batch[0]).tolist()
                    step.backward(model(torch.ones(4)).mean())
                optimizer.step()
    return seen


def has_each_once_an_epoch(seen, count=21, epochs=3):
    return all(sorted(seen[n * count :][:count]) == [*range(count)] for n in range(epochs))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Shuffling, AlsoAugmenting, Repeating])
def test_reordering_is_stopped_before_the_first_step(kind, workers, run_dir, ends):
    assert MOVED in ends(1, lambda: train(run_dir, DataLoader(kind(), 2, num_workers=workers)))
    assert not saved_steps(run_dir)


@pytest.mark.parametrize("workers", [0, 1])
def test_later_reordering_loses_no_step_and_the_remedy_goes_on(workers, run_dir, ends):
    loader = DataLoader(Computing(), 2, shuffle=True, num_workers=workers)
    assert MOVED in ends(1, lambda: train(run_dir, loader))
    assert saved_steps(run_dir) == [3]
    seen = train(run_dir, DataLoader(Computing(), 2, shuffle=True), top=int)
    assert has_each_once_an_epoch(seen[18:], epochs=1)


@pytest.mark.parametrize(
    ("kind", "moves"), [(Computing, True), (Augmenting, False), (DrawingAnew, False)]
)
@pytest.mark.parametrize("count", [21, 1001, 100_001])
def test_a_sample_of_the_items_tells_reordering_from_other_changes(kind, moves, count):
    settings, dataset = anyrank.RunSettings(batch=16, steps="2 epochs"), kind(count)
    loader = Loader(anyrank.TorchData(dataset), anyrank.World(), settings, 1, 0, workers=0)
    loader.next_step()
    dataset.epoch = 1
    if moves:
        with pytest.raises(Failure, match=MOVED):
            loader.renewed()
    else:
        assert loader.renewed()


@pytest.mark.parametrize(
    ("dataset", "options", "epochs"),
    [
        (Shuffling(24), {"shuffle": True}, 3),
        (Shuffling(), {"sampler": range(21)}, 3),
        (Shuffling(), {"shuffle": True}, 1),
        (Augmenting(), {"shuffle": True, "num_workers": 1}, 3),
    ],
)
def test_changes_that_lose_no_sample_go_on(dataset, options, epochs, run_dir):
    seen = train(run_dir, DataLoader(dataset, 2, **options), epochs=epochs)
    assert has_each_once_an_epoch(seen, len(dataset), epochs)


class TellingTheEpoch:
    """The script sets a shared number, and the collate function passes it on."""

    def __init__(self, dataset):
        self.dataset, self.epoch = dataset, multiprocessing.Value("i", 0)

    def __call__(self, items):
        if self.dataset.epoch != self.epoch.value:
            self.dataset.set_epoch(self.epoch.value)
        return torch.tensor(items)

    def top(self, epoch):
        self.epoch.value = epoch + 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("count", [21, 24])
def test_a_collate_function_that_passes_the_epoch_on_is_named(count, workers, run_dir, ends):
    collate = TellingTheEpoch(dataset := Shuffling(count))
    loader = DataLoader(dataset, 2, collate_fn=collate, num_workers=workers)
    output = ends(1, lambda: train(run_dir, loader, collate.top))
    assert "collate function TellingTheEpoch changes the dataset" in output
    assert not saved_steps(run_dir)


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_collate_function_that_reorders_in_place_now_and_then_is_named(container, run_dir, ends):
    def reversing(items):
        if 17 in items:
            dataset.order[:] = container([*map(int, dataset.order)][::-1])
        return torch.tensor(items)

    dataset = Shuffling(24)
    dataset.order = container(dataset.order)
    loader = DataLoader(dataset, 2, collate_fn=reversing)
    assert "function reversing changes the dataset" in ends(1, lambda: train(run_dir, loader, int))


def test_a_collate_function_may_keep_a_count_in_the_dataset(run_dir):
    def counting(items):
        dataset.epoch += 1
        return torch.tensor(items)

    loader = DataLoader(dataset := Shuffling(), 2, collate_fn=counting)
    assert has_each_once_an_epoch(train(run_dir, loader, int))


class Batches(torch_data.BatchSampler):
    pass


@pytest.mark.parametrize("batches", [torch_data.BatchSampler, Batches])
def test_a_loaders_length_is_one_processs_or_is_refused(batches):
    def loader(ranks):
        sampler = DistributedSampler(range(24), ranks, ranks - 1)
        return DataLoader(range(24), batch_sampler=batches(sampler, 2, False))

    allow_distributed_samplers()
    settings, alone, late, early = (
        anyrank.RunSettings(batch=8, micro_batch=2),
        *map(loader, (1, 3, 3)),
    )
    assert (len(alone), len(early)) == (12, 4)
    for data in (alone, late):
        training_data(data, settings)
        assert len(data) == 12
    with pytest.raises(anyrank.Refusal, match="that of one share of 3"):
        training_data(early, settings)


class Permuting:
    def __iter__(self):
        return iter(torch.randperm(24, generator=torch.Generator().manual_seed(0)).tolist())


class Numbers(torch_data.IterableDataset):
    def __iter__(self):
        return map(torch.tensor, range(24))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(24), 2, sampler=Permuting()),
        lambda: anyrank.TorchData(range(24), weights=[1.0] * 24),
        Numbers,
    ],
)
def test_data_stays_on_the_host_under_another_default_device(make, workers):
    def first_step():
        data = training_data(make(), settings)
        resume_order(data, Progress(), {}, settings, 8)
        if isinstance(data, anyrank.Stream):
            data.begin(None, settings, 1, workers)
        loader = Loader(data, anyrank.World(), settings, 1, 0, workers)
        batches = loader.next_step()
        batches = loader.renewed() or batches
        loader.close()
        return [batch.tolist() for batch in batches[0].values()]

    settings = anyrank.RunSettings(batch=8, micro_batch=2)
    usual = first_step()
    with torch.device("meta"):
        assert first_step() == usual
    assert len(usual) == 4


SCRIPT = """
import os, torch, anyrank
from torch.utils.data import DataLoader, DistributedSampler

run = anyrank.Run(run_dir=os.environ["FOLDER"], batch=4, micro_batch=2, steps=1)
model = torch.nn.Linear(1, 1)
optimizer, data = torch.optim.SGD(model.parameters()), torch.ones(24, 1)
run.track(model=model, optimizer=optimizer)
loader = DataLoader(data, 2, sampler=DistributedSampler(data))
if run.is_main:
    print(len(loader))
for step in run.steps(loader):
    pass
"""


@pytest.mark.ranks
def test_all_ranks_refuse_a_length_that_one_has_taken(processes, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    output = processes.ranks(2, script, env={"FOLDER": str(tmp_path / "run")})
    assert "that of one share of 2" in output
    assert "Refused" in output
    assert not saved_steps(tmp_path / "run")
