"""Meetings of real boards in this process, and what they decide."""

import errno
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from common.distributed.environment import Placement
from common.distributed.rounds import Incident, WaitPoint
from common.errors import is_transient
from common.recovery import peer_server
from common.recovery.peer_server import PeerServer, Silence, listen
from common.recovery.rank_status import Decision, RankStatus
from common.recovery.roll_call import RollCall, decide

HOSTS = ["a", "a", "b", "b"]
START = Decision(ranks=[0, 1, 2, 3])
BUG, BROKEN = Incident(headline="bug"), Incident(headline="ECC", transient=True)


def note(decision=START, **answer):
    doing = {"step": 5, "doing": "", "waiting": True, "progressing": False, "dispensable": False}
    return RankStatus(**doing, answer=WaitPoint(**answer), decision=decision)


@pytest.mark.parametrize(
    ("answers", "ranks", "ends"),
    [
        ([None, {"position": 7}, {"position": 8}, None], [1, 2], False),
        ([{"error": BROKEN}, {"position": 7}, {"position": 7}, {"position": 7}], [1, 2, 3], False),
        ([{"error": BUG}, {"position": 7}, {"position": 7, "whole_step": 4}, None], [2], True),
        ([None, {"position": 7}, {}, {"position": 7}], [1], True),
        ([None, {"position": 7}, {"position": 9}, None], [1], True),
        ([{"error": BROKEN}, None, None, {"error": BROKEN, "whole_step": 4}], [3], True),
    ],
)
def test_who_goes_on(answers, ranks, ends):
    heard = {n: Silence.GONE if a is None else note(**a) for n, a in enumerate(answers)}
    decision = decide(START, heard, HOSTS)
    assert (decision.ranks, decision.ends) == (ranks, ends)


def test_only_deaths_are_taken_over_again_and_not_for_ever():
    def ends(number, other):
        current = Decision(number=number, ranks=[0, 1])
        return decide(current, {0: note(position=1), 1: other}, HOSTS).ends

    assert not ends(1, Silence.GONE)
    assert ends(1, note(error=BROKEN))
    assert ends(1, note(position=1))
    assert ends(8, Silence.GONE)


@pytest.mark.parametrize("first", ["dead", "frozen", "dies while it leads"])
def test_all_learn_one_decision_whatever_the_first_rank_does(first, monkeypatch):
    monkeypatch.setattr(peer_server, "ANSWER_SECONDS", 2)
    listeners, addresses = zip(*(listen(Placement()) for _ in HOSTS), strict=True)
    decisions, asked = dict.fromkeys(range(4), START), itertools.count()

    def serve(rank):
        def current_note(_alarm):
            if rank == 0 and next(asked) > 5:
                raise OSError
            return note(decisions[rank], position=3)

        return PeerServer(listeners[rank], addresses, "token", current_note)

    def attend(rank):
        decisions[rank] = RollCall(boards[rank], rank, HOSTS, START, lambda: 1).hold()

    boards = {rank: serve(rank) for rank in range(first != "dies while it leads", 4)}
    if first == "dead":
        listeners[0].close()
    with ThreadPoolExecutor() as threads:
        list(threads.map(attend, [1, 2, 3]))
    assert decisions[1] == decisions[2] == decisions[3]
    assert (decisions[1].ranks, decisions[1].silent) == ([1, 2, 3], [0] * (first == "frozen"))
    for one in boards.values():
        one.close()


def test_a_rank_that_never_comes_is_left_out():
    listeners, addresses = zip(*(listen(Placement()) for _ in range(2)), strict=True)
    start = Decision(ranks=[0, 1])
    notes = [note(start, position=3), note(start).model_copy(update={"answer": None})]
    servers = [PeerServer(listeners[n], addresses, "t", lambda _, n=n: notes[n]) for n in (0, 1)]
    decision = RollCall(servers[0], 0, HOSTS, start, lambda: 1).hold(patience=0.2)
    assert (decision.ranks, decision.silent, decision.ends) == ([0], [1], False)
    for server in servers:
        server.close()


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (
            RuntimeError("CUDA error: uncorrectable NVLink error detected during the execution"),
            True,
        ),
        (RuntimeError("CUDA error: unspecified launch failure"), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("CUDA out of memory"), False),
        (FileNotFoundError(errno.ENOENT, "ECC.png"), False),
    ],
)
def test_hardware_is_transient_and_code_is_not(error, transient):
    assert is_transient(error) == transient
