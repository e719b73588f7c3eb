"""A stack of linear layers, trained by a script's loop: with anyrank, and without."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from anyrank import Dataset, RunSettings, Step, Trainer, World


class StackSettings(RunSettings):
    width: int = 16
    depth: int = 4


class Rows(Dataset):
    def __init__(self, width: int) -> None:
        self.rows = torch.randn(4096, width, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> Tensor:
        return self.rows[torch.from_numpy(indices)]


class Block(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return input + 0.1 * super().forward(input).tanh()


class Stack(Trainer[StackSettings, Rows]):
    name = "stack"
    schema = StackSettings

    def __init__(self, settings: StackSettings, data: Rows, device: torch.device) -> None:
        super().__init__(settings, data, device)
        blocks = (Block(settings.width, settings.width) for _ in range(settings.depth))
        self.network = nn.Sequential(*blocks).to(device)
        self.optimizer = adam(self.network)

    @classmethod
    def open_data(cls, settings: StackSettings, world: World) -> Rows:
        return Rows(settings.width)

    def step(self, step: Step) -> None:
        for rows in step.micro_batches(self.optimizer):
            step.backward(self.network(rows).square().mean())
        self.optimizer.step()


STACK = f"{__name__}:Stack"


def adam(network: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), 1e-4, fused=True)


def plain_step(
    network: Any,
    optimizer: torch.optim.Optimizer,
    micro_batches: Callable[[], list[Tensor]],
    backward: Callable[[Tensor], object] = Tensor.backward,
) -> Callable[[], None]:
    def step() -> None:
        share = micro_batches()
        for rows in share:
            with nullcontext() if rows is share[-1] else getattr(network, "no_sync", nullcontext)():
                backward(network(rows).square().mean() / len(share))
        optimizer.step()
        optimizer.zero_grad()

    return step
