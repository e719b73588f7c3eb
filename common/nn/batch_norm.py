"""Batch norm whose running statistics are reported, and so equal on every rank."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.distributed.world import World
from common.step.effects import batch_norm_world, report


class BatchStatistics(nn.Module):
    """A base for layers that normalise [N, C, H, W] by the statistics of one micro-batch."""

    stored_mean: Tensor
    stored_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.eps = eps
        self.momentum = momentum
        self.register_buffer("stored_mean", torch.zeros(channels))
        self.register_buffer("stored_var", torch.ones(channels))

    def normalize(
        self, x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if not self.training:
            return F.batch_norm(x, self.stored_mean, self.stored_var, gain, bias, eps=self.eps)
        if world := batch_norm_world():
            y = self._normalize_across(world, x)
            y = y if gain is None else y * gain[:, None, None]
            return (y if bias is None else y + bias[:, None, None]).to(x.dtype)
        # With momentum 1, the fused kernel leaves this batch's mean and variance in the scratch.
        mean, var = torch.zeros_like(self.stored_mean), torch.zeros_like(self.stored_var)
        y = F.batch_norm(x, mean, var, gain, bias, training=True, momentum=1.0, eps=self.eps)
        report(self.track, torch.stack([mean, var])[None])
        return y

    def track(self, statistics: Tensor) -> None:
        mean, var = statistics.mean(0)
        self.stored_mean.lerp_(mean, self.momentum)
        self.stored_var.lerp_(var, self.momentum)

    def _normalize_across(self, world: World, x: Tensor) -> Tensor:
        own_var, own_mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        gathered = _Gather.apply(torch.stack([own_mean, own_var]), world)  # type: ignore[no-untyped-call]
        means, variances = gathered.unbind(1)
        mean = means.mean(0)
        var = (variances + (means - mean).square()).mean(0)
        count = world.size * x[:, 0].numel()
        report(self.track, torch.stack([mean, var * count / (count - 1)])[None])
        return (x - mean[:, None, None]) * (var + self.eps).rsqrt()[:, None, None]


class BatchNorm(BatchStatistics):
    """With a learned gain and bias for each channel."""

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(channels, eps, momentum)
        self.gain = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.gain, self.bias)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, world: World) -> Tensor:
        context.world = world
        return world.gather(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        world = context.world
        return world.sum_(gradient.clone(memory_format=torch.contiguous_format))[world.rank], None


@torch.no_grad()
def use_standing_statistics(
    network: nn.Module, run_batch: Callable[[], object], batches: int
) -> None:
    """Replace the running statistics by averages over `batches` training-mode passes."""
    seen: dict[BatchStatistics, list[Tensor]] = {
        layer: [] for layer in network.modules() if isinstance(layer, BatchStatistics)
    }

    def observe(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        seen[layer].append(torch.stack(torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)))

    was_training = network.training
    hooks = [layer.register_forward_pre_hook(observe) for layer in seen]
    for layer in seen:
        layer.train()
    try:
        for _ in range(batches):
            run_batch()
    finally:
        network.train(was_training)
        for hook in hooks:
            hook.remove()
    for layer, statistics in seen.items():
        if statistics:
            layer.stored_var, layer.stored_mean = torch.stack(statistics).mean(0)
