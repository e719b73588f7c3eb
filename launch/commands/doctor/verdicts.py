"""From the ranks' measurements to the names of slow and wrong cards, nodes and links."""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from launch.commands.doctor.findings import Finding
from launch.commands.doctor.records import Record

K = TypeVar("K")

# Slow is less than this share of the median of the others of its kind.
_SLOW_CARD = 0.75
_SLOW_SUM = 0.6
_LEAVE_OUT = "Leave it out, with sbatch --exclude or CUDA_VISIBLE_DEVICES, and have it checked."


@dataclass(frozen=True)
class Card:
    """Or a process on CPUs."""

    rank: int
    host: str
    device: str
    uuid: str | None
    hardware: str

    def __str__(self) -> str:
        if self.uuid:
            return f"{self.device} on {self.host} (UUID {self.uuid})"
        return f"rank {self.rank} on {self.host}"


def of_speed(cards: Sequence[Card], records: Sequence[Record]) -> Iterator[Finding]:
    side = records[0].facts["side"]
    rates = {cards[r.rank]: 2 * side**3 / r.facts["seconds"] / 1e9 for r in records}
    for host in dict.fromkeys(card.host for card in cards):
        listed = ", ".join(f"{rate:,.0f}" for card, rate in rates.items() if card.host == host)
        yield Finding("speed", f"{host}: {listed} GFLOP/s in fp32 products of side {side}")
    # On CPUs a node's ranks take turns on the same ones, so its fastest speaks for it.
    names = {card: str(card) if card.uuid else card.host for card in cards}
    fastest = {names[card]: rates[card] for card in sorted(rates, key=rates.__getitem__)}
    for name, share in _slow_among(fastest, {names[c]: c.hardware for c in cards}, _SLOW_CARD):
        remedy = "Look for other processes on it, and at its temperature and power limit."
        yield Finding("speed", f"{name} is slow: {share:.0%} of the others' speed", remedy)


def of_bits(cards: Sequence[Card], records: Sequence[Record]) -> Iterator[Finding]:
    """Different kinds of hardware may round differently, so each is compared with its own."""
    digests = {cards[r.rank]: r.facts["digests"] for r in records if r.facts["is_steady"]}
    for card in (card for card in cards if card not in digests):
        yield Finding("bits", f"{card} gives other bits each time for the same work", _LEAVE_OUT)
    for hardware in dict.fromkeys(card.hardware for card in digests):
        alike = {card: of for card, of in digests.items() if card.hardware == hardware}
        ((commonest, votes),) = Counter(tuple(of.items()) for of in alike.values()).most_common(1)
        odd = {card: [k for k, v in commonest if of[k] != v] for card, of in alike.items()}
        if len(alike) == 1:
            yield Finding("bits", f"no other {hardware} to compare with", is_skipped=True)
        elif votes == len(alike):
            yield Finding("bits", f"{votes} x {hardware} give the same bits")
        elif 2 * votes <= len(alike):
            text = f"these disagree, and there is no majority: {', '.join(map(str, alike))}"
            yield Finding("bits", text, "Check that the drivers agree, and try with more cards.")
        else:
            for card, works in ((card, works) for card, works in odd.items() if works):
                text = f"{card} differs from {votes} others in {', '.join(works)}"
                yield Finding("bits", text, _LEAVE_OUT)


def of_sums(cards: Sequence[Card], records: Sequence[Record]) -> Iterator[Finding]:
    for card in dict.fromkeys(cards[r.rank] for r in records if not r.facts["is_right"]):
        remedy = "Suspect that card or its links; try NCCL_P2P_DISABLE=1."
        yield Finding("sums", f"{card} got a wrong sum", remedy)
    sums = {tuple(record.facts["hosts"]): record.facts for record in records}
    # As nccl-tests' bus bandwidth, which does not depend on the number of ranks.
    rates = {
        hosts: 2 * (1 - 1 / of["ranks"]) * of["bytes"] / of["seconds"] / 1e9
        for hosts, of in sorted(sums.items(), key=lambda item: len(item[0]))
    }
    for hosts, rate in rates.items():
        over = f"{sums[hosts]['ranks']} ranks, {sums[hosts]['bytes'] >> 20} MiB"
        yield Finding("sums", f"{_place_of(hosts)}: {rate:,.2f} GB/s ({over})")
    kinds = {hosts: (len(hosts), of["ranks"]) for hosts, of in sums.items()}
    slow = dict(_slow_among(rates, kinds, _SLOW_SUM))
    slow_links = Counter(host for hosts in slow if len(hosts) == 2 for host in hosts)
    cut_off = [host for host, links in slow_links.items() if links == 2]
    of_network = "Check the network cards and cables, and NCCL_IB_HCA or NCCL_SOCKET_IFNAME."
    for hosts, share in slow.items():
        text = f"the sum {_place_of(hosts)} is slow: {share:.0%} of the others' bandwidth"
        if len(hosts) == 1:
            yield Finding("sums", text, "Compare `nvidia-smi topo -m` there with another node's.")
        elif not {*hosts} & {*cut_off}:
            yield Finding("sums", text, of_network)
    # A node that is slow within also slows its sums with others.
    for host in (host for host in cut_off if (host,) not in slow):
        yield Finding("sums", f"{host} is slow with both of its neighbours", of_network)


def _place_of(hosts: tuple[str, ...]) -> str:
    if len(hosts) == 2:
        return f"between {hosts[0]} and {hosts[1]}"
    return f"within {hosts[0]}" if hosts else "over all"


def _slow_among(
    rates: Mapping[K, float], kinds: Mapping[K, Hashable], limit: float
) -> Iterator[tuple[K, float]]:
    for key, rate in rates.items():
        others = [of for other, of in rates.items() if other != key and kinds[other] == kinds[key]]
        # The higher middle, since one slow node spoils two of the three links of three nodes.
        if others and (share := rate / statistics.median_high(others)) < limit:
            yield key, share
