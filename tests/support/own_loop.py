"""A two-phase loop with batch norm, spectral norm, dropout, token weights and helpers."""

import argparse
import os
import time

import torch
from torch import nn

import anyrank

parser = argparse.ArgumentParser()
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--drift", type=float, default=0, help="makes every third score the best")
parser.add_argument("--fault", default="")
options = parser.parse_args()

run = anyrank.Run(batch=12, micro_batch=4, steps=8, log_every=1)
G = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4))
D = nn.utils.spectral_norm(nn.Linear(4, 1, bias=False))
G, D = G.to(run.device), D.to(run.device)
g, d = torch.optim.Adam(G.parameters(), 0.01), torch.optim.SGD(D.parameters(), 0.01, momentum=0.5)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(g, 50)
average = torch.optim.swa_utils.AveragedModel(G)
run.track(G=G, D=D, g=g, d=d, schedule=schedule)
if options.fault != "forgets":
    run.track(average=average)
data = torch.randn(50, 4)

for step in run.steps(data):
    time.sleep(options.pause)
    for x in step.micro_batches(d):
        (D(G(torch.randn_like(x))).mean() - D(x).mean()).backward()
        if options.fault == "scales-its-data-and-dies":
            x *= 2
    d.step()
    if options.fault == "scales-its-data-and-dies" and step.index == 2 and not run.is_main:
        os._exit(9)
    for x in step.micro_batches(g):
        scores = D(G(torch.randn_like(x)))[x[:, 0] > 0]
        step.backward(-scores.mean(), weight=len(scores))
    nn.utils.clip_grad_norm_(G.parameters(), 1)
    g.step()
    schedule.step()
    average.update_parameters(G)
    if step.every(2):
        bonus = options.drift * step.index * (step.index % 3 == 0)
        run.evaluate(data[:11], lambda x, less=bonus: {"gap": (G(x) - x).abs() - less}, best="gap")
    if step.index == 2 and options.fault == "raises" and not run.is_main:
        raise ValueError("the loop broke")
    assert (step.index, options.fault) != (2, "raises-on-all")
    if step.index == 2 and options.fault == "leaves" and not run.is_main:
        break

print("After the loop.")
assert options.fault != "fails-afterwards"
