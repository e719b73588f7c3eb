"""Slurm's compressed notations for hosts and task counts."""

import itertools
import re

_HOST = r"(?:[^,\[\]\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def expand_hosts(text: str) -> list[str]:
    """`gpu[08-10,12],cpu7` as five names, in the order written and with padding kept."""
    if not re.fullmatch(f"{_HOST}(?:,{_HOST})*", text):
        raise ValueError(f"{text!r} is not a Slurm host list")
    hosts = []
    for pattern in re.findall(_HOST, text):
        parts = re.split(r"\[(.*?)\]", pattern)
        choices = [_numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        hosts += ["".join(choice) for choice in itertools.product(*choices)]
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers


def expand_counts(text: str) -> list[int]:
    """`3(x2),2` as [3, 3, 2]."""
    counts = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part)
        if not match:
            raise ValueError(f"{text!r} is not a Slurm task count")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
