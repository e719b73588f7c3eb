"""A training loop of your own. Replace the data, the model and the loss.

anyrank run my_loop.py --nproc 2
anyrank verify my_loop.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

import anyrank

# First, since it seeds everything that follows. Flags such as --steps lie over these keywords.
run = anyrank.Run(batch=64, micro_batch=16, steps=1000)

inputs = torch.randn(4096, 8)
train, held_out = random_split(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), [0.9, 0.1])
model = nn.Sequential(nn.Linear(8, 128), nn.SiLU(), nn.Linear(128, 1)).to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 400, 0.3)
run.track(model=model, optimizer=optimizer, scheduler=scheduler)  # Saved, and restored here.


def errors(batch: list[Tensor]) -> dict[str, Tensor]:
    x, y = batch
    return {"error": (model(x) - y).square()}


for step in run.steps(train):
    # Each rank runs this body for other micro-batches: log through `step`, and keep no sums here.
    for x, y in step.micro_batches():
        step.backward(F.mse_loss(model(x), y))
    optimizer.step()
    scheduler.step()
    if step.every(200):
        run.evaluate(held_out, errors, best="error")
