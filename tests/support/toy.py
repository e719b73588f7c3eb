"""A trainer that takes milliseconds a step, yet asks for all that the methods ask for.

It has a lazy regulariser with double backward, two optimisers in one phase, a queue, a codebook
that is gathered first, a layer that joins later, one that only some micro-batches use, dropout,
and sequences of varying length. Its `fault` setting makes it misbehave.
"""

import os
import random
import signal
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from common.data.dataset import Dataset
from common.distributed.activity import long_work
from common.distributed.chunks import in_chunks
from common.nn.batch_norm import BatchNorm
from common.nn.spectral import Linear, SpectralNorm
from common.runs.scores import Evaluation, Goal
from common.settings.run import RunSettings
from common.settings.schema import Span
from common.step.effects import report
from common.training.command import main
from common.training.trainer import Trainer
from tests import simulated_cuda

CARD_ERRORS = {
    "ecc": "uncorrectable ECC error encountered",
    "asserts-on-the-card": "device-side assert triggered",
}


class ToySettings(RunSettings):
    steps: Span = 8
    batch: int = 12
    micro_batch: int = 2
    log_every: Span = 1
    lr: float = 0.01
    pause: float = 0.0
    fault: str = ""
    fault_rank: int = 1
    fault_steps: tuple[int, ...] = (3,)
    fault_seconds: float = 3600
    # The score after each step.
    errors: tuple[float, ...] = ()


class Sequences(Dataset):
    def __len__(self):
        return 50

    def read(self, indices, rng):
        length = int(rng.integers(2, 6))
        phases = torch.from_numpy(indices)[:, None, None] + torch.arange(length)[:, None]
        return {"values": torch.sin(phases * torch.arange(1.0, 5.0))}


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(40, 6))
        self.register_buffer("codes", torch.zeros(3, 4))
        self.register_buffer("uses", torch.zeros(3, dtype=torch.int64))

    def enqueue(self, keys):
        self.queue.copy_(torch.cat([self.queue, keys])[-len(self.queue) :])

    def draw_codes(self, frames):
        self.codes.copy_(frames[torch.randperm(len(frames))[:3]])

    def count(self, nearest):
        self.uses += nearest.bincount(minlength=3)


class Toy(Trainer):
    name = "toy"
    schema = ToySettings

    def __init__(self, settings, data, device):
        super().__init__(settings, data, device)
        self.body = nn.ModuleDict(
            {
                "first": Linear(4, 6, SpectralNorm()),
                "norm": BatchNorm(6),
                "late": nn.Linear(6, 6),
                "rare": Linear(6, 6, SpectralNorm()),
            }
        ).to(device)
        self.head = nn.Linear(6, 4).to(device)
        self.memory = Memory().to(device)
        self.body_optimizer = torch.optim.Adam(self.body.parameters(), settings.lr)
        self.head_optimizer = torch.optim.SGD(self.head.parameters(), settings.lr, momentum=0.9)
        self.index = 0

    @classmethod
    def open_data(cls, settings, world):
        time.sleep(settings.fault_seconds * (settings.fault == "opening-sticks"))
        return Sequences()

    def preview(self, path):
        if self.settings.fault == "hangs-in-long-work":
            with long_work("waiting"):
                simulated_cuda.hang()
                torch.cuda.synchronize()
        fault, end = self.settings.fault, time.monotonic() + self.settings.fault_seconds
        while fault.startswith("preview") and time.monotonic() < end:
            if fault == "preview-sticks":
                time.sleep(0.2)

    def step(self, step):
        self.index = step.index
        time.sleep(self.settings.pause)
        if step.index == 0:
            step.gather("codes", lambda micro: report(self.memory.draw_codes, frames_of(micro)))
        step.optimize("main", self.loss, self.body_optimizer, self.head_optimizer)
        if step.index % 2 == 0:
            step.optimize("penalty", self.penalty, self.body_optimizer, weight=2)
        step.log("draw", torch.rand(()))

    def scorer(self, world):
        def score():
            # Like a real score, it is a function of the state: this counts the steps taken.
            step = int(self.body_optimizer.state[self.body.first.bias]["step"]) * 2 // 3
            (error,) = in_chunks(world, "scoring", 1, 1, lambda _: self.settings.errors[step - 1])
            goal = Goal(score="error")
            method = {"lr": self.settings.lr}
            return Evaluation(scores={"error": error}, method=method, ranking=goal, health=goal)

        return score

    def encode(self, frames):
        h = self.body.norm(self.body.first(frames)[..., None, None]).flatten(1).tanh()
        return self.body.late(h) if self.index >= 3 else h

    def loss(self, micro):
        factor = self.misbehave()
        frames = frames_of(micro)
        report(self.memory.count, torch.cdist(frames, self.memory.codes).argmin(1))
        h = F.dropout(self.encode(frames), 0.2) + 0.01 * (random.random() + np.random.rand())
        if micro.index == 1:
            h = self.body.rare(h)
        report(self.memory.enqueue, h.float())
        if factor == "wrong":
            factor, _ = 1.0, h.register_hook(lambda slope: slope * (1 + 2**-22))
        contrast = (h @ self.memory.queue.T).square().mean()
        return {"error": factor * F.mse_loss(self.head(h), frames), "contrast": 0.1 * contrast}

    def penalty(self, micro):
        frames = frames_of(micro).requires_grad_()
        (slope,) = torch.autograd.grad(self.encode(frames).sum(), frames, create_graph=True)
        return 0.01 * slope.square().mean()

    def misbehave(self):
        settings, rank = (
            self.settings,
            int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))),
        )
        if settings.fault == "seeds-by-rank":
            torch.manual_seed(rank)
        elif settings.fault == "changes-a-buffer":
            self.memory.codes += 0.01 * torch.randn(())
        if settings.fault_rank not in (rank, -1) or self.index + 1 not in settings.fault_steps:
            return 1.0
        if settings.fault == "raises":
            raise ValueError("the toy broke")
        if settings.fault in CARD_ERRORS:
            raise RuntimeError(f"CUDA error: {CARD_ERRORS[settings.fault]}")
        if settings.fault == "runs-out-of-memory":
            torch.empty(2**60, dtype=torch.uint8)
        elif settings.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        elif settings.fault == "sticks":
            time.sleep(settings.fault_seconds)
        elif settings.fault == "hangs":
            simulated_cuda.hang()
        elif settings.fault == "forks-and-dies":
            if not os.fork():
                time.sleep(60)
            os.kill(os.getpid(), signal.SIGKILL)
        elif settings.fault == "works-long":
            with long_work("evaluating"):
                time.sleep(settings.fault_seconds)
        if settings.fault == "miscomputes":
            return "wrong"
        return float("nan") if settings.fault == "nan" else 1.0


def frames_of(micro):
    return micro.data["values"].flatten(0, 1)


if __name__ == "__main__":
    main(Toy)
