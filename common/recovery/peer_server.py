"""Each rank serves a note about itself, so that no rank's death takes the others' store along.

torch's TCPStore will not do: its client blocks for good on a frozen server, and floods the log
about a dead one.
"""

import asyncio
import enum
import os
import socket
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from common.distributed.environment import Placement
from common.recovery.rank_status import RankStatus

T = TypeVar("T")
Address = tuple[str, int]

ANSWER_SECONDS = 3.0
_MOST_CONNECTIONS = 128
_LONGEST_LINE = 1 << 24
_GREETING, _FAREWELL = b"hello\n", b"bye\n"
_open: "weakref.WeakSet[PeerServer]" = weakref.WeakSet()


class Silence(enum.Enum):
    GONE = "its port is closed"
    MUTE = "frozen or cut off"


def listen(placement: Placement) -> tuple[socket.socket, Address]:
    """On the interface that gloo uses. Without a host, it is where this rank met the others."""
    host = "127.0.0.1" if placement.local_world_size == placement.world_size else ""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for entry in psutil.net_if_addrs().get(interface, ()):
        host = host or (entry.address if entry.family == socket.AF_INET else "")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, dualstack_ipv6=both)
    return listener, (host, listener.getsockname()[1])


class PeerServer:
    """`note` is called for each request, with the name of the group that the asker has given up."""

    def __init__(
        self,
        listener: socket.socket,
        addresses: Sequence[Address],
        token: str,
        note: Callable[[str | None], RankStatus],
    ) -> None:
        self.addresses = addresses
        self.token = token
        self.note = note
        self._has_left = False
        self._watchers: set[asyncio.StreamWriter] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._events = asyncio.new_event_loop()
        threading.Thread(target=self._events.run_forever, name="peer server", daemon=True).start()
        self._server = self._run(asyncio.start_server(self._serve, sock=listener, backlog=4096))
        _open.add(self)

    def ask(
        self, ranks: Iterable[int], given_up: str | None = None
    ) -> dict[int, RankStatus | Silence]:
        async def all_at_once() -> list[RankStatus | Silence]:
            return await asyncio.gather(*(self._ask(rank, given_up) for rank in asked))

        asked = list(ranks)
        return dict(zip(asked, self._run(all_at_once()), strict=True))

    def watch(self, rank: int, on_end: Callable[[bool], None]) -> bool:
        """`on_end` is told whether that rank died. Returns False if it cannot be reached."""

        async def until_end(
            reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_known: asyncio.Event
        ) -> None:
            said = b""
            with suppress(OSError):
                if (said := await reader.readline()) == _GREETING:
                    is_known.set()
                    said = await reader.readline()
            writer.close()
            is_known.set()
            on_end(said != _FAREWELL)

        async def begin() -> bool:
            try:
                streams = await asyncio.wait_for(self._connect(rank, "watch"), ANSWER_SECONDS)
            except (OSError, asyncio.TimeoutError):
                return False
            self._tasks.add(asyncio.ensure_future(until_end(*streams, known := asyncio.Event())))
            # A rank that leaves says farewell only to the watchers that it knows of.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(known.wait(), ANSWER_SECONDS)
            return True

        return self._run(begin())

    def close(self) -> None:
        async def take_leave() -> None:
            self._has_left = True
            self._server.close()
            for task in self._tasks:
                task.cancel()
            for watcher in self._watchers:
                watcher.write(_FAREWELL)
                watcher.close()

        self._run(take_leave())

    def _let_go(self) -> None:
        """In a forked child, which would keep them open when this rank has died."""
        sockets = (*self._server.sockets, *(w.get_extra_info("socket") for w in self._watchers))
        with socket.socket() as unused:
            for held in sockets:
                # Their numbers stay taken, for the objects that own them.
                with suppress(OSError):
                    os.dup2(unused.fileno(), held.fileno(), inheritable=False)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._events).result()

    async def _connect(
        self, rank: int, request: str
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(*self.addresses[rank], limit=_LONGEST_LINE)
        writer.write(f"{self.token} {request}\n".encode())
        return reader, writer

    async def _ask(self, rank: int, given_up: str | None) -> RankStatus | Silence:
        async def exchange() -> bytes:
            reader, writer = await self._connect(
                rank, "ask" if given_up is None else f"alarm {given_up}"
            )
            try:
                return await reader.readline()
            finally:
                writer.close()

        async with self._connections:
            try:
                return RankStatus.model_validate_json(
                    await asyncio.wait_for(exchange(), ANSWER_SECONDS)
                )
            except (ConnectionError, ValueError):
                return Silence.GONE
            except (OSError, asyncio.TimeoutError):
                return Silence.MUTE

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError):
            token, kind, *group = (await reader.readline()).decode().removesuffix("\n").split(" ")
            if token == self.token and kind == "watch" and not self._has_left:
                writer.write(_GREETING)
                self._watchers.add(writer)
                return
            if token == self.token:
                note = self.note(group[0] if group else None).model_dump_json().encode() + b"\n"
                writer.write(_FAREWELL if kind == "watch" else note)
        writer.close()


def _let_go_in_a_child() -> None:
    for server in _open:
        server._let_go()
    _open.clear()


os.register_at_fork(after_in_child=_let_go_in_a_child)
