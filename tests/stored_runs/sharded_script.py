"""The script of script-format-3. It must stay as it is."""

import torch
from torch import nn

import anyrank

run = anyrank.Run(batch=6, micro_batch=2, steps=3, log_every=1, deterministic=True)
base = nn.Linear(4, 3400).requires_grad_(False)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), base, nn.AdaptiveAvgPool1d(5))
model = run.shard(model.append(nn.Linear(5, 1)), blocks=[nn.Linear])
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.1)
run.track(model=model, optimizer=optimizer)

for step in run.steps(torch.randn(12, 4)):
    for x in step.micro_batches():
        step.backward((model(x) - x[:, :1]).square().mean())
    optimizer.step()
