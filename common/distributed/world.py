"""The processes of one attempt, and their collectives. With one process each is a no-op."""

import logging
import os
import pickle
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from pydantic import BaseModel, Field
from torch import Tensor, nn

from common.distributed import activity, groups
from common.distributed.cpus import Cpus
from common.distributed.environment import Placement
from common.distributed.isolation import default_group
from common.distributed.rounds import Rounds
from common.errors import ExplainedError, Interrupted, PeerLost
from common.foreign.weights import read_weights
from common.identity import JobId, ProcessId

T = TypeVar("T")

# Votes are padded to a multiple of this, so that two different ones can meet and tell.
_VOTE_SIZE = 16
_SHORT_PARCEL = 2040
# An earlier kernel's failure surfaces in a collective, and NCCL has errors of its own.
_OWN_ERROR = re.compile("CUDA error|ncclUnhandledCudaError|ncclInvalid|ncclInternalError")

log = logging.getLogger("anyrank")


class Member(BaseModel, frozen=True):
    """What a rank tells the others about itself when they meet."""

    process: ProcessId = Field(default_factory=lambda: ProcessId.of(os.getpid()))
    job: JobId = Field(default_factory=JobId.of_this_process)
    device: str = "cpu"
    gpu_uuid: str | None = None
    hardware: str = ""
    address: str = "127.0.0.1"
    refusal: tuple[str, str] | None = None
    shares_gpu: bool = False
    peer_server: tuple[str, int] = ("", 0)
    cpus: Cpus = Field(default_factory=Cpus.of_this_process)


