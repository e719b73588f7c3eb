"""Slurm's compressed notations for hosts and task counts."""

import itertools
import math
import re

_HOST = r"(?:[^,\[\]\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
_MOST_HOSTS = 100_000


def expand_hosts(text: str) -> list[str]:
    """`gpu[08-10,12],cpu7` as five names, in the order written and with padding kept."""
    if not re.fullmatch(f"{_HOST}(?:,{_HOST})*", text):
        raise ValueError(f"{text!r} is not a Slurm host list")
    hosts: list[str] = []
    for pattern in re.findall(_HOST, text):
        parts = re.split(r"\[(.*?)\]", pattern)
        spans = [[_span(span) for span in part.split(",")] for part in parts[1::2]]
        _require_few(
            len(hosts) + math.prod(sum(last - first + 1 for first, last, _ in s) for s in spans)
        )
        choices = [_numbers(spans[i // 2]) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += ["".join(choice) for choice in itertools.product(*choices)]
    return hosts


def _span(text: str) -> tuple[int, int, int]:
    """Its first number, its last, and their width."""
    first, _, last = text.partition("-")
    if int(first) > int(last or first):
        raise ValueError(f"the range {text} runs backwards")
    return int(first), int(last or first), len(first)


def _numbers(spans: list[tuple[int, int, int]]) -> list[str]:
    return [str(n).zfill(width) for first, last, width in spans for n in range(first, last + 1)]


def _require_few(hosts: int) -> None:
    if hosts > _MOST_HOSTS:
        raise ValueError(f"it names over {_MOST_HOSTS:,} hosts")


def expand_counts(text: str) -> list[int]:
    """`3(x2),2` as [3, 3, 2]."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part)
        if not match:
            raise ValueError(f"{text!r} is not a Slurm task count")
        _require_few(len(counts) + int(match[2] or 1))
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
