"""Wrote script-attributes: modes, attributes, generators and nested helpers, with a witness."""

import numpy as np
import torch
from torch import nn

import anyrank


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.alpha = 0, 1.0
        self.register_buffer("shift", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.calls += 1
        return self.alpha * x / self.calls + self.shift


run = anyrank.Run(batch=4, micro_batch=2, steps=4, save_every=3, log_every=1, data={"workers": 0})
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Fading())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]
rng, generator = np.random.default_rng(1), torch.Generator().manual_seed(2)
run.track(model=model, optimizer=optimizer, schedules=schedules, rng=rng, generator=generator)

for step in run.steps(torch.linspace(-1, 1, 40).view(10, 4)):
    for x in step.micro_batches():
        step.backward((model(x) - x).square().mean())
    optimizer.step()
    schedules[0].step()
    model[2].alpha *= rng.random()
    model[2].shift += torch.rand(4, generator=generator)
    if step.index == 1:
        model[1].eval()
    step.log("state", model[2].alpha + model[2].shift.sum() + schedules[0].get_last_lr()[0])
