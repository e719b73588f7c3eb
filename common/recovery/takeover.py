"""What a rank does about a failure, its own or another's: go on with the survivors, or end."""

import logging
import os
import queue
import signal
import socket
import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Protocol

import torch.distributed as dist

from common.distributed import activity, cards, groups, network
from common.distributed.rounds import Incident, WaitPoint
from common.distributed.world import World
from common.errors import ExitStatus, PeerLost
from common.identity import ProcessId
from common.recovery import diagnosis
from common.recovery.limits import Limits
from common.recovery.peer_server import ANSWER_SECONDS, Address, PeerServer
from common.recovery.rank_status import Decision, RankStatus
from common.recovery.roll_call import RollCall, decide

_SAVING_SECONDS = 600.0
# After a main thread has been stuck for long, a sound card has nothing left to do.
_IDLE_CARD_SECONDS = 2.0

log = logging.getLogger("anyrank")


class Handler(Protocol):
    def on_alarm(self) -> None:
        """Called first, from another thread."""

    def whole_step(self) -> int | None:
        """The step whose whole state this rank holds, if that has not been saved."""

    def lead(self, maybe_alive: list[ProcessId]) -> None:
        """This rank is the first of those that go on."""

    def end(self, incident: Incident, maybe_alive: list[ProcessId], is_whole: bool) -> None:
        """Called on one rank only, which is then alone: save what is whole, and say why."""

    def leave(self) -> None:
        """Called last, on every rank that does not go on."""


