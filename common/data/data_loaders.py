"""What a torch DataLoader means: its dataset, its collate function and its sampler's order."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from common.data.dataset import Dataset
from common.data.listed import Listed
from common.data.order import ByLength, InOrder, SampleOrder, Weighted
from common.data.samplers import make_whole
from common.data.shards.dataset import Shards
from common.data.streams.dataset import Stream
from common.data.torch_data import TorchData
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from common.step.seeds import seeded
from common.torch_internals import as_the_only_worker

# Their own __iter__ gives what torch's does.
_PLAIN_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")
# transformers' samplers, which need not be imported to be known.
_BY_LENGTH = ("LengthGroupedSampler", "DistributedLengthGroupedSampler")
# The attribute of a DistributedSampler that notes that it has told the length of a share.
_TOLD = "_anyrank_told_share_of"


def training_data(data: object, settings: RunSettings, world: World | None = None) -> Dataset:
    dataset = dataset_of(data, settings, world)
    if isinstance(dataset, LoaderData):
        dataset.make_samplers_whole()
    size = batch_size_of(data) if isinstance(data, DataLoader) else None
    if size and not (size % settings.micro_batch == settings.batch % size == 0):
        order = dataset.sample_order
        if isinstance(order, Listed) and np.diff(order.first.bounds).max() != size:
            return dataset  # A sampler's own batch_size may be a limit, or count something else.
        raise Refusal(
            f"The DataLoader's batch size is {size}, but the run's batch is {settings.batch} "
            f"and its micro_batch {settings.micro_batch}.",
            "Give it run.settings.micro_batch, or pass its dataset instead.",
        )
    return dataset


def dataset_of(data: object, settings: RunSettings, world: World | None = None) -> Dataset:
    """Call this on every rank of the `world`."""
    if isinstance(data, str | os.PathLike):
        data = Shards(data)
    if isinstance(data, Shards):
        data.open(world or World())
    if isinstance(data, Dataset):
        return data
    inner = data.dataset if isinstance(data, DataLoader) else data
    if any(kind.__module__.startswith("webdataset.") for kind in type(inner).__mro__):
        raise Refusal(
            "webdataset's own readers split, shuffle and batch in ways that cannot be resumed.",
            "Give anyrank.Shards(urls, transform), which reads the same files.",
        )
    if not isinstance(data, DataLoader):
        return Stream(data) if isinstance(data, torch_data.IterableDataset) else TorchData(data)
    _require_plain(data)
    if not isinstance(data.dataset, torch_data.IterableDataset):
        return LoaderData(data, settings)
    _initialize_worker(data)
    stream = Stream(data.dataset, collate=data.collate_fn)
    stream.usual_workers = data.num_workers
    return stream


def allow_distributed_samplers() -> None:
    """They ask torch.distributed for their rank, which fails where one process runs alone."""
    torch_data.distributed.dist = SimpleNamespace(  # type: ignore[assignment]
        is_available=dist.is_available,
        get_world_size=lambda: dist.get_world_size() if dist.is_initialized() else 1,
        get_rank=lambda: dist.get_rank() if dist.is_initialized() else 0,
    )
    torch_data.DistributedSampler.__len__ = _noted_length  # type: ignore[method-assign]


def _noted_length(self: Any) -> int:
    """The share stays, since the script may be going to iterate over this sampler by itself."""
    if self.num_replicas > 1:
        vars(self)[_TOLD] = self.num_replicas
    return self.num_samples


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


class LoaderData(TorchData):
    """Every reader is worker 0 of 1, so that their number changes nothing."""

    def __init__(self, loader: DataLoader[Any], settings: RunSettings) -> None:
        super().__init__(loader.dataset, loader.collate_fn)
        self.loader, self.usual_workers = loader, loader.num_workers
        self._initialized_in: int | None = None
        if not self._take_a_known_order():
            self.sample_order = Listed(loader.batch_sampler, len(self), settings)

    @property
    def changeable(self) -> dict[str, object]:
        is_listed = isinstance(self.sample_order, Listed)
        sampler = None if is_listed else self.loader.batch_sampler
        return super().changeable | {"collate": self.loader.collate_fn, "sampler": sampler}

    @property
    def details(self) -> dict[str, str]:
        if not isinstance(order := self.sample_order, Listed):
            return {}
        first, per_step = order.first, order.settings.batch // order.unit
        sizes = f"{len(first):,} batches of up to {np.diff(first.bounds).max():,} items"
        return {"Sampler": f"{order.name}: {sizes} in the first epoch; {per_step} of them a step"}

    def make_samplers_whole(self) -> None:
        """So that len(loader) does not depend on the number of processes."""
        if isinstance(order := self.sample_order, Listed):
            counts = [(sampler, len(sampler.dataset)) for sampler in order.epochs.distributed]
        else:
            counts = [(getattr(self.loader.batch_sampler, "sampler", None), len(self))]
        for sampler, count in counts:
            if not isinstance(sampler, torch_data.DistributedSampler):
                continue
            if shares := vars(sampler).get(_TOLD):
                raise Refusal(
                    f"The script has taken the length of a {type(sampler).__name__} or its "
                    f"DataLoader, which was that of one share of {shares}. What follows from it, "
                    "such as a schedule, would depend on the number of processes.",
                    "anyrank shares the samples out. Make the sampler with num_replicas=1 and "
                    "rank=0, or give the DataLoader shuffle=True instead.",
                )
            make_whole(sampler, count)

    def follow_changes(self) -> None:
        super().follow_changes()
        self.collate = self.loader.collate_fn
        if not isinstance(self.sample_order, Listed):
            self._take_a_known_order()

    def read_micro_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Any:
        if self._initialized_in != os.getpid():
            self._initialized_in = os.getpid()
            _initialize_worker(self.loader)
        return super().read_micro_batch(indices, rng)

    def _items(self, wanted: Any) -> Any:
        # Not round the collate function, which would then put its tensors into /dev/shm.
        with as_the_only_worker(self.loader.dataset):
            return super()._items(wanted)

    def _take_a_known_order(self) -> bool:
        """These are functions of the position, which need no listing."""
        batches, dataset = self.loader.batch_sampler, self.loader.dataset
        if type(batches) is not torch_data.BatchSampler:
            return False
        sampler: Any = batches.sampler
        kind, count = type(sampler), len(dataset)  # type: ignore[arg-type]
        order: SampleOrder | None = None
        if kind is torch_data.SubsetRandomSampler:
            dataset = torch_data.Subset(dataset, [int(index) for index in sampler.indices])
            order = SampleOrder()
        elif kind is torch_data.WeightedRandomSampler:
            order = Weighted(sampler.weights, count, len(sampler), sampler.replacement)
        elif kind.__name__ in _BY_LENGTH and kind.__module__.startswith("transformers."):
            order = ByLength(sampler.lengths, count)
        elif kind is torch_data.DistributedSampler and len(sampler.dataset) == count:
            order = SampleOrder() if sampler.shuffle else InOrder()
        elif kind is torch_data.SequentialSampler and len(sampler) == count:
            order = InOrder()
        elif kind is torch_data.RandomSampler and len(sampler.data_source) == count:
            if not sampler.replacement and len(sampler) > count:
                self.unlisted_order = Weighted(np.ones(count), count, len(sampler))
            elif sampler.replacement or len(sampler) < count:
                order = Weighted(np.ones(count), count, len(sampler), sampler.replacement)
            else:
                order = SampleOrder()
        if order:
            self.sample_order, self.dataset = order, dataset
        return bool(order)


def _require_plain(loader: DataLoader[Any]) -> None:
    for name in ("__iter__", "_get_iterator"):
        owner = next(kind for kind in type(loader).__mro__ if name in vars(kind))
        if not owner.__module__.startswith(_PLAIN_LOADERS):
            raise Refusal(
                f"{owner.__name__} has its own {name}, which anyrank cannot run from a position.",
                "Give a plain DataLoader, and move that code to its collate_fn or the inner loop.",
            )
    if loader.batch_sampler is None:
        raise Refusal(
            "This DataLoader makes no batches.", "Give it a batch_size, and single items."
        )


def _initialize_worker(loader: DataLoader[Any]) -> None:
    if loader.worker_init_fn:
        cpu = torch.device("cpu")
        with seeded(cpu, "worker"), _keeping_threads(), as_the_only_worker(loader.dataset):
            loader.worker_init_fn(0)


@contextmanager
def _keeping_threads() -> Iterator[None]:
    """This may be the training process, which such a function often confines."""
    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
