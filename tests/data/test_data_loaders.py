"""torch's DataLoader is the specification: each epoch must give what iterating over it gives."""

import itertools
import os
import random
from collections import Counter, defaultdict

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import anyrank
from common.data.data_loaders import training_data
from common.data.loader import Loader
from common.data.resuming import resume_order
from common.data.shards.order import BlockOrder
from common.state.progress import Progress
from tests.support.runs import assert_identical, status_of
from tests.support.scripts import start, tracked

COUNT, EPOCHS = 24, 3


class Plain(torch_data.Dataset):
    epoch = 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return index + 100 * self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch


class Nested(Plain):
    def __init__(self):
        self.transforms = [{"shift": 0}]

    def __getitem__(self, index):
        return index + self.transforms[0]["shift"]

    def set_epoch(self, epoch):
        self.transforms[0]["shift"] = 100 * epoch


class InPlace(Plain):
    """The change lies beyond what a look can see."""

    def __init__(self):
        self.rows = [[n] for n in range(1000)]

    def __getitem__(self, index):
        return self.rows[900 + index][0]

    def set_epoch(self, epoch):
        self.rows[900][0] = -epoch


class Batched(Plain):
    def __getitems__(self, indices):
        return [1000 + self[index] for index in indices]


class InWorker(Plain):
    def __getitem__(self, index):
        info = get_worker_info()
        return super().__getitem__(index) + (info.dataset.opened if info else 7000)


def open_in_worker(number):
    get_worker_info().dataset.opened = 7000


def from_the_hub():
    rows = datasets.Dataset.from_dict({"n": range(COUNT)})
    return rows.with_transform(lambda batch: {"n": [n + 5 for n in batch["n"]]})


class Evens(torch_data.Sampler):
    def __iter__(self):
        return iter(range(0, 21, 2))


class ByEpoch(torch_data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(COUNT), 9 + 5 * self.epoch))


class Counting:
    """Each epoch follows from the one before."""

    def __init__(self):
        self.calls, self.order = 0, [*range(COUNT)]

    def __iter__(self):
        self.calls += 1
        random.Random(self.calls).shuffle(self.order)
        return iter([self.order[n : n + 2] for n in range(0, COUNT, 2)])


class Budget(ByEpoch):
    def __iter__(self):
        order, rng = [*super().__iter__()], random.Random(self.epoch)
        while order:
            yield [order.pop() for _ in range(min(len(order), rng.randint(1, 5)))]


class Buckets:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        buckets = [self.rng.permutation(range(n, COUNT, 3)) for n in range(3)]
        batches = [bucket[n : n + 2] for bucket in buckets for n in range(0, 8, 2)]
        return (batches[n] for n in torch.randperm(len(batches)))


class Cursor(ByEpoch):
    """It goes on where it was, also if the script touches it."""

    place = 0

    def __iter__(self):
        self.place += 6
        return iter(range(self.place - 6, self.place))


class Cycling:
    def __init__(self):
        self.numbers = (n % COUNT for n in itertools.count())

    def __iter__(self):
        return itertools.islice(self.numbers, 10)


class LengthGroupedSampler(Evens):
    lengths = (1,) * COUNT


