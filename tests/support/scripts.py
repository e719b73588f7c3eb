"""Own loops, run in this process."""

import torch
from torch import nn

import anyrank

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


def start(run_dir, steps=4, **settings):
    usual = {"batch": 8, "micro_batch": 2, "log_every": 1, "data": {"workers": 0}}
    usual["save_share"] = 0  # Or a machine that stalls would add a checkpoint.
    return anyrank.Run(run_dir=run_dir, steps=steps, **usual | settings)


def network():
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)


def tracked(run, model=None):
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run.track(model=model, optimizer=optimizer)
    return model, optimizer


def fit(step, model, *optimizers):
    for x in step.micro_batches(*optimizers):
        step.backward((model(x) - x).square().mean())


def loop(run_dir, steps=4, build=lambda model: {}, each=lambda step, parts: None, **settings):
    """`build` gives further parts, or another optimiser. `each` is called at the end of a step."""
    with start(run_dir, steps, **settings) as run:
        parts = {"model": network()}
        parts |= build(parts["model"])
        if "optimizer" not in parts:
            parts["optimizer"] = torch.optim.Adam(parts["model"].parameters(), 0.01)
        run.track(**parts)
        for step in run.steps(X):
            fit(step, parts["model"])
            parts["optimizer"].step()
            each(step, parts)
    return parts
