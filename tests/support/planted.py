"""A loop over pictures in files, whose loss is large for one that is far brighter than the rest."""

import argparse
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import anyrank

BAD = "017.png"


def plant(folder, count=120):
    folder.mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(20, size=(count, 8, 8))):
        name = f"{number:03}.png"
        Image.fromarray(pixels.astype(np.uint8) + 230 * (name == BAD)).save(folder / name)
    return folder


class Files:
    def __init__(self, folder, raises):
        self.paths, self.raises = sorted(folder.iterdir()), raises

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        assert not (self.raises and self.paths[index].name == BAD), "unreadable"
        return torch.from_numpy(np.array(Image.open(self.paths[index])))[None] / 25


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fault", default="")
    parser.add_argument("--rank", default="1")
    parser.add_argument("--since", type=int, default=1)
    options = parser.parse_args()
    fault = options.fault if options.rank in (os.environ.get("RANK", "0"), "all") else ""
    run = anyrank.Run(batch=6, micro_batch=2, steps=20, seed=4, data={"workers": 0}, save_share=0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Dropout(0.05), nn.Conv2d(4, 1, 1))
    model.to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.5)
    run.track(model=model, optimizer=optimizer)
    own = random.SystemRandom()
    for step in run.steps(Files(options.folder, fault == "unreadable")):
        now = fault if step.index + 1 >= options.since else ""
        time.sleep(0.1 * (now == "slow"))
        for x in step.micro_batches():
            x += own.random() * (now == "random") + (torch.rand(()) if now == "draws" else 0)
            assert not (now == "raises" and x.max() > 5), "too bright"
            step.backward((model(x) - x).square().mean())
            if run.is_main:
                step.log("only on rank 0", 1)
            if now == "last-bit":
                model[0].weight.grad.view(torch.int32)[0, 0, 0, 0] ^= 1
        step.log("loss again", step.loss)
        optimizer.step()
    print("After the loop.")


if __name__ == "__main__":
    main()
