"""The collectives within a group. Before each, every rank says which one it needs.

A rank that needs another one, or none, serves the others meanwhile. So ranks may be idle, take
different ways through the model, or run it alone for a preview.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from common.distributed.world import World
from common.errors import Failure, PeerLost
from common.sharding.blocks import Block
from common.sharding.subworlds import Subworld
from common.step.report_pool import ReportPool


class Need(IntEnum):
    """Weights go first, so that ranks catch up with each other before gradients are added."""

    WEIGHTS = 0
    SCATTER = 1
    EVERYONE = 2
    NOTHING = 3


class CollectiveRequest(NamedTuple):
    need: float
    block: float = 0
    # A checksum of which gradients it sends, and the weight of its micro-batch.
    contents: float = 0
    weight: float = 0


class Sent(NamedTuple):
    """This rank's slices of one micro-batch's gradients, by their places in a block."""

    slices: dict[int, Tensor]
    weight: float


class Receiver(Protocol):
    @property
    def weight(self) -> float:
        """Of the micro-batch that this rank is computing."""

    def wanted_of(self, block: Block, gradients: Mapping[int, Tensor]) -> list[int]: ...

    def receive(self, block: Block, by_rank: dict[int, Sent]) -> None: ...


class Peers:
    """As they are until the next takeover."""

    def __init__(self, world: World) -> None:
        self.within, self.across = Subworld(world, "within"), Subworld(world, "across")
        self.pool_within, self.pool_across = ReportPool(self.within), ReportPool(self.across)
        self.lost: PeerLost | None = None


class GroupCollectives:
    def __init__(self, world: World) -> None:
        self.world = world
        self.blocks: list[Block] = []
        self.receiver: Receiver | None = None
        # Whether a phase has ended, so that others may need serving before the weights change.
        self.awaits_update = False
        self._peers = Peers(world)

    @property
    def peers(self) -> Peers:
        if self._peers.within.takeovers != self.world.takeovers:
            self._peers = Peers(self.world)
        return self._peers

    def add(self, block: Block) -> int:
        self.blocks.append(block)
        return len(self.blocks) - 1

    def wanted_of(self, block: Block, gradients: Mapping[int, Tensor]) -> list[int]:
        return self.receiver.wanted_of(block, gradients) if self.receiver and gradients else []

    def gather(self, block: Block, own: Tensor, whole: Tensor) -> None:
        with self._going_on_if_lost(whole.zero_):
            self._meet(CollectiveRequest(Need.WEIGHTS, block.number), [], own, whole)

    def scatter(self, block: Block, places: list[int], rows: Tensor) -> None:
        assert self.receiver
        contents = zlib.crc32(repr(places).encode())
        with self._going_on_if_lost(lambda: None):
            self._meet(
                CollectiveRequest(Need.SCATTER, block.number, contents, self.receiver.weight),
                places,
                rows,
            )

    def serve_until_idle(self, weight: float = 0) -> list[float]:
        """Serve until no rank of the group needs anything. Returns the weight that each gave."""
        requests = self._meet(CollectiveRequest(Need.NOTHING, weight=weight), [])
        if not self.receiver:
            for block in self.blocks:
                block.note_agreement()
        return [request.weight for request in requests]

    def require_all(self) -> None:
        """Before the script's own work across the slices, which no other rank can serve."""
        own = CollectiveRequest(Need.EVERYONE)
        if self.receiver or any(request.need != own.need for request in self._meet(own, [])):
            raise Failure(
                "A value that needs all slices of a sharded tensor, such as its norm, is computed "
                "in the loop over micro-batches or on only some ranks.",
                "Compute it on every rank, after that loop. One rank alone can use "
                "anyrank.full_state_dict(model), also as save_pretrained's state_dict=.",
            )

    @contextmanager
    def _going_on_if_lost(self, make_up: Callable[[], object]) -> Iterator[None]:
        """A script's loop could not be entered again after an exception. `settle` raises it."""
        try:
            yield
        except PeerLost:
            if not self.world.rounds.is_open:
                raise
            make_up()

    def _meet(
        self, own: CollectiveRequest, places: list[int], *tensors: Tensor
    ) -> list[CollectiveRequest]:
        peers = self.peers
        if peers.lost:
            raise PeerLost(*peers.lost.args)
        try:
            while True:
                rows = peers.within.gather(torch.tensor(own, dtype=torch.float64, device="cpu"))
                requests = [CollectiveRequest(*row) for row in rows.tolist()]
                need, number = min(requests, key=lambda request: request.need)[:2]
                if need in (Need.EVERYONE, Need.NOTHING):  # There is nothing to serve.
                    if need == own.need:
                        return requests
                    continue
                askers = [
                    rank for rank, request in enumerate(requests) if request[:2] == (need, number)
                ]
                is_own = peers.within.rank in askers
                sent, given = (places, tensors) if is_own else ([], ())
                with torch.no_grad(), self._in_order(len(askers) < len(requests)):
                    if need == Need.WEIGHTS:
                        self._gather(self._block(number), askers, *given)
                    else:
                        self._scatter(self._block(number), askers, requests, sent, *given)
                if is_own:
                    return requests
        except PeerLost as lost:
            peers.lost = PeerLost(*lost.args)
            raise

    def _gather(
        self,
        block: Block,
        askers: list[int],
        own: Tensor | None = None,
        whole: Tensor | None = None,
    ) -> None:
        group = self.peers.within
        if own is None:
            own = torch.cat([part.view(torch.uint8) for part in block.slices])
        group.gather(own, out=whole)
        if len(askers) < group.size and not self.receiver:
            changes = group.gather(torch.tensor(block.changes(), device="cpu")).tolist()
            if len(set(changes)) > 1 and whole is not None:
                raise Failure(
                    f"Only some ranks run {block.name}, which is sharded, and its weights have "
                    "been changed on only some.",
                    "To swap weights for a preview, make it on every rank. "
                    "One rank alone can preview only after the step's last change to them.",
                )

    def _scatter(
        self,
        block: Block,
        senders: list[int],
        requests: list[CollectiveRequest],
        places: list[int],
        rows: Tensor | None = None,
    ) -> None:
        assert self.receiver
        group, slices = self.peers.within, block.slices
        are_alike = len({request[:3] for request in requests}) == 1
        sent = [places] * group.size if are_alike else group.gather_objects(places)
        sizes = [[slices[place].numel() for place in of_rank] for of_rank in sent]
        if rows is None:
            rows = slices[sent[senders[0]][0]].new_empty(0)
        incoming = list(map(sum, sizes))
        parts = group.all_to_all(rows, [incoming[group.rank]] * group.size, incoming).split(
            incoming
        )
        by_rank = {
            rank: Sent(
                dict(zip(sent[rank], parts[rank].split(sizes[rank]), strict=True)),
                requests[rank].weight,
            )
            for rank in senders
        }
        self.receiver.receive(block, by_rank)

    def _block(self, number: float) -> Block:
        if number >= len(self.blocks):
            raise Failure("A model was sharded or copied on only some ranks.", "Do that on all.")
        return self.blocks[int(number)]

    @contextmanager
    def _in_order(self, is_served: bool) -> Iterator[None]:
        """A rank that serves is not on the CUDA stream that FSDP2 keeps for that collective."""
        waits = is_served and self.world.device.type == "cuda"
        if waits:
            torch.cuda.synchronize(self.world.device)
        yield
        if waits:
            torch.cuda.synchronize(self.world.device)
