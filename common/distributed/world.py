"""The processes of one attempt, and their collectives. With one process each is a no-op."""

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from pydantic import BaseModel, Field
from torch import Tensor, nn

from common.distributed.activity import waiting_for_peers
from common.distributed.environment import Placement
from common.distributed.weights import read_weights
from common.errors import ExplainedError, Interrupted, PeerLost
from common.identity import JobId, ProcessId

T = TypeVar("T")

# Renamed in torch 2.13.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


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


@dataclass
class World:
    placement: Placement = field(default_factory=Placement)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    members: list[Member] = field(default_factory=lambda: [Member()])
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    # Decisions travel over gloo even beside NCCL, so that they never wait for the GPU.
    host_group: dist.ProcessGroup | None = None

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
    def job(self) -> JobId:
        return JobId.merged(member.job for member in self.members)

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's contiguous part of `count` items. Earlier ranks take the remainder."""
        rank = self.rank if rank is None else rank
        each, extra = divmod(count, self.size)
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def barrier(self) -> None:
        self.any([False])

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank has set it.

        Each round doubles the ranks heard from. gloo's all-reduce would go round a ring of all.
        """
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8)
        with _collective():
            for distance in (1 << power for power in range((self.size - 1).bit_length())):
                heard = torch.zeros_like(votes)
                transfers = (
                    dist.irecv(heard, (self.rank - distance) % self.size, self.host_group),
                    dist.isend(votes, (self.rank + distance) % self.size, self.host_group),
                )
                for transfer in filter(None, transfers):
                    transfer.wait()
                votes |= heard
        return [bool(vote) for vote in votes.tolist()]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        sent = self._sendable(tensor)
        with _collective():
            dist.all_reduce(sent, group=self._group_for(sent))
        return tensor if sent is tensor else tensor.copy_(sent)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's equally shaped tensor, stacked in rank order."""
        if self.size == 1:
            return tensor[None]
        sent = self._sendable(tensor).contiguous().view(-1)
        gathered = sent.new_empty(self.size * len(sent))
        with _collective():
            _all_gather(gathered, sent, group=self._group_for(sent))
        return gathered.view(self.size, *tensor.shape).to(tensor.device)

    def exchange(self, outgoing: Tensor, incoming_rows: Sequence[int]) -> Tensor:
        """Send `outgoing[r]` to rank r, and concatenate the rows that arrive, in rank order."""
        if self.size == 1:
            return outgoing[0]
        sent = self._sendable(outgoing)
        incoming = sent.new_empty((sum(incoming_rows), *sent.shape[2:]))
        with _collective():
            dist.all_to_all_single(
                incoming,
                sent.flatten(0, 1),
                list(incoming_rows),
                [sent.shape[1]] * self.size,
                group=self._group_for(sent),
            )
        return incoming.to(outgoing.device)

    def gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with _collective():
                dist.all_gather_object(values, value, group=self.host_group)
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If any refuses or gives up, all raise the first such error."""
        result, error = _attempt(work)
        self._raise_first(error)
        return cast(T, result)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result or its refusal."""
        parcel = [_attempt(work) if self.is_main else (None, None)]
        if self.size > 1:
            with _collective():
                dist.broadcast_object_list(parcel, src=0, group=self.host_group)
        result, error = parcel[0]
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

    def close(self) -> None:
        if self.size > 1 and dist.is_initialized():
            dist.destroy_process_group()

    def __enter__(self) -> "World":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an error the peers may be inside a collective, which closing would wait for.
        if error_type is None:
            self.close()

    def _sendable(self, tensor: Tensor) -> Tensor:
        """Ranks that share a card have only gloo, which is surest with tensors on the host."""
        return tensor.cpu() if self.members[0].shares_gpu else tensor

    def _group_for(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self.host_group if tensor.device.type == "cpu" else None

    def _raise_first(self, error: Exception | None) -> None:
        if self.any([error is not None])[0]:
            raise next(raised for raised in self.gather_objects(error) if raised)


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except ExplainedError as error:
        error.known_to_all = True
        return None, error
    except Interrupted as error:
        return None, error


@contextmanager
def _collective() -> Iterator[None]:
    try:
        with waiting_for_peers():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerLost(str(error)) from error