class Grouping(torch_data.BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


DATASETS = [Plain, Nested, InPlace, Batched, InWorker, from_the_hub]
# Each with whether its order is fixed, so that the batches must be torch's too.
SAMPLERS = {
    "none": (lambda d: {"batch_size": 2}, True),
    "shuffled": (lambda d: {"batch_size": 8, "shuffle": True}, False),
    "a subset": (lambda d: sampled(torch_data.SubsetRandomSampler(range(3, 19))), False),
    "distributed": (lambda d: sampled(torch_data.DistributedSampler(d, 1, 0)), False),
    "of a shorter range": (lambda d: sampled(torch_data.SequentialSampler(range(7))), True),
    "a list": (lambda d: sampled([5, 5, 3, 1, 0]), True),
    "evens": (lambda d: sampled(Evens()), True),
    "evens, dropping": (lambda d: sampled(Evens()) | {"drop_last": True}, True),
    "by epoch": (lambda d: sampled(ByEpoch()), True),
    "whole batches": (lambda d: {"sampler": ByEpoch(), "batch_size": 8}, False),
    "a cursor": (lambda d: sampled(Cursor()), True),
    "cycling": (lambda d: sampled(Cycling()), True),
    "a known name": (lambda d: sampled(LengthGroupedSampler()), True),
    "twice over": (lambda d: sampled(torch_data.RandomSampler(d, num_samples=2 * COUNT)), False),
    "counting": (lambda d: {"batch_sampler": Counting()}, True),
    "a budget": (lambda d: {"batch_sampler": Budget()}, True),
    "buckets": (lambda d: {"batch_sampler": Buckets()}, False),
    "grouping": (lambda d: {"batch_sampler": Grouping(Evens(), 2, False)}, True),
}
COLLATES = [None, list, lambda items: {"n": torch_data.default_collate(items)}]


def sampled(sampler):
    return {"sampler": sampler, "batch_size": 2}


def numbers_in(batch):
    return [int(leaf) for part in torch.utils._pytree.tree_leaves(batch) for leaf in np.ravel(part)]


def begin_epoch(loader, epoch):
    for part in (loader.dataset, loader.sampler, loader.batch_sampler):
        getattr(part, "set_epoch", int)(epoch)


def epochs_in_torch(loader):
    found = {}
    for epoch in range(EPOCHS):
        begin_epoch(loader, epoch)
        found[epoch] = [numbers_in(batch) for batch in loader]
    return found


def train(run_dir, data, seen, stop=None, top=begin_epoch, epochs=EPOCHS, **settings):
    with start(run_dir, f"{epochs} epochs", **{"data": {}} | settings) as run:
        model, optimizer = tracked(run)
        for epoch in run.epochs(data):
            top(data, epoch)
            for step in epoch.steps():
                batches = {}
                for batch in step.micro_batches():
                    batches[step.micro.index] = numbers = numbers_in(batch)
                    step.backward(model(torch.tensor(numbers)[:, None] / torch.ones(4)).mean())
                optimizer.step()
                seen[epoch] += batches.values()
                if step.index + 1 == stop:
                    (run_dir / "stop-requested").touch()
    return seen


def nothing(data, epoch):
    pass


def matrix():
    """Each sampler with half of the datasets. The rest is drawn by chance."""
    rng = random.Random(0)
    for number, (dataset, sampler) in enumerate(itertools.product(DATASETS, SAMPLERS)):
        collate, workers = rng.choice(COLLATES), rng.choice([0, 0, 1, 2])
        kind, name = rng.choice([DataLoader, DataLoader, StatefulDataLoader]), dataset.__name__
        if (number + number // len(SAMPLERS)) % 2:
            case = f"{name}, {sampler}, {workers} workers, {kind.__name__}"
            yield pytest.param(dataset, sampler, collate, workers, kind, id=case)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dataset", "sampler", "collate", "workers", "kind"), [*matrix()])
def test_each_epoch_is_torchs_also_across_a_resume(
    dataset, sampler, collate, workers, kind, run_dir, ends
):
    def loader(workers):
        data, init = dataset(), open_in_worker if dataset is InWorker else None
        options = {"collate_fn": collate, "num_workers": workers, "worker_init_fn": init}
        return kind(data, **options, **SAMPLERS[sampler][0](data))

    expected, seen = epochs_in_torch(loader(0)), defaultdict(list)
    ends(75, lambda: train(run_dir, loader(workers), seen, stop=2))
    train(run_dir, loader(2 - workers), seen)
    assert not status_of(run_dir)["omissions"]
    if SAMPLERS[sampler][1]:
        assert seen == expected
    for epoch in range(EPOCHS):
        assert sorted(numbers_in(seen[epoch])) == sorted(numbers_in(expected[epoch]))


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize("sampler", [Buckets, Counting, Budget])
def test_a_listed_run_resumes_to_the_same_bits(sampler, stop, tmp_path, ends):
    def go(name, stop=None):
        data = DataLoader(Plain(), batch_sampler=sampler())
        return train(tmp_path / name, data, defaultdict(list), stop, nothing, epochs=4)

    seen = go("straight")
    assert seen[0] != seen[1]
    ends(75, lambda: go("resumed", stop))
    go("resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "straight")


def test_a_new_run_tries_its_sampler_in_one_fork(run_dir, tmp_path):
    class Noting(Evens):
        def __iter__(self):
            with open(f"{tmp_path}/passes", "a") as file:
                print(os.getpid(), file=file)
            return super().__iter__()

    train(run_dir, DataLoader(Plain(), 2, sampler=Noting()), defaultdict(list), epochs=1)
    passes = Counter((tmp_path / "passes").read_text().split())
    assert (passes.pop(str(os.getpid())), len(passes)) == (1, 1)


def test_micro_batches_count_by_their_items(run_dir):
    batches = [[0], [1, 2, 3, 4, 5], [6, 7]]
    with start(run_dir, 1) as run:
        model, _ = tracked(run, torch.nn.Linear(1, 1))
        for step in run.steps(DataLoader(torch.arange(8.0)[:, None], batch_sampler=batches)):
            for x in step.micro_batches():
                step.backward(model(x).mean())
            assert model.weight.grad.item() == pytest.approx(3.5)
            means = run.evaluate(DataLoader(range(9), batch_sampler=batches), lambda x: {"x": x})
    assert means == {"x": 3.5}


def test_the_scripts_own_set_epoch_has_the_last_word(run_dir):
    def from_one(loader, epoch):
        loader.sampler.set_epoch(epoch + 1)

    for kind in (Cursor, ByEpoch):
        ours, theirs = (DataLoader(Plain(), 2, sampler=kind()) for _ in range(2))
        from_one(theirs, 0)
        seen = train(run_dir / kind.__name__, ours, defaultdict(list), top=from_one, epochs=1)
        assert seen == {0: [batch.tolist() for batch in theirs]}


def test_a_short_batch_is_split_evenly(run_dir):
    data = DataLoader(Plain(), 8, sampler=range(13))
    seen = train(run_dir, data, defaultdict(list), epochs=1, micro_batch=4)
    assert [len(batch) for batch in seen[0]] == [4, 4, 3, 2]


def test_a_stored_run_keeps_drawing_with_replacement():
    sampler = torch_data.RandomSampler(range(9), num_samples=20)
    settings = anyrank.RunSettings(batch=8, micro_batch=4)
    data = training_data(DataLoader(range(9), 4, sampler=sampler), settings)
    resume_order(data, Progress(samples=8), {}, settings, 8)
    assert (data.sample_order.replacement, data.sample_order.draws) == (True, 20)


def test_indices_may_be_anything(run_dir):
    class Sized(Plain):
        def __getitem__(self, key):
            return torch.full(key[1:], key[0])

    data = DataLoader(Sized(), batch_sampler=[[(1, 2), (2, 2)], [(3, 1), (4, 1)]])
    assert train(run_dir, data, defaultdict(list), epochs=1) == {0: [[1, 1, 2, 2], [3, 4]]}


def test_an_endless_sampler_goes_on_from_epoch_to_epoch(run_dir, ends):
    class Endless(torch_data.Sampler):
        def __iter__(self):
            return (n % 23 for n in itertools.count())

    seen = defaultdict(list)
    ends(75, lambda: train(run_dir, DataLoader(range(COUNT), 2, sampler=Endless()), seen, 7))
    train(run_dir, DataLoader(range(COUNT), 2, sampler=Endless()), seen)
    assert numbers_in([*seen.values()]) == [n % 23 for n in range(EPOCHS * COUNT)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_attribute_that_is_set_in_any_step_acts_in_that_step(workers, run_dir):
    data, seen = torch_data.Subset(Plain(), range(COUNT)), []
    with start(run_dir, 5, data={"workers": workers}) as run:
        model, _ = tracked(run)
        for step in run.steps(data):
            data.dataset.epoch = step.index // 2
            for x in step.micro_batches():
                step.backward(model(torch.ones(4)).mean())
                seen.append(int(x[0]) // 100)
    assert seen == [0] * 8 + [1] * 8 + [2] * 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samplers_weights_may_change_between_epochs(workers, run_dir):
    def only_that_item(loader, epoch):
        loader.sampler.weights = torch.eye(COUNT)[epoch]

    sampler = torch_data.WeightedRandomSampler([1] * COUNT, 8)
    data = DataLoader(range(COUNT), 2, sampler=sampler, num_workers=workers)
    seen = train(run_dir, data, defaultdict(list), top=only_that_item)
    assert seen == {epoch: [[epoch] * 2] * 4 for epoch in range(EPOCHS)}


@pytest.mark.parametrize("workers", [0, 1])
def test_new_weights_act_after_a_resume_with_another_batch(workers, run_dir, ends):
    def go(stop=None, **settings):
        sampler = torch_data.WeightedRandomSampler([1] * COUNT, 16)
        data = DataLoader(range(COUNT), 2, sampler=sampler, num_workers=workers)
        train(run_dir, data, seen, stop, only_that_item, **settings)

    def only_that_item(loader, epoch):
        loader.sampler.weights = torch.eye(COUNT)[epoch]

    seen = defaultdict(list)
    ends(75, lambda: go(1))
    go(batch=4)
    assert seen == {epoch: [[epoch] * 2] * 8 for epoch in range(EPOCHS)}


def test_readers_of_unchanged_data_are_kept(run_dir, monkeypatch):
    closed = []
    monkeypatch.setattr("common.data.loader.Loader._follow_changes", lambda *a: closed.append(a))
    data = DataLoader(torch_data.TensorDataset(torch.arange(16)), 2, shuffle=True, num_workers=1)
    assert len(train(run_dir, data, defaultdict(list))) == EPOCHS
    assert not closed


class Normalising(DataLoader):
    def __iter__(self):
        return (x / 255 for x in super().__iter__())


class Sharing(torch_data.DistributedSampler):
    def __iter__(self):
        return iter(range(self.num_samples))


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(COUNT))


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        (Normalising(Plain(), 2), "Normalising has its own __iter__"),
        (DataLoader(Plain(), 2, sampler=Unseeded()), "Unseeded gives another order each time"),
        (DataLoader(Plain(), 3, sampler=Evens()), "batch size is 3"),
        (DataLoader(Plain(), batch_sampler=[]), "gives no batch"),
        (DataLoader(Plain(), 2, sampler=Sharing(Plain(), 2, 0)), "Sharing gives one share of 2"),
        (DataLoader(Plain(), None), "makes no batches"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(loader, words, run_dir, ends):
    assert words in ends(2, lambda: train(run_dir, loader, defaultdict(list)))


def test_another_length_is_named(run_dir, ends):
    def grow(data, epoch):
        data.extend([0] * epoch)

    output = ends(1, lambda: train(run_dir, [*range(16)], defaultdict(list), top=grow))
    assert "had 16 samples when the run began, and has 17 now" in output


def test_another_order_in_mid_epoch_is_named(run_dir, ends):
    def go(order, stop=None):
        train(run_dir, DataLoader(Plain(), 2, sampler=order), defaultdict(list), stop)

    ends(75, lambda: go([*range(COUNT)], 1))
    (run_dir / "attempts.jsonl").unlink()
    assert "does not give the order that epoch 0 had" in ends(1, lambda: go([*range(COUNT)][::-1]))


class InBlocks(anyrank.TorchData):
    def order_for(self, lanes, own):
        return BlockOrder(np.full(48, 4), 4, lanes)


@pytest.mark.parametrize(
    "data_for",
    [
        lambda size: anyrank.TorchData(range(192), lengths=[n % 17 for n in range(192)]),
        lambda size: InBlocks(range(192)),
        lambda size: DataLoader(range(192), size, sampler=[*range(192)][::-1]),
        lambda size: DataLoader(range(192), batch_sampler=np.arange(192).reshape(-1, 4)),
    ],
)
def test_a_smaller_micro_batch_in_mid_epoch_leaves_each_sample_once(data_for, run_dir, ends):
    def go(size, stop=None):
        train(run_dir, data_for(size), seen, stop, nothing, 2, batch=16, micro_batch=size)

    seen = defaultdict(list)
    ends(75, lambda: go(4, 5))
    ends(75, lambda: go(2, 7))
    go(1)
    assert [sorted(numbers_in(batches)) for batches in seen.values()] == [[*range(192)]] * 2
    assert max(map(len, seen[1])) == 1


def test_a_change_to_a_stream_is_named(run_dir, ends):
    class Scaled(torch_data.IterableDataset):
        def __init__(self):
            self.scale, self.epoch = 1, 0

        def __len__(self):
            return 16

        def __iter__(self):
            return (n * self.scale for n in range(16))

    def rescale(data, epoch):
        data.scale, data.epoch = 1 + epoch // 2, int(epoch)

    seen = defaultdict(list)
    assert "the stream's scale" in ends(1, lambda: train(run_dir, Scaled(), seen, top=rescale))
    assert [*seen] == [0, 1]


@pytest.mark.parametrize(
    ("sampler", "seventh_batch"),
    [
        (torch_data.RandomSampler(range(50)), [20, 47, 30, 20, 3, 44, 24, 9]),
        (torch_data.SequentialSampler(range(50)), [48, 49, 0, 1, 2, 3, 4, 5]),
        (torch_data.SubsetRandomSampler(range(7, 40)), [23, 18, 25, 35, 8, 34, 12, 22]),
        (torch_data.WeightedRandomSampler(range(50), 30), [14, 42, 25, 31, 15, 45, 48, 18]),
        (torch_data.WeightedRandomSampler(range(50), 30, False), [45, 34, 46, 3, 31, 18, 33, 19]),
        (torch_data.RandomSampler(range(50), True, 70), [4, 35, 12, 19, 4, 41, 46, 6]),
        (torch_data.DistributedSampler(range(50), 2, 1), [20, 47, 30, 20, 3, 44, 24, 9]),
    ],
)
def test_the_orders_are_those_that_stored_runs_began_with(sampler, seventh_batch):
    settings = anyrank.RunSettings(batch=8, micro_batch=4)
    data = training_data(DataLoader(range(50), 4, sampler=sampler), settings)
    (batch,) = Loader(data, anyrank.World(), settings, 1, 48, workers=0).next_step()
    assert numbers_in(batch) == seventh_batch
