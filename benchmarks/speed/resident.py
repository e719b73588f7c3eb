"""Under torchrun: by how many copies of the parameters each rank's resident peak grows."""

import resource
import shutil
import sys
import tempfile

import psutil
import torch
from torch import nn

import anyrank

_WIDTH, _LAYERS = 3072, 5


def main(deterministic: bool) -> None:
    sizes = {"batch": 14, "micro_batch": 1, "steps": 5, "data": {"workers": 0}}
    folder = f"{tempfile.gettempdir()}/anyrank-resident-{psutil.Process().ppid()}"
    with anyrank.Run(run_dir=folder, device="cpu", deterministic=deterministic, **sizes) as run:
        torch.optim.Adam([torch.zeros(1)])  # The first one imports torch's compiler.
        before = psutil.Process().memory_info().rss
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(torch.randn(64, _WIDTH)):
            for x in step.micro_batches():
                step.backward(model(x).square().mean())
            optimizer.step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    copies = (peak - before) / sum(parameter.nbytes for parameter in model.parameters())
    print(f"Rank {run.world.rank}: {copies:.2f} copies of the parameters")
    if run.is_main:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main("--deterministic" in sys.argv)
