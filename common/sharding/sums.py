"""This rank's slices of all micro-batches' gradients, added in the order of the whole ones."""

from collections.abc import Mapping

import torch

from common.sharding.blocks import Block
from common.sharding.collectives import Sent
from common.step.gradients import Gradients, added
from common.step.sums import GradientSum


class SliceSum:
    """Of one block. In each turn, the ranks of a group compute consecutive micro-batches.

    Their slices are added once all have come. If more comes of the same micro-batches, or their
    weights change, the sum `is_spoilt`: the phase must be done again, holding them until the
    turn ends, which takes the memory of a whole gradient.
    """

    def __init__(
        self,
        block: Block,
        names: Mapping[int, str],
        total: GradientSum,
        least_dtype: torch.dtype,
        holds: bool,
    ) -> None:
        self.block = block
        self.names = names
        self.total = total
        self.least_dtype = least_dtype
        self.holds = holds
        self.is_spoilt = False
        self.touched: set[str] = set()
        self._turn = range(0)
        self._waiting: dict[int, Gradients] = {}
        self._weights_used: list[float] | None = None

    def begin_turn(self, turn: range) -> None:
        self._turn, self._waiting, self._weights_used = turn, {}, None

    def receive(self, by_rank: dict[int, Sent]) -> None:
        if self._weights_used is not None and self.total.is_ordered:
            self.is_spoilt = True
            return
        for rank, sent in by_rank.items():
            named = {self.names[place]: part for place, part in sent.slices.items()}
            self._waiting[rank] = added(self._waiting.get(rank, {}), named)
        if len(by_rank) == len(self._turn) and not self.holds and self._weights_used is None:
            self._weights_used = [sent.weight for sent in by_rank.values()]
            self._add(self._weights_used)

    def end_turn(self, weights: list[float]) -> None:
        weights = weights[: len(self._turn)]
        self.is_spoilt |= self._weights_used not in (None, weights)
        if self._weights_used is None or self._waiting:
            self._add(weights)

    def _add(self, weights: list[float]) -> None:
        for rank, (index, weight) in enumerate(zip(self._turn, weights, strict=True)):
            arrived = self._waiting.pop(rank, {})
            # A view that stays in the sum would keep all that came with it. The others are added
            # into their left siblings at once.
            stays = self.total.keeps(index)
            slices = {
                name: part.to(torch.promote_types(part.dtype, self.least_dtype), copy=stays)
                for name, part in arrived.items()
                if weight
            }
            if weight != 1 and slices:
                torch._foreach_mul_(list(slices.values()), weight)
            self.touched.update(slices)
            self.total.add(index, slices)
