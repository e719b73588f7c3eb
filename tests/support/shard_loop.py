"""A loop on shards or on a stream, with random flips."""

import sys
from pathlib import Path

import torch
from torch import nn

import anyrank
from common.data.shards.samples import collate_with_pictures


def flipped(sample):
    pixels = collate_with_pictures([sample.get("png") or sample["image"]])[0] / 255
    return (pixels.flip(2) if torch.rand(()) < 0.5 else pixels).flatten()


kind, folder = sys.argv[1], Path(sys.argv[2])
run = anyrank.Run(batch=48, micro_batch=12, steps=8, log_every=1)
model = nn.Linear(192, 192).to(run.device)
optimizer = torch.optim.Adam(model.parameters(), 0.001)
run.track(model=model, optimizer=optimizer)
if kind == "stream":
    from tests.support.shards import streamed

    data = anyrank.Stream(streamed(folder), flipped)
else:
    data = anyrank.Shards(folder, flipped)

for step in run.steps(data):
    for x in step.micro_batches(optimizer):
        step.backward((model(x) - x).square().mean())
    optimizer.step()
