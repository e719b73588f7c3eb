"""A trainer of your own. Replace the data, the model and the loss; keep their shape.

torchrun --nproc_per_node=2 -m my_trainer
anyrank verify my_trainer
"""

import math
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn

import anyrank


class Settings(anyrank.RunSettings):
    width: Annotated[int, anyrank.FIXED] = 128
    """Each field is a setting, such as --set width=64. A resume cannot change a FIXED one."""
    lr: float = 3e-3
    """Adam's learning rate."""


class Stripes(torch.utils.data.Dataset[Tensor]):
    """Any torch Dataset will do. Its random choices follow from the seed and the step."""

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> Tensor:
        x, angle = torch.linspace(-6, 6, 16), math.pi * index / len(self)
        return torch.sin(x * math.cos(angle) + x[:, None] * math.sin(angle) + torch.rand(1))[None]


class MyTrainer(anyrank.Trainer[Settings, anyrank.TorchData]):
    """Learn to take the noise out of pictures."""

    name = "my_trainer"
    schema = Settings

    def __init__(self, settings: Settings, data: anyrank.TorchData, device: torch.device) -> None:
        super().__init__(settings, data, device)
        # Every attribute that is a module, an optimiser or a tensor is saved.
        width = settings.width
        layers = nn.Linear(256, width), nn.BatchNorm1d(width), nn.SiLU(), nn.Linear(width, 256)
        self.model = nn.Sequential(nn.Flatten(), *layers, nn.Unflatten(1, (1, 16, 16))).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), settings.lr)

    @classmethod
    def open_data(cls, settings: Settings, world: anyrank.World) -> anyrank.TorchData:
        return anyrank.TorchData(Stripes())  # --data PATH arrives as settings.data.path.

    def step(self, step: anyrank.Step) -> None:
        step.optimize("denoise", self.loss, self.optimizer)

    def loss(self, micro: anyrank.MicroBatch) -> Tensor:
        """The mean over one micro-batch, which is already on the device."""
        return (self.model(micro.data + torch.randn_like(micro.data)) - micro.data).square().mean()

    def preview(self, stem: Path) -> Path:
        chosen = torch.randint(len(self.data), [32]).tolist()
        clean = torch.stack([self.data.dataset[index] for index in chosen]).to(self.device)
        noisy = clean + torch.randn_like(clean)
        return anyrank.save_images(torch.cat([noisy, self.model(noisy)]), stem.with_suffix(".png"))


if __name__ == "__main__":
    anyrank.main(MyTrainer)
