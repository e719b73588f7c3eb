"""The host's work in a step of an own loop, over a plain loop's. There is hardly any arithmetic."""

import copy
import operator
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import anyrank
from common.step.summary import summarize

Marks = dict[str, list[float]]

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


def in_turns(
    layers: int, micro_batches: int, steps: int, mark: Callable[[str], object], **settings: Any
) -> None:
    """Takes a step with anyrank, and one without, in turn. It calls `mark` as each part begins."""
    settings |= {"batch": _ROWS * micro_batches, "micro_batch": _ROWS, "steps": steps + 1}
    settings |= {"save_share": 0, "data": {"workers": 0}}
    with tempfile.TemporaryDirectory() as folder, anyrank.Run(run_dir=folder, **settings) as run:
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(layers)))
        twin, data = copy.deepcopy(model.to(run.device)), torch.randn(4096, 4, 8)
        ours, theirs = (torch.optim.AdamW(m.parameters(), fused=True) for m in (model, twin))
        run.track(model=model, optimizer=ours)
        for step in run.steps(data):
            for x in step.micro_batches():
                mark("launch")
                step.backward(model(x).square().mean())
            mark("update")
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            ours.step()
            # A first step in which the twin changed would be refused, since that is not tracked.
            if step.index:
                mark("plain")
                plain_step(twin, theirs, data, micro_batches)
                mark("ours")


def clock_times(layers: int, micro_batches: int, steps: int, **settings: Any) -> Marks:
    marks: Marks = defaultdict(list)

    def mark(name: str) -> None:
        marks[name].append(time.thread_time())

    def waited(*arguments: Any) -> Any:
        summaries = summarize(*arguments)
        mark("wait")
        return summaries

    with mock.patch("common.step.phase.summarize", waited):
        in_turns(layers, micro_batches, _WARM_UP + steps, mark, device="cpu", **settings)
    return {name: times[-steps:] for name, times in marks.items()}


def compare(layers: int, micro_batches: int, deterministic: bool, steps: int) -> None:
    marks = clock_times(layers, micro_batches, steps, deterministic=deterministic)
    ours = list(map(operator.sub, marks["plain"][1:], marks["ours"]))
    plain = list(map(operator.sub, marks["ours"][1:], marks["plain"][1:]))
    print(
        f"{layers} layer(s), {micro_batches} micro-batch(es){', deterministic' * deterministic}: "
        f"{sum(ours) / sum(plain):.3f} in all, "
        f"{statistics.median(a / b for a, b in zip(ours, plain, strict=True)):.3f} by the median "
        f"({1000 * statistics.mean(ours):.2f} ms, {1000 * statistics.mean(plain):.2f} ms)"
    )


def idle_time(layers: int) -> None:
    """A GPU has nothing to do after the wait, and then only the update until the next launch."""
    marks = clock_times(layers, 1, 100)
    first, then = (
        1000 * statistics.median(map(operator.sub, ends, marks[start]))
        for start, ends in (("wait", marks["update"]), ("ours", marks["launch"][1:]))
    )
    print(f"{layers} layer(s): {first:.2f} ms to the update, {then:.2f} ms to the next micro-batch")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in _CASES:
        compare(*case)
    for count in (1, 24):
        idle_time(count)
