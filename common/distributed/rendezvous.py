"""How the ranks of one attempt find each other.

torchrun's store outlives its workers, so after a restart a rank could read a dead peer's address.
Rank 0 therefore draws a token for each attempt, and hands it out in answer to fresh nonces only.
"""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from common.distributed import network
from common.distributed.environment import Placement
from common.distributed.signals import stop_request
from common.distributed.world import Member
from common.errors import Failure, Refusal
from common.threads import in_a_thread

T = TypeVar("T")

_POLL_SECONDS = 0.01
# After a signal, ranks that are merely late still get the chance to take a step and save it.
_GRACE_SECONDS = 3.0
_INTERFACE_HINT = (
    "If the nodes cannot reach each other, set MASTER_ADDR (for torchrun, --local-addr) to an "
    "address that all can reach, and GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to its interface."
)
# A script's next run meets at the same port, which torch does not free in time.
_served: dict[int, dist.Store] = {}


@dataclass
class Meeting:
    store: dist.Store
    token: str
    members: list[Member]


class Rendezvous:
    def __init__(self, placement: Placement, timeout: float) -> None:
        self.placement = placement
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.host = str(placement.master_addr)
        self.port = int(placement.master_port or 0)
        self._obstacle = f"rank {placement.rank} could not reach rank 0"
        self._abandoned = False

    def meet(self, member: Member) -> Meeting:
        return self._within_deadline(lambda: self._meet(member))

    def connect(self, form_group: Callable[[], T]) -> T:
        self._obstacle = "all ranks arrived, but could not connect to each other"
        self.deadline = time.monotonic() + self.timeout
        return self._within_deadline(form_group)

    def _meet(self, member: Member) -> Meeting:
        if self.placement.launcher == "srun" and "MASTER_ADDR" not in os.environ:
            one_node = self.placement.local_world_size == self.placement.world_size
            self.host = "127.0.0.1" if one_node else network.slurm_node_address(self.host)
        # Jobs that were given the same port by mistake must not take each other's ranks.
        job = os.environ.get("SLURM_JOB_ID", "") if self.placement.launcher != "torchrun" else ""
        store = dist.PrefixStore(f"anyrank{job}", self._open_store())
        member = member.model_copy(update={"address": network.address_towards(self.host)})
        if self.placement.rank == 0:
            return self._welcome_all(store, member)
        return self._introduce(store, member)

    def _open_store(self) -> dist.Store:
        in_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        serves = self.placement.rank == 0 and not in_agent
        if serves and self.port in _served:
            return _served[self.port]
        if serves and not network.port_is_free(self.port):
            # Where torchrun chose the port, a restart will choose another.
            error = Failure if "TORCHELASTIC_RUN_ID" in os.environ else Refusal
            raise error(
                f"Port {self.port} on {socket.gethostname()} is in use.",
                "Set MASTER_PORT to a free port.",
            )
        while not serves and not network.accepts_connections(self.host, self.port):
            self._pause(0.1)
        store = dist.TCPStore(
            self.host,
            self.port,
            is_master=serves,
            timeout=timedelta(seconds=self.timeout + 60),
            wait_for_workers=False,
        )
        if serves:
            _served[self.port] = store
        return store

    def _welcome_all(self, store: dist.Store, own: Member) -> Meeting:
        token = secrets.token_hex(8)
        members = {0: own}
        while missing := [r for r in range(self.placement.world_size) if r not in members]:
            hosts = ", ".join(sorted({member.process.host for member in members.values()}))
            self._obstacle = (
                f"{len(members)} of {self.placement.world_size} ranks arrived (on {hosts}); "
                f"missing: rank {', '.join(map(str, missing))}"
            )
            for rank in missing:
                if store.check([f"{token}/member/{rank}"]):
                    members[rank] = Member.model_validate_json(store.get(f"{token}/member/{rank}"))
                elif store.check([f"hello/{rank}"]):
                    store.set(f"welcome/{store.get(f'hello/{rank}').decode()}", token)
            self._pause(_POLL_SECONDS)
        roster = [members[rank] for rank in sorted(members)]
        store.set(f"{token}/roster", json.dumps([member.model_dump() for member in roster]))
        # The store may die with this process, and a refusal ends it at once.
        store.wait([f"{token}/seated/{rank}" for rank in range(1, len(roster))])
        return Meeting(dist.PrefixStore(token, store), token, roster)

    def _introduce(self, store: dist.Store, own: Member) -> Meeting:
        rank, nonce = self.placement.rank, secrets.token_hex(8)
        self._obstacle = f"rank {rank} got no answer from rank 0"
        store.set(f"hello/{rank}", nonce)
        token = store.get(f"welcome/{nonce}").decode()
        self._obstacle = f"rank {rank} arrived, but others did not; rank 0 names them"
        # Rank 0 knows who is missing, so it should be the first to give up.
        self.deadline = time.monotonic() + self.timeout + _GRACE_SECONDS
        store.set(f"{token}/member/{rank}", own.model_dump_json())
        roster = [Member.model_validate(m) for m in json.loads(store.get(f"{token}/roster"))]
        store.set(f"{token}/seated/{rank}", "")
        return Meeting(dist.PrefixStore(token, store), token, roster)

    def _pause(self, seconds: float) -> None:
        if self._abandoned:
            raise TimeoutError
        time.sleep(seconds)

    def _within_deadline(self, work: Callable[[], T]) -> T:
        """torch's blocking calls outlast timeouts and ignore signals, so they get a thread."""
        result, grace = in_a_thread("rendezvous", work), _GRACE_SECONDS
        try:
            while not wait([result], timeout=0.1).done:
                grace -= 0.1 if stop_request.reason else 0
                if grace < 0:
                    stop_request.raise_if_requested()
                if time.monotonic() > self.deadline:
                    raise self._failure(f"gave up after {self.timeout:g} s")
            return result.result()
        except (RuntimeError, OSError) as error:
            # NCCL gives the cause in its last line, which torch's C++ frames may follow.
            said = " ".join(str(error).partition("Exception raised from")[0].split())
            raise self._failure(f"broke ({said})") from None
        finally:
            self._abandoned = not result.done()

    def _failure(self, outcome: str) -> Failure:
        cause = f"The rendezvous at {self.host}:{self.port} {outcome}: {self._obstacle}."
        several_nodes = self.placement.local_world_size < self.placement.world_size
        if several_nodes and network.is_loopback(self.host):
            cause += f" {self.host} is a loopback address here, which no other node can reach."
        return Failure(cause, f"Check that every rank was started. {_INTERFACE_HINT}")
