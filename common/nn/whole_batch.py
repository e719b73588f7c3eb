"""A loss over the global batch, from micro-batches of which only one is in memory at a time.

A first pass without gradients gathers every sample's rows. Each rank then differentiates the loss
by those rows. A second pass makes them again, and takes that gradient on to the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from common.distributed.isolation import alone
from common.errors import Failure
from common.step.batches import copy_of
from common.step.micro_batch import MARK, Loss, MicroBatch
from common.step.phase import Phase
from common.step.seeds import seeded
from common.step.step import Embed

_DIFFERS = MARK + "rows differ"
# Kernels without gradients round otherwise, and other noise changes far more than this.
_TOLERANCE = 0.03


def compute_whole(
    phase: Phase, embed: Embed, loss: Callable[..., Loss], show: Callable[[MicroBatch], None]
) -> Callable[[], None]:
    """One try at the phase. `show` is told each micro-batch before the program's code gets it.

    Returns a check to make once the try is known to be the last.
    """
    whole = _WholeBatch(phase, embed, loss, show)
    with torch.enable_grad():
        phase.compute(whole.compute, prepare=whole.prepare)
    return whole.require_same_rows


class _WholeBatch:
    def __init__(
        self, phase: Phase, embed: Embed, loss: Callable[..., Loss], show: Callable[..., None]
    ) -> None:
        self.phase, self.embed, self.loss, self.show = phase, embed, loss, show
        # For each output: its rows, the micro-batch of each, and their gradient.
        self._rows: list[Tensor] = []
        self._origins: list[Tensor] = []
        self._gradients: Sequence[Tensor | None] = ()
        self._indices: list[int] = []
        self._terms: dict[str, Tensor] = {}

    def prepare(self) -> None:
        phase, own = self.phase, dict[str, list[Tensor]]()
        for index, data in phase.data.items():
            with self._drafting(phase.begin_micro_batch(index, data)) as micro, torch.no_grad():
                outputs = self._embedded(copy_of(micro.data)) if micro.size else ()
            for number, rows in enumerate(outputs):
                own.setdefault(f"rows {number}", []).append(rows.to(phase.device))
                origins = torch.full([len(rows)], index, device=phase.device)
                own.setdefault(f"origins {number}", []).append(origins)
        self._gather(own)
        if self._indices:
            self._differentiate()

    def compute(self, micro: MicroBatch) -> None:
        """The second pass. Its gradients are those of the whole loss, times their count."""
        self.show(micro)
        torch.clear_autocast_cache()  # The first pass may have left casts without gradients.
        count, micro.weight, products = len(self._indices), float(micro.index in self._indices), []
        wanted = zip(self._rows, self._origins, self._gradients, strict=True)
        for rows, (whole, origins, gradient) in zip(
            self._embedded(micro.data), wanted, strict=True
        ):
            start, stop = int((origins < micro.index).sum()), int((origins <= micro.index).sum())
            micro._effects.add_rows(_DIFFERS, _differs(rows.detach(), whole[start:stop]))
            if gradient is not None and rows.requires_grad:
                products.append((rows * gradient[start:stop]).sum())
        if products:
            self.phase.backward(micro, count * torch.stack(products).sum())
        # The loss's own parameters get their gradient, and its buffers their change, only once.
        if [micro.index] == self._indices[:1]:
            with self._on_whole_batch(micro):
                loss = self.loss(*(rows.clone() for rows in self._rows))
                self.phase.backward(micro, count * micro._total_of(loss, str))
        micro._losses = dict(self._terms)

    def require_same_rows(self) -> None:
        if self.phase.marks.get(_DIFFERS):
            raise Failure(
                "In step.backward_whole(), embed gave other rows when it ran again.",
                "It must draw only from the default generators or tracked ones, change nothing, "
                "and compute the same with gradients as without.",
            )

    def _gather(self, own: dict[str, list[Tensor]]) -> None:
        try:
            joined = {key: torch.cat(parts) for key, parts in own.items()}
            found = self.phase.context.reports.pool(joined, set(), set(), f"{self.phase.name} rows")
        except RuntimeError as error:
            if "Sizes of tensors must match" not in str(error):
                raise
            raise Failure(
                "In step.backward_whole(), embed's rows have other shapes in some micro-batches.",
                "Pad them to one shape, or pool them.",
            ) from None
        for number in range(len(found.rows) // 2):
            # Ranks that share a sharded model take turns at the micro-batches.
            origins, order = found.rows[f"origins {number}"].sort(stable=True)
            self._rows.append(found.rows[f"rows {number}"][order])
            self._origins.append(origins.cpu())
        self._indices = torch.cat(self._origins).unique().tolist() if self._origins else []

    def _differentiate(self) -> None:
        phase = self.phase
        leaves = [rows.detach().requires_grad_(rows.is_floating_point()) for rows in self._rows]
        micro = phase.begin_micro_batch(self._indices[0], None)
        with self._drafting(micro), self._on_whole_batch(micro), torch.enable_grad():
            loss = self.loss(*(leaf.clone() for leaf in leaves))
            total = micro._total_of(loss, phase.name_of)
            self._terms = dict(micro._losses)
            phase.backward(micro, total)
        phase.clear()
        self._gradients = [
            None if leaf.grad is None else leaf.grad.to(_wide(leaf)) / phase.scale
            for leaf in leaves
        ]

    def _embedded(self, data: Any) -> Sequence[Tensor]:
        result = self.embed(data)
        outputs: Any = result if isinstance(result, tuple | list) else [result]
        if not (outputs and all(isinstance(rows, Tensor) and rows.ndim for rows in outputs)):
            raise Failure(
                f"In step.backward_whole(), embed returned a {type(result).__name__}.",
                "Return a tensor with a row for each sample, or a tuple of such tensors.",
            )
        return outputs

    @contextmanager
    def _drafting(self, micro: MicroBatch) -> Iterator[MicroBatch]:
        micro._is_draft = True
        self.show(micro)
        with self.phase.computing(micro):
            yield micro
        self.phase.effects.take_unfiled()

    @contextmanager
    def _on_whole_batch(self, micro: MicroBatch) -> Iterator[None]:
        phase = self.phase
        with ExitStack() as around:
            for inspector in phase.inspectors:
                around.enter_context(inspector.on_whole_batch(micro))
            with (
                phase.context.stock_layers.reporting_once(),
                seeded(phase.device, *phase.position, "whole"),
                alone(),
            ):
                yield


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _differs(rows: Tensor, first: Tensor) -> Tensor:
    if rows.shape != first.shape:
        return torch.tensor(True, device="cpu")
    rows, first = rows.to(first.device, _wide(rows)), first.to(_wide(first))
    return (rows - first).norm() > _TOLERANCE * first.norm()
