"""A digest of data that has no fingerprint, by which a later start can tell other data."""

import hashlib
import time
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch.utils import data as torch_data

from common.data.agreement import digest_of_batch, reading_digests
from common.data.dataset import Dataset

_SECONDS = 0.3
_MOST_BYTES = 1 << 30
_ORDER_POSITIONS = 4096


class Probe(BaseModel):
    """The digest of `chunks` random chunks of `size` items, and of what lies in memory."""

    size: int
    chunks: int
    digest: str
    # Transforms may round otherwise on another processor or torch release.
    platform: str


def probe(data: Dataset, size: int, workers: int, like: Probe | None = None) -> Probe:
    """Reads as much as `like` did, or else as much as a moment allows."""
    size, deadline = like.size if like else size, time.monotonic() + _SECONDS
    starts, digests = range(0, len(data), size), []
    with reading_digests(data, size, workers, may_fail=True) as digest_at:
        for start in starts[: like.chunks] if like else starts:
            digests.append(digest_at(start))
            if not like and time.monotonic() > deadline:
                break
    order = data.sample_order.indices(0, len(data), range(size * (_ORDER_POSITIONS // size)), size)
    whole = digest_of_batch([digests, order, _in_memory(getattr(data, "dataset", None))])
    return Probe(
        size=size,
        chunks=len(digests),
        digest=hashlib.sha256(whole.encode()).hexdigest()[:16],
        platform=f"{torch.backends.cpu.get_cpu_capability()} {torch.__version__}",
    )


def _in_memory(dataset: Any) -> list[Any]:
    """The arrays that decide its items. With them, even one other item shows."""
    if isinstance(dataset, torch_data.Subset):
        return [np.asarray(dataset.indices), _in_memory(dataset.dataset)]
    if isinstance(dataset, torch_data.ConcatDataset):
        return list(map(_in_memory, dataset.datasets))
    if isinstance(dataset, torch_data.TensorDataset):
        return list(map(_in_memory, dataset.tensors))
    is_array = type(dataset) in (torch.Tensor, np.ndarray)
    return [dataset] if is_array and dataset.nbytes <= _MOST_BYTES else []
