"""torch's own layers that write to their buffers in a forward pass: batch norm, spectral norm.

What each micro-batch wrote is reported and undone, and the phase commits the mean change.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from common.training.effects import report


class StockLayers:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._places = [(module, name) for module in modules for name in written_by(module)]

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Round one micro-batch, with its backward pass, which may still read the buffers."""
        with self.unchanged() as before:
            yield
            if before:
                pairs = zip(self._buffers(), before, strict=True)
                changes = [(now - then).flatten().float() for now, then in pairs]
                report(self.commit, torch.cat(changes)[None])

    @contextmanager
    def unchanged(self) -> Iterator[list[Tensor]]:
        before = [buffer.clone() for buffer in self._buffers()]
        try:
            yield before
        finally:
            for buffer, values in zip(self._buffers(), before, strict=True):
                # Through `data`, so that a shared tensor that read it can still be differentiated.
                buffer.data.copy_(values)

    def commit(self, changes: Tensor) -> None:
        buffers = self._buffers()
        for buffer, rows in zip(
            buffers, changes.split([b.numel() for b in buffers], 1), strict=True
        ):
            change = rows.mean(0) if buffer.is_floating_point() else rows.amax(0)
            buffer += change.view_as(buffer).to(buffer.dtype)

    def _buffers(self) -> list[Tensor]:
        return [module.get_buffer(name) for module, name in self._places]


def require_usable_layers(
    modules: Mapping[str, nn.Module], settings: RunSettings, world: World
) -> None:
    """On one rank these do no harm."""
    may_span = settings.sync_batch_norm and world.device.type == "cuda"
    for name, module in modules.items() if world.size > 1 else ():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise Refusal(
                f"{name} is wrapped in DistributedDataParallel.",
                "Use the module itself: the step sums the gradients.",
            )
        if isinstance(module, nn.SyncBatchNorm) and not may_span:
            raise Refusal(
                f"{name} is a SyncBatchNorm, whose result depends on the number of processes.",
                "Use plain BatchNorm; or, on GPUs, accept that with --set sync_batch_norm=true.",
            )


def written_by(module: nn.Module) -> list[str]:
    names = {name for name, _ in module.named_buffers(recurse=False)}
    if isinstance(module, _NormBase | _SpectralNorm):
        return sorted(names)
    hooks = module._forward_pre_hooks.values()
    return [f"{hook.name}_{v}" for hook in hooks if isinstance(hook, SpectralNorm) for v in "uv"]
