"""The host's work in a step of an own loop, over a plain loop's. There is hardly any arithmetic."""

import copy
import operator
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import anyrank
from common.step.phase import Phase

_WARM_UP, _ROWS = 10, 2
# Layers, micro-batches, --deterministic, and the steps to time.
_CASES = ((1, 1, False, 1500), (24, 1, False, 200), (24, 4, False, 60), (24, 4, True, 60))


def plain_step(model: nn.Module, optimizer: Any, data: Tensor, micro_batches: int) -> None:
    optimizer.zero_grad()
    for _ in range(micro_batches):
        x = data[torch.randint(len(data), [_ROWS])].to(next(model.parameters()).device)
        (model(x).square().mean() / micro_batches).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


@contextmanager
def own_loop(
    layers: int, micro_batches: int, mark: Callable[[str], object] = str, **settings: Any
) -> Iterator[tuple[Any, Any]]:
    """Gives a function that takes one step with anyrank, and one that takes it without."""
    settings |= {"batch": _ROWS * micro_batches, "micro_batch": _ROWS, "steps": 10**6}
    settings |= {"save_share": 0, "data": {"workers": 0}}
    with tempfile.TemporaryDirectory() as folder, anyrank.Run(run_dir=folder, **settings) as run:
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(layers)))
        twin, data = copy.deepcopy(model.to(run.device)), torch.randn(4096, 4, 8)
        ours, theirs = (torch.optim.AdamW(m.parameters(), fused=True) for m in (model, twin))
        run.track(model=model, optimizer=ours)

        def loop() -> Iterator[None]:
            for step in run.steps(data):
                for x in step.micro_batches():
                    mark("launch")
                    step.backward(model(x).square().mean())
                mark("update")
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                ours.step()
                mark("updated")
                yield

        steps = loop()
        yield steps.__next__, lambda: plain_step(twin, theirs, data, micro_batches)
        run.finish()


def compare(layers: int, micro_batches: int, deterministic: bool, count: int) -> None:
    seconds: tuple[list[float], ...] = [], []
    with own_loop(layers, micro_batches, deterministic=deterministic, device="cpu") as steps:
        for _ in range(_WARM_UP + count):
            for times, step in zip(seconds, steps, strict=True):
                began = time.thread_time()
                step()
                times.append(time.thread_time() - began)
    ours, plain = (times[_WARM_UP:] for times in seconds)
    print(
        f"{layers} layer(s), {micro_batches} micro-batch(es){', deterministic' * deterministic}: "
        f"{sum(ours) / sum(plain):.3f} in all, "
        f"{statistics.median(a / b for a, b in zip(ours, plain, strict=True)):.3f} by the median "
        f"({1000 * statistics.mean(ours):.2f} ms, {1000 * statistics.mean(plain):.2f} ms)"
    )


def idle_time(layers: int) -> None:
    """A GPU has nothing to do after the wait, and then only the update until the next launch."""
    marks: dict[str, list[float]] = defaultdict(list)
    summarize = Phase._summarize

    def mark(name: str) -> None:
        marks[name].append(time.thread_time())

    def waited(*arguments: Any) -> Any:
        summaries = summarize(*arguments)
        mark("wait")
        return summaries

    with (
        mock.patch.object(Phase, "_summarize", waited),
        own_loop(layers, 1, mark, device="cpu") as (ours, _),
    ):
        for _ in range(100):
            ours()
    first, then = (
        1000 * statistics.median(map(operator.sub, ends, marks[start]))
        for start, ends in (("wait", marks["update"]), ("updated", marks["launch"][1:]))
    )
    print(f"{layers} layer(s): {first:.2f} ms to the update, {then:.2f} ms to the next micro-batch")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in _CASES:
        compare(*case)
    for count in (1, 24):
        idle_time(count)
