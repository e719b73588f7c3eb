"""The host's work in a step: a model of 1,088 parameters, with anyrank and in a plain loop."""

import copy
import itertools
from functools import partial
from typing import cast

import torch
from torch.utils.data import DataLoader, TensorDataset

from anyrank import World
from benchmarks.speed.live import live_run
from benchmarks.speed.stack import STACK, Stack, adam, plain_step
from benchmarks.speed.timing import interleave, ratio, spread, timed

_ROWS, _STEPS, _ROUNDS = 16, 100, 30


def compare(micro_batches: int) -> None:
    size = [f"micro_batch={_ROWS}", f"batch={micro_batches * _ROWS}", "data.workers=0"]
    with live_run(STACK, None, size, World()) as live:
        model = cast(Stack, live.trainer)
        rows = model.data.rows
        loader = DataLoader(TensorDataset(rows), _ROWS, shuffle=True)
        loaded = (batch for _ in itertools.count() for (batch,) in loader)
        readers = {
            "a plain loop": lambda: [
                rows[torch.randint(len(rows), [_ROWS])] for _ in range(micro_batches)
            ],
            "one with a DataLoader": lambda: list(itertools.islice(loaded, micro_batches)),
        }
        steps = {"ours": partial(timed, live.advance, model.device, _STEPS)}
        for name, read in readers.items():
            network = copy.deepcopy(model.network)
            steps[name] = partial(
                timed, plain_step(network, adam(network), read), model.device, _STEPS
            )
        seconds = interleave(steps, _ROUNDS)
    print(f"{micro_batches} micro-batch(es): {1000 * spread(seconds['ours'])['median']:.2f} ms")
    for name in readers:
        times = "{median:.2f} ({low:.2f} to {high:.2f})".format(
            **ratio(seconds["ours"], seconds[name])
        )
        print(f"  over {name}: {times}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for count in (1, 4):
        compare(count)
