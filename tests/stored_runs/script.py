"""Wrote script-format-2: a frozen base, tied weights, helpers, and values that are no tensors."""

import torch
from torch import nn

import anyrank

run = anyrank.Run(batch=4, micro_batch=2, steps=5, log_every=1, data={"workers": 0})
base = nn.Linear(128, 128).requires_grad_(False)
model = nn.Sequential(base, nn.Linear(128, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
model[4].weight = model[2].weight
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
average = torch.optim.swa_utils.AveragedModel(model[1])
notes = {"total": 0.0, 3: (float("inf"), b"x"), "seen": set()}
run.track(model=model, optimizer=optimizer, schedule=schedule, average=average, notes=notes)

for step in run.steps(torch.linspace(-1, 1, 1280).view(10, 128)):
    for x in step.micro_batches():
        step.backward((model(x) - x[:, :4]).square().mean())
    optimizer.step()
    schedule.step()
    average.update_parameters(model[1])
    notes["total"] += step.loss
    notes["seen"].add(step.index)
    step.log("total", notes["total"] + len(notes["seen"]))
    step.log("rate", schedule.get_last_lr()[0])
    step.log("average", average.module.weight.norm())
