"""An ordinary DistributedDataParallel script, with the three marked lines from anyrank.

torchrun --nproc_per_node=2 ddp_script.py [WEIGHTS]
srun python ddp_script.py [WEIGHTS]
"""

import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import anyrank  # 1

world = anyrank.bootstrap()  # 2, in place of init_process_group and set_device

torch.manual_seed(0)
inputs = torch.randn(512, 8)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = nn.Linear(8, 1).to(world.device)
if sys.argv[1:]:
    world.load_weights(model, sys.argv[1])  # 3, in place of load_state_dict(torch.load(...))

# Alone, there is no process group, and nothing to wrap.
wrapped = DistributedDataParallel(model) if world.size > 1 else model
optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
sampler: DistributedSampler[int] = DistributedSampler(data, world.size, world.rank)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for step, (x, y) in enumerate(DataLoader(data, 32, sampler=sampler)):
        loss = (wrapped(x.to(world.device)) - y.to(world.device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if world.is_main and step == 0:
            print(f"epoch {epoch} on {world.size} rank(s): loss {loss.item():.6f}")

if world.is_main:
    torch.save(wrapped.state_dict(), "weights.pt")
world.close()
