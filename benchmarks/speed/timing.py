"""Timing that survives a machine whose speed drifts: contestants take turns."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict

import torch

# Does its work once, and returns the seconds that count.
Contestant = Callable[[], float]


class Spread(TypedDict):
    median: float
    low: float
    high: float


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)
    return {"median": statistics.median(ordered), "low": ordered[0], "high": ordered[-1]}


def ratio(above: list[float], below: list[float]) -> Spread:
    """Round by round, so that the drift cancels."""
    return spread(a / b for a, b in zip(above, below, strict=True))


def interleave(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, list[float]]:
    """After a round to warm up. The order turns round each time, so that no place is favoured."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(rounds + 1):
        for name in list(contestants)[:: -1 if turn % 2 else 1]:
            seconds[name].append(contestants[name]())
    return {name: values[1:] for name, values in seconds.items()}


def timed(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Seconds for each repeat, including what it left queued on a GPU."""
    _drain(device)
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    _drain(device)
    return (time.perf_counter() - began) / repeats


def matrix_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """GFLOP/s of a square matrix product."""
    side, repeats = (2048, 2) if device.type == "cpu" else (8192, 10)
    matrix = torch.rand(side, side, device=device, dtype=dtype)
    product = matrix @ matrix
    return 2 * side**3 / timed(lambda: torch.mm(matrix, matrix, out=product), device, repeats) / 1e9


def _drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