@dataclass
class World:
    placement: Placement = field(default_factory=Placement)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    members: list[Member] = field(default_factory=lambda: [Member()])
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    # Decisions travel over gloo even beside NCCL, so that they never wait for the GPU.
    host_group: dist.ProcessGroup | None = None
    # Counts the takeovers, each of which leaves fewer ranks and numbers them anew.
    takeovers: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.rounds = Rounds(self.any)
        self._is_severed = False
        # Destroying a broken group can block.
        self._former_groups: list[object] = []
        # Under sharding: how many ranks hold the state between them, and what must be done first.
        self.group_size = 1
        self.subgroups: dict[str, groups.Subgroup] = {}
        self.before_collective: Callable[[], object] | None = None

    @property
    def rank(self) -> int:
        return self.placement.rank

    @property
    def size(self) -> int:
        return self.placement.world_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_severed(self) -> bool:
        return self._is_severed

    @property
    def uses_nccl(self) -> bool:
        return self.host_group is not None and not self.takeovers

    @property
    def job(self) -> JobId:
        return JobId.merged(member.job for member in self.members)

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's contiguous part of `count` items. Earlier ranks take the remainder."""
        rank = self.rank if rank is None else rank
        return _part_of(count, rank, self.size)

    def micro_batches(self, count: int) -> range:
        """Those of a global batch that this rank computes. A group's ranks take turns."""
        group, place = divmod(self.rank, self.group_size)
        return _part_of(count, group, self.size // self.group_size)[place :: self.group_size]

    def barrier(self) -> None:
        self.any([False])

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank has set it."""
        if self.size == 1:
            return list(flags)
        someone_counts, _, *votes = self._any([False, True, *flags])
        if someone_counts:
            raise PeerLost("Another rank is at a call that all must make, and this one is not.")
        return votes

    def are_all_here(self) -> bool:
        """False if some ranks have gone on to another vote instead. Those then fail."""
        return self.size == 1 or not self._any([True, False])[1]

    def _any(self, flags: Sequence[bool]) -> list[bool]:
        """Each round doubles the ranks heard from. gloo's all-reduce would go round a ring."""
        votes = torch.frombuffer(
            bytearray(map(bool, flags)) + bytes(-len(flags) % _VOTE_SIZE), dtype=torch.uint8
        )
        with self._collective(votes) as group:
            for distance in (1 << power for power in range((self.size - 1).bit_length())):
                heard = torch.zeros_like(votes)
                transfers = (
                    group.recv([heard], (self.rank - distance) % self.size, 0),
                    group.send([votes], (self.rank + distance) % self.size, 0),
                )
                for transfer in transfers:
                    transfer.wait()
                votes |= heard
        return [bool(vote) for vote in votes.tolist()[: len(flags)]]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        sent = self._sendable(tensor)
        with self._collective(sent) as group:
            group.allreduce([torch.view_as_real(sent) if sent.is_complex() else sent]).wait()
        return tensor if sent is tensor else tensor.copy_(sent)

    def broadcast_(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1 and tensor.numel():
            sent = self._sendable(tensor)
            with self._collective(sent) as group:
                group.broadcast(sent, source).wait()
            if sent is not tensor:
                tensor.copy_(sent)
        return tensor

    def gather(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's equally shaped tensor, stacked in rank order. `out` is flat."""
        if self.size == 1:
            return tensor[None]
        sent = self._sendable(tensor.detach()).contiguous().view(-1).view(torch.uint8)
        is_direct = out is not None and out.device == sent.device
        gathered = (
            cast(Tensor, out).view(torch.uint8)
            if is_direct
            else sent.new_empty(self.size * len(sent))
        )
        with self._collective(sent) as group:
            groups.all_gather(group, gathered, sent)
        if out is not None and not is_direct:
            out.view(torch.uint8).copy_(gathered)
        return gathered.view(tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    def exchange(self, outgoing: Tensor, incoming_rows: Sequence[int]) -> Tensor:
        """Send `outgoing[r]` to rank r, and concatenate the rows that arrive, in rank order."""
        if self.size == 1:
            return outgoing[0]
        sent = self._sendable(outgoing)
        incoming = sent.new_empty((sum(incoming_rows), *sent.shape[2:]))
        with self._collective(sent) as group:
            splits = list(incoming_rows), [sent.shape[1]] * self.size
            group.alltoall_base(incoming, sent.flatten(0, 1), *splits).wait()
        return incoming.to(outgoing.device)

    def gather_objects(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        own = _pickled(value)
        # A short one travels with its length, which spares a collective. Negative padding cuts.
        start = nn.functional.pad(own, (0, _SHORT_PARCEL - len(own)))
        first = self.gather(torch.cat([_length_of(own)[None].view(torch.uint8), start]))
        longest, rows = int(first.view(torch.int64)[:, 0].max()), first[:, -_SHORT_PARCEL:]
        if longest > _SHORT_PARCEL:
            rows = self.gather(nn.functional.pad(own, (0, longest - len(own))))
        return [pickle.loads(row.numpy().tobytes()) for row in rows]

    def collect(self, value: T) -> list[T]:
        """Like `gather_objects`, but only rank 0 receives; the others get an empty list."""
        if self.size == 1:
            return [value]
        own = _pickled(None if self.is_main else value)
        lengths = self.gather(_length_of(own)).tolist()
        with self._collective(own) as group:
            if not self.is_main:
                group.send([own], 0, 0).wait()
                return []
            parcels = [own.new_empty(length) for length in lengths[1:]]
            for transfer in [group.recv([p], rank, 0) for rank, p in enumerate(parcels, 1)]:
                transfer.wait()
        return [value, *(pickle.loads(parcel.numpy().tobytes()) for parcel in parcels)]

    def pass_on(self, value: T) -> T:
        """Give it to the next rank, and get that of the rank before."""
        if self.size == 1:
            return value
        sent, before = _pickled(value), (self.rank - 1) % self.size
        received = sent.new_empty(int(self.gather(_length_of(sent))[before]))
        with self._collective(sent) as group:
            after = (self.rank + 1) % self.size
            for transfer in (group.recv([received], before, 0), group.send([sent], after, 0)):
                transfer.wait()
        return pickle.loads(received.numpy().tobytes())

    def from_rank(self, source: int, value: T) -> T:
        """That rank's value, on every rank."""
        if self.size == 1:
            return value
        sent, is_source = _pickled(value), self.rank == source
        length = int(self.broadcast_(_length_of(sent)[None], source))
        raw = self.broadcast_(sent if is_source else sent.new_empty(length), source)
        return value if is_source else pickle.loads(raw.numpy().tobytes())

    def retry_on_peer_loss(self, work: Callable[[], T]) -> T:
        """Joint work that, if ranks are lost in it, the others do again."""
        while True:
            with self.rounds.round() as turn:
                result = work()
            if turn.votes is not None:
                return result

    def vote(self, flags: Callable[[], Sequence[bool]]) -> list[bool]:
        """Like `any`, but if ranks are lost in it, the others vote again."""
        while True:
            with self.rounds.round(flags()) as turn:
                pass
            if turn.votes is not None:
                return turn.votes

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If any refuses or gives up, all raise the first such error."""
        result, error = _attempt(work)
        self._raise_first(error)
        return cast(T, result)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result or its refusal."""
        result, error = self.from_rank(0, _attempt(work) if self.is_main else (None, None))
        if error:
            raise error
        return cast(T, result)

    def on_each_node(self, work: Callable[[], object]) -> None:
        """Run `work` on the first rank of each node while the others wait."""
        self.together(work if self.placement.local_rank == 0 else lambda: None)

    def load_weights(self, module: nn.Module, path: str | Path) -> None:
        """Wait for whoever writes `path`, then load it through CPU memory, without autograd."""
        self.barrier()
        module.load_state_dict(self.together(lambda: read_weights(Path(path))))

    def require_intact(self) -> None:
        if self._is_severed:
            raise PeerLost("The ranks have given up their group.")

    def sever(self) -> None:
        """From another thread: make every collective fail, also one that is waiting now."""
        # First, so that no vote can vouch for what an aborted NCCL has left in a tensor.
        was_intact, self._is_severed = not self._is_severed, True
        if self.size > 1 and was_intact:
            groups.break_gloo(self.host_group or default_group())
            for subgroup in self.subgroups.values():
                groups.break_gloo(subgroup.host)
            if self.uses_nccl:
                groups.abort_nccl()

    def shrink(
        self,
        members: list[Member],
        rank: int,
        group: dist.ProcessGroup | None,
        subgroups: dict[str, groups.Subgroup] | None = None,
    ) -> None:
        """Go on as these survivors, over gloo."""
        self._former_groups += [self.host_group, self.subgroups]
        self.subgroups = subgroups or {}
        self.placement = replace(self.placement, rank=rank, world_size=len(members))
        self.members, self.host_group, self._is_severed = members, group, False
        self.takeovers += 1

    def close(self) -> None:
        if self.size > 1 and not (self._is_severed or self.takeovers) and dist.is_initialized():
            groups.destroy_default(self.uses_nccl)

    def __enter__(self) -> "World":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an error the peers may be inside a collective, which closing would wait for.
        if error_type is None:
            self.close()

    def _sendable(self, tensor: Tensor) -> Tensor:
        """Survivors, and ranks that share a card, have only gloo, which is surest on the host."""
        return tensor.cpu() if self.takeovers or self.members[0].shares_gpu else tensor

    def _group_for(self, tensor: Tensor) -> Any:
        return (self.host_group if tensor.device.type == "cpu" else None) or default_group()

    @contextmanager
    def _collective(self, tensor: Tensor) -> Iterator[Any]:
        self.rounds.count_collective()
        self.require_intact()
        if self.before_collective:
            self.before_collective()
        try:
            with activity.waiting_for_peers():
                yield self._group_for(tensor)
        except RuntimeError as error:
            log.debug("A collective failed: %s", error)
            if not self.is_severed:
                if isinstance(error, torch.OutOfMemoryError) or _OWN_ERROR.search(str(error)):
                    raise
                activity.current.lost = activity.current.lost or str(error)
            raise PeerLost(str(error)) from error

    def _raise_first(self, error: Exception | None) -> None:
        if self.any([error is not None])[0]:
            raise next(raised for raised in self.gather_objects(error) if raised)


def _part_of(count: int, number: int, parts: int) -> range:
    each, extra = divmod(count, parts)
    start = number * each + min(number, extra)
    return range(start, start + each + (number < extra))


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except ExplainedError as error:
        error.known_to_all = True
        return None, error
    except Interrupted as error:
        return None, error


def _length_of(parcel: Tensor) -> Tensor:
    return torch.tensor(len(parcel), device="cpu")


def _pickled(value: object) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
