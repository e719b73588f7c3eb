"""What the checks on users' code add to a step of 288 tensors with hardly any arithmetic."""

import statistics
import tempfile
import time

import torch
from torch import nn

import anyrank
from common.checks.hidden_state import HiddenState
from common.checks.inner_loop import InnerLoop
from common.checks.witness import Witnesses

_LAYERS, _WARM_UP, _STEPS = 24, 10, 400


def seconds_of_steps(micro_batches: int, folder: str) -> dict[bool, list[float]]:
    """The thread's CPU time for each step, by whether it was checked. They take turns."""
    size = {"batch": 2 * micro_batches, "micro_batch": 2, "steps": _WARM_UP + 2 * _STEPS}
    quiet = {"save_share": 0, "log_every": 0, "data": {"workers": 0}}
    seconds: dict[bool, list[float]] = {True: [], False: []}
    with anyrank.Run(run_dir=folder, **size, **quiet) as run:
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(_LAYERS)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        run.track(model=model, optimizer=optimizer)
        steps = run.steps(torch.randn(64, 4, 8))
        loop, began = steps._loop, time.thread_time()
        checked = loop.hooks
        unchecked = tuple(
            h for h in checked if not isinstance(h, InnerLoop | Witnesses | HiddenState)
        )
        for step in steps:
            for x in step.micro_batches():
                step.backward(model(x).square().mean())
            step.clip_grad_norm(1.0)
            optimizer.step()
            if step.index >= _WARM_UP:
                seconds[loop.hooks is checked].append(time.thread_time() - began)
                loop.hooks = unchecked if loop.hooks is checked else checked
            began = time.thread_time()
    return seconds


if __name__ == "__main__":
    torch.set_num_threads(1)
    for count in (1, 4):
        with tempfile.TemporaryDirectory() as scratch:
            times = seconds_of_steps(count, scratch)
        ratios = [on / off for on, off in zip(times[True], times[False], strict=False)]
        print(
            f"{count} micro-batch(es): {1000 * statistics.median(times[False]):.1f} ms without the "
            f"checks; with them, {statistics.median(ratios):.4f} times that by the median, and "
            f"{sum(times[True]) / sum(times[False]):.4f} in all"
        )
