"""A phase in which some parameters are sharded.

Each group has consecutive micro-batches, as a rank has without sharding, and computes them in
turns. The sum across the groups is then that of unsharded ranks, on slices.
"""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from common.distributed.slices import is_sharded, local, sharded_like
from common.errors import Failure, Refusal
from common.settings.run import is_among
from common.sharding.blocks import Block
from common.sharding.collectives import GroupCollectives, Sent
from common.sharding.norms import sharded_norms
from common.sharding.optimizers import require_no_gradient_hooks
from common.sharding.sums import SliceSum
from common.state.norms import norms_of, scale_, total_of
from common.step.gradients import Gradients, LeafGradients
from common.step.micro_batch import Loss, MicroBatch
from common.step.overlap import CHANGED
from common.step.phase import Phase, Prepare
from common.step.report_pool import Pooled
from common.step.sums import FlatLayout


class ShardedPhase(Phase):
    """`holding` names the phases that keep a micro-batch's slices apart until it has ended."""

    # The ranks of a group tell each other their weights, over the host.
    takes_short_cuts = False

    def __init__(self, collectives: GroupCollectives, holding: set[str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.collectives = collectives
        self.holding = holding
        self.peers = peers = collectives.peers
        self.sharded = {name: p for name, p in self.parameters.items() if is_sharded(p)}
        require_no_gradient_hooks(self.sharded.items())
        whole = {name: p for name, p in self.parameters.items() if name not in self.sharded}
        count, least, make_sum = self.sum.count, self.gradients.least_dtype, type(self.sum)
        self.gradients = LeafGradients(whole, self.effects.leaves, least, self.scaled)
        self.sum = make_sum(peers.across, count)
        names, holds = {p: name for name, p in self.sharded.items()}, self.name in holding
        self._sums = {
            block: SliceSum(block, found, make_sum(peers.across, count), least, holds)
            for block in self.collectives.blocks
            if (found := {n: names[p] for n, p in enumerate(block.parameters) if p in names})
        }
        self._turns: list[Pooled] = []
        self._summed: MicroBatch | None = None
        self._is_in_own_backward = False

    @property
    def weight(self) -> float:
        return float(self._summed.weight) if self._summed else 0

    def wanted_of(self, block: Block, gradients: Mapping[int, Tensor]) -> list[int]:
        self.gradients.require_scaled(self._is_in_own_backward)
        names = self._sums[block].names if block in self._sums else {}
        places = [place for place in gradients if place in names]
        for inspector in self.inspectors:
            inspector.see({names[place]: gradients[place] for place in places})
        if self._summed and places:
            self._summed._counts = True
        return places if self._summed else []

    def receive(self, block: Block, by_rank: dict[int, Sent]) -> None:
        self._sums[block].receive(by_rank)

    def micro_batches(
        self, may_be_edited: bool = True, prepare: Prepare = bool
    ) -> Generator[MicroBatch, None, None]:
        self.collectives.serve_until_idle()
        self.collectives.receiver = self
        try:
            yield from super().micro_batches(may_be_edited, prepare)
            if self.halts:
                self.collectives.serve_until_idle()
        finally:
            self.collectives.receiver = None

    def backward(self, micro: MicroBatch, loss: Loss | None, retain_graph: bool = False) -> None:
        self._is_in_own_backward = True
        super().backward(micro, loss, retain_graph)
        self._is_in_own_backward = False

    def clear(self) -> None:
        super().clear()
        for parameter in self.sharded.values():
            parameter.grad = None

    def hand_out(self) -> bool:
        self.collectives.awaits_update = True
        return super().hand_out()

    def gradient_norm(self) -> Tensor:
        exact = self.context.settings.deterministic
        found = [p.grad for p in self.parameters.values() if p.grad is not None]

        def of_sharded() -> list[Tensor]:
            self.collectives.serve_until_idle()
            return sharded_norms(
                list(filter(is_sharded, found)), self.collectives.peers.within, exact
            )

        sharded = iter(self.context.world.retry_on_peer_loss(of_sharded))
        whole = iter(norms_of([g for g in found if not is_sharded(g)], exact))
        return total_of([next(sharded if is_sharded(g) else whole) for g in found], self.device)

    def share(self, may_be_edited: bool) -> Iterator[MicroBatch]:
        settings, size = self.context.settings, self.peers.within.size
        is_left_out = is_among(self.context.progress.step + 1, settings.skip_steps)
        share = range(0) if is_left_out else self.peers.across.share(settings.micro_batches)
        for turn in (share[start : start + size] for start in range(0, len(share), size)):
            for of_block in self._sums.values():
                of_block.begin_turn(turn)
            gradients, weight = Gradients(), 0.0
            for index in (index for index in turn if index in self.data):
                self._summed = micro = self.begin_micro_batch(index, self.data[index])
                with self.computing(micro):
                    yield micro
                gradients, weight, self._summed = self._weighted(micro), self.weight, None
            self._end_turn(turn, gradients, weight)
        self._end_of_share()

    def begin_micro_batch(self, index: int, data: Any) -> MicroBatch:
        for block in self.collectives.blocks:
            block.begin_micro_batch()
        return super().begin_micro_batch(index, data)

    def take_gradients(self, micro: MicroBatch) -> Gradients:
        for block in self._sums:
            block.send_late_gradients()
        if stray := next((name for name, p in self.sharded.items() if p.grad is not None), None):
            raise Failure(
                f"The loss uses {stray} outside its model's forward pass, where it is sharded.",
                "Compute that term in forward(), or use the optimiser's weight_decay.",
            )
        return super().take_gradients(micro)

    def _end_turn(self, turn: range, whole: Gradients, weight: float) -> None:
        weights = self.collectives.serve_until_idle(weight)
        for of_block in self._sums.values():
            of_block.end_turn(weights)
        if any(of_block.is_spoilt for of_block in self._sums.values()):
            self.effects.add_rows(CHANGED, torch.tensor(True, device="cpu"))
        rows, leaves = self.effects.take_rows(), set(self.effects.leaves)
        pooled = self.peers.pool_within.pool(rows, leaves, set(whole), self.name)
        self._turns.append(pooled)
        # Every rank of the group adds up all gradients of the parameters that are not sharded.
        by_rank: list[Gradients] = [{} for _ in turn]
        if pooled.touched:
            for address in pooled.derived:
                self.effects.leaf(address)
            like = {name: self.gradients.leaves[name] for name in pooled.touched}
            layout = FlatLayout(like, self.gradients.least_dtype)
            flats = self.peers.within.gather(layout.fill(layout.empty(), whole))
            by_rank = [layout.views(flat.clone()) for flat in flats[: len(turn)]]
        for index, gradients in zip(turn, by_rank, strict=True):
            self.sum.add(index, gradients)

    def pool_reports(self) -> Pooled:
        self.collectives.serve_until_idle()
        rows: dict[str, list[Tensor]] = {}
        for key, part in (item for turn in self._turns for item in turn.rows.items()):
            rows.setdefault(key, []).append(part)
        derived = {address for turn in self._turns for address in turn.derived}
        touched = {name for turn in self._turns for name in turn.touched}
        touched.update(*(of_block.touched for of_block in self._sums.values()))
        joined = {key: torch.cat(parts) for key, parts in rows.items()}
        pooled = self.peers.pool_across.pool(joined, derived, touched, self.name)
        for address in pooled.derived:
            owner = getattr(self.context.names.method(address), "__self__", None)
            if isinstance(owner, nn.Module) and any(map(is_sharded, owner.parameters())):
                raise Refusal(
                    f"{address} is computed once_per_phase, from weights that are sharded.",
                    "Compute it in each forward pass, or leave that network unsharded.",
                )
        return pooled

    def assign_means(self, factor: float | Tensor) -> None:
        touched = set(self._pooled.touched)
        self._pooled = replace(self._pooled, touched=sorted(touched - self.sharded.keys()))
        super().assign_means(factor)
        while self._sums:
            block, of_block = self._sums.popitem()
            slices, total = block.slices, of_block.total
            like = {name: slices[n] for n, name in of_block.names.items() if name in touched}
            total.total(FlatLayout(like, self.gradients.least_dtype))
            scale_(total.buffers, factor)
            self.sum.buffers += total.buffers
            for name, padded in total.sums.items():
                parameter, own = self.sharded[name], local(self.sharded[name])
                rows = padded[: own.numel()].view(own.shape).to(own.dtype)
                parameter.grad = sharded_like(parameter, rows)

    def largest(self) -> Tensor:
        return self.peers.within.gather(super().largest()[None]).amax()

    def learn(self, has_changed: bool) -> bool:
        if has_changed:
            self.holding.add(self.name)
        return not has_changed
