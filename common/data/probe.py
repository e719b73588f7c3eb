"""A digest of data that has no fingerprint, by which a later start can tell other data."""

import hashlib
import itertools
import math
import re
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch.utils import data as torch_data

from common.data.agreement import digest_of_batch, reading_digests
from common.data.dataset import Dataset

_SECONDS = 0.3
_MOST_BYTES = 1 << 30
_MOST_MASSES = 32
_MOST_ROWS = 100_000
_ORDER_POSITIONS = 4096


class Probe(BaseModel):
    """Digests of `chunks` random chunks of `size` items, and of the arrays that lie in memory."""

    size: int
    chunks: int
    digest: str
    arrays: str
    # Transforms may round otherwise on another processor or torch release.
    platform: str
    masses: list[float | None] = []

    def differs_by_rounding(self, other: "Probe") -> bool:
        """As features may that a script computes anew at each start."""
        pairs = list(zip(self.masses, other.masses, strict=False))
        return bool(pairs) and all(a and b and math.isclose(a, b, rel_tol=1e-3) for a, b in pairs)


@cache
def processor() -> str:
    """Its model, since makers' libraries choose their kernels by more than its instructions."""
    model = re.search(r"^(model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{model and model[2]} {torch.backends.cpu.get_cpu_capability()}"


def probe(data: Dataset, size: int, workers: int, like: Probe | None = None) -> Probe:
    """Reads as much as `like` did, or else as much as a moment allows."""
    size, deadline = like.size if like else size, time.monotonic() + _SECONDS
    arrays = _short(_in_memory(getattr(data, "dataset", None)))
    starts, digests = range(0, len(data), size), []
    masses: list[float | None] = []
    with reading_digests(data, size, workers, True, masses) as digest_at:
        for start in starts[: like.chunks] if like else starts:
            digests.append(digest_at(start))
            if not like and time.monotonic() > deadline:
                break
    order = data.sample_order.indices(0, len(data), range(size * (_ORDER_POSITIONS // size)), size)
    return Probe(
        size=size,
        chunks=len(digests),
        digest=_short([digests, order]),
        arrays=arrays,
        platform=f"{processor()} {torch.__version__}",
        masses=masses[:_MOST_MASSES],
    )


def _short(value: object) -> str:
    return hashlib.sha256(digest_of_batch(value).encode()).hexdigest()[:16]


def _in_memory(dataset: Any) -> list[Any]:
    """The arrays that decide its items. With them, even one other item shows."""
    if isinstance(dataset, torch_data.Subset):
        return [np.asarray(dataset.indices), _in_memory(dataset.dataset)]
    if isinstance(dataset, torch_data.ConcatDataset):
        return list(map(_in_memory, dataset.datasets))
    return list(map(_arrays_in, (dataset, *getattr(dataset, "__dict__", {}).values())))


def _arrays_in(value: Any) -> list[Any]:
    rows = value[:_MOST_ROWS] if type(value) in (list, tuple) else [value]
    is_plain = (
        type(r) is torch.Tensor or (type(r) is np.ndarray and r.dtype != object) for r in rows
    )
    arrays = list(itertools.compress(rows, is_plain))
    return arrays if sum(array.nbytes for array in arrays) <= _MOST_BYTES else []
