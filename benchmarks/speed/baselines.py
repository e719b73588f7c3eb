"""BigGAN's step as people write it without anyrank, on the same networks, batch and optimisers.

These do a little less than ours: they keep no running statistics, metrics or status, and their
pictures are already in memory.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.distributed.world import World
from common.nn.averaging import update_average
from trainers.biggan.trainer import BigGAN

# It is about 1x1 kernels, whose memory is the same in either layout.
warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


def plain_step(model: BigGAN[Any], world: World) -> Callable[[], None]:
    G, D = DistributedDataParallel(model.G), DistributedDataParallel(model.D)
    return _step(model, world, G, D, model.G_optimizer, model.D_optimizer, Tensor.backward)


def accelerate_step(model: BigGAN[Any], world: World) -> Callable[[], None]:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=world.device.type == "cpu")
    G, D, *optimizers = accelerator.prepare(model.G, model.D, model.G_optimizer, model.D_optimizer)
    if not isinstance(G, DistributedDataParallel):
        raise RuntimeError("Accelerate did not see the other ranks, so would sum nothing")
    return _step(model, world, G, D, optimizers[0], optimizers[1], accelerator.backward)


def _step(
    model: BigGAN[Any],
    world: World,
    G: nn.Module,
    D: nn.Module,
    g_optimizer: torch.optim.Optimizer,
    d_optimizer: torch.optim.Optimizer,
    backward: Callable[[Tensor], None],
) -> Callable[[], None]:
    size = model.settings.batch // world.size
    batch = model.data.read(np.arange(size), np.random.default_rng(0))
    reals, real_labels = batch.images.to(world.device), batch.labels.to(world.device)

    def draw() -> tuple[Tensor, Tensor]:
        z = torch.randn(size, model.G.latent, device=world.device)
        return z, torch.randint(model.G.shapes.classes, [size], device=world.device)

    def step() -> None:
        z, labels = draw()
        with torch.no_grad():
            fakes = G(z, labels)
        fake, real = D(torch.cat([fakes, reals]), torch.cat([labels, real_labels])).chunk(2)
        backward((1 + fake).relu().mean() + (1 - real).relu().mean())
        d_optimizer.step()
        d_optimizer.zero_grad()

        model.D.requires_grad_(False)
        z, labels = draw()
        backward(-model.D(G(z, labels), labels).mean())
        model.D.requires_grad_(True)
        g_optimizer.step()
        g_optimizer.zero_grad()
        update_average(model.G_ema, model.G, model.settings.ema.decay)

    return step
