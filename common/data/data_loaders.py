"""What a torch DataLoader means: its dataset, its collate function and its sampler's order."""

import logging
import os
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from common.data.dataset import Dataset
from common.data.order import Weighted
from common.data.shards.dataset import Shards
from common.data.streams.dataset import Stream
from common.data.torch_data import TorchData
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings

log = logging.getLogger("anyrank")


def training_data(data: object, settings: RunSettings, world: World | None = None) -> Dataset:
    if isinstance(data, torch_data.DataLoader):
        size = batch_size_of(data)
        if size not in (settings.batch, settings.micro_batch):
            raise Refusal(
                f"The DataLoader's batch size is {size}, but the run's batch is {settings.batch} "
                f"and its micro_batch {settings.micro_batch}.",
                "Give it run.settings.micro_batch, or pass its dataset instead.",
            )
        if data.worker_init_fn:
            log.warning("The DataLoader's worker_init_fn is not called. Seeding is taken care of.")
    return dataset_of(data, world)


def dataset_of(data: object, world: World | None = None) -> Dataset:
    """Call this on every rank of the `world`."""
    if isinstance(data, str | os.PathLike):
        data = Shards(data)
    if isinstance(data, Shards):
        data.open(world or World())
    if isinstance(data, Dataset):
        return data
    inner = data.dataset if isinstance(data, torch_data.DataLoader) else data
    if any(kind.__module__.startswith("webdataset.") for kind in type(inner).__mro__):
        raise Refusal(
            "webdataset's own readers split, shuffle and batch in ways that cannot be resumed.",
            "Give anyrank.Shards(urls, transform), which reads the same files.",
        )
    if not isinstance(data, torch_data.DataLoader):
        return Stream(data) if isinstance(data, torch_data.IterableDataset) else TorchData(data)
    batch_size_of(data)
    if isinstance(data.dataset, torch_data.IterableDataset):
        stream = Stream(data.dataset, collate=data.collate_fn)
        stream.usual_workers = data.num_workers
        return stream
    sampler: Any = data.batch_sampler.sampler  # type: ignore[union-attr]
    dataset, kind = data.dataset, type(sampler)
    if kind is torch_data.SubsetRandomSampler:
        dataset = torch_data.Subset(dataset, [int(index) for index in sampler.indices])
    shuffles = getattr(sampler, "shuffle", kind is not torch_data.SequentialSampler)
    # transformers' samplers, which need not be imported to be known.
    groups = kind.__name__ in ("LengthGroupedSampler", "DistributedLengthGroupedSampler")
    found = TorchData(
        dataset, data.collate_fn, shuffle=shuffles, lengths=sampler.lengths if groups else None
    )
    found.usual_workers, count = data.num_workers, len(found)
    if kind is torch_data.WeightedRandomSampler:
        found.sample_order = Weighted(sampler.weights, count, len(sampler), sampler.replacement)
    elif kind is torch_data.RandomSampler:
        if sampler.replacement or len(sampler) != count:
            replacement = sampler.replacement or len(sampler) > count
            found.sample_order = Weighted(np.ones(count), count, len(sampler), replacement)
    elif not groups and kind not in _PLAIN_SAMPLERS:
        raise _unknown(kind)
    return found


def batch_size_of(loader: torch_data.DataLoader[Any]) -> int:
    if loader.batch_sampler is None:
        raise Refusal(
            "This DataLoader makes no batches.", "Give it a batch_size, and single items."
        )
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        raise _unknown(type(loader.batch_sampler))
    return loader.batch_sampler.batch_size


_PLAIN_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.SubsetRandomSampler,
    torch_data.DistributedSampler,
)


def _unknown(sampler: type) -> Refusal:
    return Refusal(
        f"The order of the sampler {sampler.__name__} cannot be computed from a position, which "
        "resuming needs.",
        "Use anyrank.TorchData(dataset, collate, shuffle=..., weights=... or lengths=...).",
    )
