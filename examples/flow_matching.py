"""A class-conditional flow-matching transformer (Lipman et al., 2023) on the bundled clothes.

anyrank run examples/flow_matching.py --nproc 2 -- --samples 1000
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import anyrank
from anyrank import pictures

SIDE, PATCH, CLASSES = 28, 4, 10
GRID = SIDE // PATCH


class Block(nn.Module):
    """The time and the class scale and shift each half's input, and gate its output."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        # Mixing neighbouring patches hides their borders long before attention would learn to.
        self.local = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )
        nn.init.zeros_(self.modulation.weight)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift, gate, *of_mlp = self.modulation(condition)[:, None].chunk(6, -1)
        h = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)
        q, k, v = self.qkv(h).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.merge(
            F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        scale, shift, gate = of_mlp
        h = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale)
        h = h + self.local(h.unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)).flatten(2).mT
        return x + gate * self.mlp(h)


class Velocity(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 2 * PATCH, PATCH, PATCH // 2)
        self.places = nn.Parameter(0.3 * torch.randn(GRID**2, width))
        self.time = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.classes = nn.Embedding(CLASSES, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.pixels = nn.Linear(width, PATCH**2)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        waves = torch.cos(t[:, None] * torch.pi * torch.arange(16, device=t.device))
        condition = F.silu(self.time(waves) + self.classes(labels))
        h = self.patches(x).flatten(2).mT + self.places
        for block in self.blocks:
            h = block(h, condition)
        return F.pixel_shuffle(self.pixels(h).mT.unflatten(2, (GRID, GRID)), PATCH)


def generate(network: nn.Module, labels: Tensor, steps: int = 40) -> Tensor:
    """Follows the flow from noise at t = 0 to pictures at t = 1."""
    x = torch.randn(len(labels), 1, SIDE, SIDE, device=labels.device)
    for n in range(steps):
        x = x + network(x, torch.full_like(labels, n) / steps, labels) / steps
    return F.pad(x, (2, 2, 2, 2), value=-1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=96)
parser.add_argument("--samples", type=int, default=100, help="Pictures to write at the end.")
parser.add_argument("--shard", action="store_true", help="Leave each rank a slice of the model.")
options = parser.parse_args()

run = anyrank.Run(batch=64, micro_batch=32, steps=6000)
clothes = pictures.open_pictures(pictures.PictureSettings(mirror=True), run.world)
model = Velocity(options.width, depth=4)
model = run.shard(model, blocks=model.blocks) if options.shard else model.to(run.device)
average = AveragedModel(model, avg_fn=lambda mean, new, count: mean.lerp(new, 9 / (count + 10)))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98), fused=True)
total = int(run.settings.steps)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 100, 1 - n / total))
run.track(model=model, average=average, optimizer=optimizer, schedule=schedule)

for step in run.steps(clothes):
    for batch in step.micro_batches():
        clean = batch.images[..., 2:-2, 2:-2]
        noise, t = torch.randn_like(clean), torch.randn(len(clean), device=run.device).sigmoid()
        between = noise.lerp(clean, t[:, None, None, None])
        step.backward(F.mse_loss(model(between, t, batch.labels), clean - noise))
    step.clip_grad_norm(1.0)
    optimizer.step()
    schedule.step()
    average.update_parameters(model)
    if step.every(1000) and run.is_main:
        with run.previewing():
            grid = generate(average, torch.arange(100, device=run.device) // 10)
            anyrank.save_images(grid, run.folder / "samples" / f"step-{step.index + 1:08d}.png")

if run.is_main:
    for label, name in enumerate(clothes.class_names):
        with run.previewing(label):
            images = generate(
                average, torch.full([options.samples // CLASSES], label).to(run.device)
            )
        for number, image in enumerate(images):
            anyrank.save_images(
                image[None], run.folder / "generated" / f"{label}-{name}" / f"{number}.png"
            )
