"""What `anyrank doctor --ranks` makes of its ranks' measurements."""

import pytest

from common.distributed.network import free_port
from launch.commands.doctor import verdicts
from launch.commands.doctor.measuring import rounds_for
from launch.commands.doctor.records import Record
from launch.commands.doctor.verdicts import Card
from tests.support.commands import anyrank
from tests.support.processes import PYTHON


def cards(*hardware):
    return [Card(r, "a", f"cuda:{r}", f"GPU-{r}", kind) for r, kind in enumerate(hardware)]


def problems(findings):
    return [finding.text for finding in findings if finding.remedy]


@pytest.mark.parametrize("count", [3, 4, 5, 8])
def test_each_node_and_link_is_timed_while_its_nodes_do_nothing_else(count):
    hosts = [str(number) for number in range(count)]
    rounds = rounds_for(hosts)
    for at_once in rounds:
        busy = [host for party in at_once for host in party]
        assert len(busy) == len(set(busy))
    links = [[host, hosts[(number + 1) % count]] for number, host in enumerate(hosts)]
    timed = [party for at_once in rounds for party in at_once]
    assert sorted(timed) == sorted([[host] for host in hosts] + links)


@pytest.mark.parametrize(
    ("hosts", "slow", "said"),
    [
        ("abcd", [], []),
        ("abcd", ["bc"], ["the sum between b and c is slow: 25% of the others' bandwidth"]),
        ("abcd", ["bc", "cd"], ["c is slow with both of its neighbours"]),
        ("abc", ["ab", "ca"], ["a is slow with both of its neighbours"]),
        ("abcd", ["c", "bc", "cd"], ["the sum within c is slow: 25% of the others' bandwidth"]),
    ],
)
def test_a_slow_link_is_told_from_a_slow_node(hosts, slow, said):
    def record(party):
        seconds = len(party) * (4 if "".join(party) in slow else 1)
        facts = {"ranks": 8 * len(party), "bytes": 1 << 28, "is_right": True}
        return Record("sum", 0, facts | {"hosts": party, "seconds": seconds})

    records = [record(party) for at_once in rounds_for(list(hosts)) for party in at_once]
    assert problems(verdicts.of_sums(cards("H100"), records)) == said


@pytest.mark.ranks
def test_three_nodes_sum_within_each_and_over_each_link(processes):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "4"}
    command = [PYTHON, "-m", "launch.commands.doctor.measuring", "--run-dir", "runs", "cpu", 60]
    ranks = [
        processes.start(*command, env=meeting | {"RANK": str(rank), "SLURMD_NODENAME": host})
        for rank, host in enumerate("abac")
    ]
    lines = [line for rank in ranks for line in rank.finish(0).splitlines()]
    sums = [r.facts for r in map(Record.in_line, lines) if r and r.kind == "sum"]
    timed = sorted(("".join(of["hosts"]), of["ranks"]) for of in sums)
    assert timed == [("", 4), ("a", 2), ("ab", 3), ("bc", 2), ("ca", 3)]
    assert all(of["is_right"] for of in sums)


def test_a_card_is_compared_only_with_its_own_kind():
    mixed = cards("H100", "H100", "T4")
    facts = [
        {"side": 64, "seconds": n, "digests": {"sums": n}, "is_steady": True} for n in (1, 1, 9)
    ]
    records = [Record("", rank, of) for rank, of in enumerate(facts)]
    assert not problems([*verdicts.of_speed(mixed, records), *verdicts.of_bits(mixed, records)])


def test_on_cpus_it_is_nodes_that_are_slow():
    ranks = [Card(rank, host, "cpu", None, "AVX2") for rank, host in enumerate("aabb")]
    records = [Record("", r, {"side": 64, "seconds": n}) for r, n in enumerate([1, 3, 4, 5])]
    assert problems(verdicts.of_speed(ranks, records)) == ["b is slow: 25% of the others' speed"]


@pytest.mark.parametrize(
    ("digests", "unsteady", "said"),
    [
        ("xy", None, "no majority: cuda:0 on a (UUID GPU-0), cuda:1 on a (UUID GPU-1)"),
        ("yxx", None, "cuda:0 on a (UUID GPU-0) differs from 2 others in sums"),
        ("xx", 1, "cuda:1 on a (UUID GPU-1) gives other bits each time"),
    ],
)
def test_the_odd_card_is_named_only_if_it_can_be_known(digests, unsteady, said):
    records = [
        Record("", rank, {"digests": {"sums": digest}, "is_steady": rank != unsteady})
        for rank, digest in enumerate(digests)
    ]
    (problem,) = problems(verdicts.of_bits(cards(*["H100"] * len(digests)), records))
    assert said in problem


def test_it_is_typed_once_and_not_on_each_rank(monkeypatch):
    assert "Add --ranks" in anyrank("doctor", "--nproc=2", status=2).output
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "a", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert "Type it once" in anyrank("doctor", "--ranks", status=2).output
