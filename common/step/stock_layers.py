"""torch's own layers that write to their buffers in a forward pass: batch norm, spectral norm.

What each micro-batch wrote is reported and undone, and the phase commits the mean change.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from common.step.effects import on_commit, report
from common.torch_internals import buffers_written_by, in_backward


class StockLayers:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._places = [(module, name) for module in modules for name in buffers_written_by(module)]
        # The buffers as the current micro-batch found them.
        self._at_start: list[Tensor] = []

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Round one micro-batch, with its backward pass, which may still read the buffers."""
        with self.unchanged() as before:
            self._at_start = before
            yield
            if before:
                report(self.commit, self._changes_since(before))

    @contextmanager
    def reporting_once(self) -> Iterator[None]:
        """Within that, round work on the global batch, whose change is not one of several."""
        with self.unchanged() as before:
            yield
            if before:
                report(self.commit_once, self._changes_since(before))

    def rewind(self) -> None:
        _write(self._buffers(), self._at_start)

    @contextmanager
    def recomputing_alike(self) -> Iterator[None]:
        """A layer that activation checkpointing reruns starts as it did, and leaves no trace."""
        positions: dict[nn.Module, list[int]] = {}
        for position, (module, _) in enumerate(self._places):
            positions.setdefault(module, []).append(position)
        kept: dict[nn.Module, list[Tensor]] = {}

        def buffers_of(module: nn.Module) -> list[Tensor]:
            return [module.get_buffer(self._places[n][1]) for n in positions[module]]

        def before(module: nn.Module, _inputs: object) -> None:
            if in_backward() and module in positions:
                kept[module] = [buffer.clone() for buffer in buffers_of(module)]
                _write(buffers_of(module), [self._at_start[n] for n in positions[module]])

        def after(module: nn.Module, _inputs: object, _output: object) -> None:
            if in_backward() and module in kept:
                _write(buffers_of(module), kept.pop(module))

        with ExitStack() as hooks:
            for module in positions:
                hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
            yield

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Round a `once_per_phase` method, whose changes are the same on every rank."""
        with self.unchanged() as before:
            yield
            if before:
                on_commit(partial(self.commit, self._changes_since(before)))

    @contextmanager
    def unchanged(self) -> Iterator[list[Tensor]]:
        before = [buffer.clone() for buffer in self._buffers()]
        try:
            yield before
        finally:
            _write(self._buffers(), before)

    def commit(self, changes: Tensor) -> None:
        buffers = self._buffers()
        for buffer, rows in zip(
            buffers, changes.split([b.numel() for b in buffers], 1), strict=True
        ):
            change = rows.mean(0) if buffer.is_floating_point() else rows.amax(0)
            buffer += change.view_as(buffer).to(buffer)

    def commit_once(self, changes: Tensor) -> None:
        self.commit(changes)

    def _changes_since(self, before: list[Tensor]) -> Tensor:
        pairs, device = zip(self._buffers(), before, strict=True), before[0].device
        return torch.cat([(now - then).flatten().float().to(device) for now, then in pairs])[None]

    def _buffers(self) -> list[Tensor]:
        return [module.get_buffer(name) for module, name in self._places]


def _write(buffers: list[Tensor], values: list[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        # Through `data`, so that what has read the buffer can still be differentiated.
        buffer.data.copy_(value)