class Takeover:
    def __init__(
        self, world: World, listener: socket.socket | None, handler: Handler, limits: Limits
    ) -> None:
        self.world = world
        self.limits = limits
        self.handler = handler
        self.rank, self.members = world.rank, world.members
        self.hosts = [member.process.host for member in world.members]
        self.decision = Decision(ranks=list(range(world.size)))
        self.gave_up_after = 0.0
        # Whether the main thread has left its work, to learn or carry out a decision.
        self.is_answering = False
        self._card_trouble: Incident | None = None
        self._answer: WaitPoint | None = None
        self._alarm = threading.Event()
        self._decided: queue.SimpleQueue[Decision] = queue.SimpleQueue()
        self._deciding = threading.RLock()
        # Held by the thread that answers for this rank, and for good once that has ended it.
        self._answering = threading.RLock()
        self._has_ended = self._is_closed = False
        self._stores: list[dist.Store] = []
        self.peer_server: PeerServer | None = None
        if listener:
            self.peer_server = PeerServer(listener, self._addresses(), world.token, self._note)
            self._watch_neighbour()
            threading.Thread(target=self._meet_or_exit, name="takeover", daemon=True).start()

    @property
    def name(self) -> str:
        return f"Rank {self.rank} on {self.hosts[self.rank]}"

    @property
    def is_alarmed(self) -> bool:
        return self._alarm.is_set()

    @property
    def has_begun(self) -> bool:
        return self.is_alarmed or self.decision.number > 0

    def raise_alarm(self, group: str | None = None) -> None:
        """An alarm about an earlier group is stale."""
        with self._deciding:
            if group in (None, self.decision.name) and not (self._is_closed or self.decision.ends):
                self._alarm.set()

    def recover(self, answer: WaitPoint) -> WaitPoint:
        """Form a group of the survivors. PeerLost if this rank is not to go on."""
        with self._answering, activity.waiting_for_peers():
            self.is_answering = True
            while not self._has_ended:
                decision = self._await_decision(answer, self.limits.abort)
                if decision.ends or self.rank not in decision.ranks:
                    self._end(decision)
                elif self._regroup(decision):
                    activity.current.advances += 1
                    self.is_answering = False
                    return decision.furthest
        raise PeerLost("The attempt has ended.")

    def report(self, error: BaseException | Incident) -> None:
        """End this rank, which should exit afterwards."""
        self._answering.acquire()
        self.is_answering, seconds = True, self.limits.abort
        if isinstance(error, PeerLost):
            own = None
        elif isinstance(error, Incident):
            own, seconds = error, _IDLE_CARD_SECONDS
        else:
            own = self._explained(error)
        activity.current.waiting = own is None
        if not self._has_ended:
            self._end(self._await_decision(WaitPoint(error=own), seconds))

    def close(self) -> None:
        with self._deciding:
            was_open, self._is_closed = not self._is_closed, True
        if self.peer_server and was_open:
            self._let_all_learn_the_decision(self.peer_server)
            self.peer_server.close()

    def leave_together(self) -> None:
        """After the step that was taken over is saved."""
        if not self.world.is_main:
            self._wait_for(self.decision.ranks[0])
        self._end_frozen()

    def _let_all_learn_the_decision(self, peer_server: PeerServer) -> None:
        """Waits for the others, which would take this rank for dead and decide again."""
        deadline, decision = time.monotonic() + ANSWER_SECONDS, self.decision
        leads = decision.number and self.rank == decision.store[0]
        behind = set(range(len(self.members))) - {self.rank, *decision.silent} if leads else set()
        while behind and time.monotonic() < deadline:
            notes = [
                (r, note)
                for r, note in peer_server.ask(behind).items()
                if isinstance(note, RankStatus)
            ]
            behind = {rank for rank, note in notes if note.decision.number < decision.number}
            time.sleep(0.01 * bool(behind))

    def _wait_for(self, rank: int) -> None:
        """Leaving earlier would make the launcher kill the rank that saves and speaks."""
        left = threading.Event()
        if self.peer_server and self.peer_server.watch(rank, lambda _: left.set()):
            left.wait(_SAVING_SECONDS)

    def _end_frozen(self) -> None:
        """A frozen process ignores TERM, and torchrun would wait 30 s before it sends KILL."""
        silent = [self.members[rank] for rank in self.decision.silent]
        here = self.members[self.rank].address
        for numbers in ((signal.SIGUSR2, signal.SIGCONT), (signal.SIGKILL,)):
            frozen = [m.process for m in silent if m.address == here and m.process.is_alive()]
            for process, number in ((p, n) for p in frozen for n in numbers):
                with suppress(OSError):
                    os.kill(process.pid, number)
            time.sleep(0.1 if frozen else 0)

    def _explained(self, error: BaseException) -> Incident:
        where = f"step {activity.current.step}, {activity.current.label}"
        return diagnosis.explain_error(error, self.name, where)

    def _whole_step(self, seconds: float) -> int | None:
        """First the card must finish: it may hang, or yet write to memory that is used again."""
        if self.world.device.type == "cuda" and not self._card_trouble:
            self.raise_alarm()  # It may be in a collective, which that breaks off.
            if not wait([finished := cards.finishing(self.world.device)], seconds).done:
                self._card_trouble = diagnosis.explain_card(
                    self.name, self.members[self.rank].device
                )
            elif error := finished.exception():
                self._card_trouble = self._explained(error)
        return None if self._card_trouble else self.handler.whole_step()

    def _await_decision(self, answer: WaitPoint, card_seconds: float) -> Decision:
        step, error = self._whole_step(card_seconds), answer.error
        if self._card_trouble and (not error or error.is_stuck):
            error = self._card_trouble
        answer = answer.model_copy(update={"whole_step": step, "error": error})
        with self._deciding:
            self._answer = answer
            self.raise_alarm()
        if self.peer_server and not self._is_closed:
            return self._decided.get()
        self.handler.on_alarm()
        return decide(self.decision, {self.rank: self._note(None)}, self.hosts)

    def _meet_or_exit(self) -> None:
        try:
            self._meet_on_alarms()
        except Exception:
            # The main thread would wait for a decision for ever.
            log.exception("%s could not find out who is left.", self.name)
            os._exit(ExitStatus.FAILED)

    def _meet_on_alarms(self) -> None:
        assert self.peer_server
        while self._alarm.wait():
            self.handler.on_alarm()
            with self._deciding:
                self.world.sever()
            call = RollCall(
                self.peer_server, self.rank, self.hosts, self.decision, self._open_store
            )
            decision = call.hold(self.world.group_size, self.limits.longest + self.limits.abort)
            with self._deciding:
                has_answered = self._answer is not None
                self.decision, self._answer = decision, None
                self._alarm.clear()
            if has_answered:
                self._decided.put(decision)
            elif not self._is_closed:
                self._leave_behind_the_main_thread(decision)
            if decision.ends or self.rank not in decision.ranks:
                return

    def _leave_behind_the_main_thread(self, decision: Decision) -> None:
        try:
            self._end(decision)
        finally:
            os._exit(ExitStatus.FAILED)

    def _regroup(self, decision: Decision) -> bool:
        def form(kind: str, peers: range) -> Any:
            def store() -> dist.Store:
                host, port = self._addresses()[decision.store[0]][0], decision.store[1]
                client = dist.TCPStore(host, port, wait_for_workers=False)
                return dist.PrefixStore(f"{kind}-{peers.start}", client)

            return groups.form_gloo(store, peers.index(rank), len(peers), self._alarm.is_set)

        ranks, group_size = decision.ranks, self.world.group_size
        rank, wanted = ranks.index(self.rank), {"all": range(len(ranks))}
        if group_size > 1:
            wanted |= groups.peers_of(rank, len(ranks), group_size)
        if len(ranks) > 1:
            self._watch_neighbour()
        formed = {kind: form(kind, peers) for kind, peers in wanted.items() if len(peers) > 1}
        with self._deciding:
            if formed and (None in formed.values() or self._alarm.is_set()):
                return False
            group = formed.pop("all", None)
            subgroups = {kind: groups.Subgroup(each, each) for kind, each in formed.items()}
            self.world.shrink([self.members[r] for r in ranks], rank, group, subgroups)
        if self.world.is_main:
            self.handler.lead(self._maybe_alive())
        return True

    def _end(self, decision: Decision) -> None:
        self._has_ended = True
        assert decision.incident
        if decision.ranks == [self.rank] and decision.ends:
            if self.world.size > 1:
                self.world.shrink([self.members[self.rank]], 0, None)
            self.world.sever()  # A main thread that was stuck must not go on as if it were alone.
            is_whole = self._whole_step(_IDLE_CARD_SECONDS) is not None
            self.handler.end(decision.incident, self._maybe_alive(), is_whole)
        else:
            self._wait_for(decision.ranks[0])
        self.handler.leave()
        self._end_frozen()
        self.close()

    def _note(self, given_up: str | None) -> RankStatus:
        if given_up is not None:
            self.raise_alarm(given_up)
        now = activity.current
        with self._deciding:
            return RankStatus(
                step=now.step,
                doing=now.label[:200],
                waiting=now.waiting,
                progressing=not now.waiting and not now.is_idle,
                # One that has given up will soon say why.
                dispensable=now.long and now.label != activity.SAVING and not self.gave_up_after,
                gave_up_after=self.gave_up_after,
                lost=now.lost[:2000],
                answer=self._answer,
                decision=self.decision,
            )

    def _watch_neighbour(self) -> None:
        """Under NCCL no collective fails when a rank dies, so each rank watches the next."""
        assert self.peer_server
        ranks, group = self.decision.ranks, self.decision.name

        def on_end(died: bool) -> None:
            if died:
                self.raise_alarm(group)

        neighbour = ranks[(ranks.index(self.rank) + 1) % len(ranks)]
        if not self.peer_server.watch(neighbour, on_end) and self.decision.number:
            self.raise_alarm(group)

    def _open_store(self) -> int:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._stores.append(store)
        return store.port

    def _maybe_alive(self) -> list[ProcessId]:
        return [self.members[rank].process for rank in self.decision.silent]

    def _addresses(self) -> list[Address]:
        # A rank that met the others over loopback is on the node where they met.
        meeting_host = str(self.world.placement.master_addr)
        return [
            (
                m.peer_server[0] or (meeting_host if network.is_loopback(m.address) else m.address),
                m.peer_server[1],
            )
            for m in self.members
        ]
