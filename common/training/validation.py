"""Means over a whole dataset, which are the same on any number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common.data.agreement import require_same_order
from common.data.data_loaders import batch_size_of, dataset_of
from common.data.listed import Listed
from common.data.streams.dataset import Stream
from common.distributed.chunks import in_chunks
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from common.step.batches import Short, to_device
from common.step.context import autocast_for
from common.step.seeds import seed_for, seeded

# From a batch to named values, with a row for each of its items or tokens.
Measure = Callable[[Any], Mapping[str, Tensor]]


def means_over(
    data: object,
    measure: Measure,
    world: World,
    settings: RunSettings,
    modules: Iterable[nn.Module],
    interruptible: bool = True,
    around_chunk: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> dict[str, float]:
    """Every item once, in fixed chunks that are seeded by their position."""
    dataset = dataset_of(data, settings, world)
    if isinstance(dataset, Stream):
        raise Refusal(
            "A stream cannot be shared between ranks to evaluate on.",
            "Give a list of its items, such as list(itertools.islice(stream, 5000)), or shards.",
        )
    size = (batch_size_of(data) if isinstance(data, DataLoader) else None) or settings.micro_batch
    count, order = len(dataset), dataset.sample_order
    if listing := order.first if isinstance(order, Listed) else None:
        world.retry_on_peer_loss(lambda: require_same_order(order, world))
        count, size = len(listing), 1
    if not count:
        raise Refusal("The data to evaluate on holds no samples.", "Check how it is made.")

    def sums_of(chunk: range) -> dict[str, tuple[float, int]]:
        position = (settings.seed, "evaluation", chunk.start)
        with around_chunk():
            rng = np.random.default_rng(seed_for(*position))
            batch = dataset.read_micro_batch(listing[chunk[0]] if listing else np.array(chunk), rng)
            if isinstance(batch, Short):
                if not batch.size:
                    return {}
                batch = batch.data
            with seeded(world.device, *position), autocast_for(settings.precision, world.device):
                values = measure(to_device(batch, world.device))
        _require_rows(values)
        return {name: (float(rows.double().sum()), rows.numel()) for name, rows in values.items()}

    totals: dict[str, tuple[float, int]] = {}
    with torch.no_grad(), _in_eval_mode(modules):
        for sums in in_chunks(world, "evaluating", count, size, sums_of, interruptible):
            for name, (total, count) in sums.items():
                earlier = totals.get(name, (0.0, 0))
                totals[name] = (earlier[0] + total, earlier[1] + count)
    return {name: total / count if count else np.nan for name, (total, count) in totals.items()}


def _require_rows(values: object) -> None:
    if not (isinstance(values, Mapping) and values):
        raise Refusal("measure must return a dictionary of tensors.", 'Return {"loss": losses}.')
    for name, rows in values.items():
        if not (isinstance(rows, Tensor) and rows.ndim):
            raise Refusal(
                f"measure gave one number for '{name}', and a mean of means is not the mean.",
                'Give a row for each item or token, as a loss does with reduction="none".',
            )


@contextmanager
def _in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    modes = {inner: inner.training for module in modules for inner in module.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
