"""--sweep KEY=A,B,C: one run for each combination of values, each in a folder of its own."""

import hashlib
import itertools
import math
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from common.credentials import without_credentials
from common.errors import ExitStatus, Refusal
from launch.flag_words import values_of, with_flags, without
from launch.scripts import RUNNER

MOST_RUNS = 1000
SweepOption = Annotated[
    list[str] | None,
    Option("--sweep", metavar="KEY=A,B,C", help="One run for each combination. Repeatable."),
]
# Commas inside brackets or quotes belong to the value.
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)
_LONGEST_NAME = 200
_CHECKING_SECONDS = 120


@dataclass(frozen=True)
class Sweep:
    module: str
    flags: list[str]
    folder: str
    values: dict[str, list[str]]

    @classmethod
    def of(cls, module: str, flags: list[str], options: Sequence[str]) -> "Sweep":
        values: dict[str, list[str]] = {}
        for option in options:
            key, _, text = option.partition("=")
            key, items = key.strip(), _split(text)
            if not key or "" in items:
                raise Refusal(f"--sweep is '{option}'.", "Write KEY=A,B,C, with no empty value.")
            if key in values or len(set(items)) < len(items):
                raise Refusal(f"--sweep has {key}, or one of its values, twice.", "Give it once.")
            _require_effective(key, module, flags)
            values[key] = items
        if (count := math.prod(map(len, values.values()))) > MOST_RUNS:
            raise Refusal(f"That sweep has {count:,} runs.", f"Keep it to {MOST_RUNS:,}.")
        *_, folder = [_default_folder(module, flags, values), *values_of(flags, "--run-dir")]
        return cls(module, without(flags, "--run-dir"), folder.rstrip("/"), values)

    def runs(self) -> list[list[str]]:
        """The flags of each."""
        return [self._flags_for(chosen) for chosen in itertools.product(*self.values.values())]

    def check(self) -> None:
        """Every value once, so that a mistake in the last costs seconds and not a night."""
        longest = max(map(len, self.values.values()))
        trials = (
            self._flags_for([items[n % len(items)] for items in self.values.values()])
            for n in range(longest)
        )
        with ThreadPoolExecutor(2) as threads:
            for refusal in filter(None, threads.map(lambda f: refusal_of(self.module, f), trials)):
                threads.shutdown(cancel_futures=True)
                print(refusal, file=sys.stderr)
                raise typer.Exit(ExitStatus.REFUSED)

    def _flags_for(self, chosen: Sequence[str]) -> list[str]:
        pairs = list(zip(self.values, chosen, strict=True))
        flags = with_flags(self.flags, "--run-dir", f"{self.folder}/{_name_of(pairs)}")
        for key, value in pairs:
            if key.startswith("-"):
                flags += [*["--"] * ("--" not in flags), f"{key}={value}"]
            elif key in ("preset", "config"):
                flags = with_flags(flags, f"--{key}={value}")
            else:
                flags = with_flags(flags, f"--set={key}={value}")
        return flags


def refusal_of(module: str, flags: list[str]) -> str | None:
    command = [sys.executable, "-m", module, *with_flags(flags, "--list-settings")]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_CHECKING_SECONDS,
        )
    except subprocess.TimeoutExpired:
        # A script may load much before it reads its flags. The run itself still refuses them.
        late = f"Warning: The flags could not be checked within {_CHECKING_SECONDS} s. Going on."
        print(late, file=sys.stderr)
        return None
    return done.stderr.strip() or "Refused." if done.returncode == ExitStatus.REFUSED else None


def _split(text: str) -> list[str]:
    items, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items]


def _require_effective(key: str, module: str, flags: list[str]) -> None:
    if key.startswith("-") and module != RUNNER:
        raise Refusal(f"--sweep has the flag {key}.", "Name a setting; --list-settings has them.")
    name = key.replace("_", "-").removesuffix(".path")
    for flag in (f"--{name}", f"--no-{name}"):
        if without(flags, flag) != flags:
            raise Refusal(f"{flag} would override the sweep over {key}.", f"Leave out {flag}.")


def _default_folder(module: str, flags: list[str], values: dict[str, list[str]]) -> str:
    """More values, or more steps, go on with the same sweep."""
    words = [*without(without(flags, "--steps"), "--device"), *values]
    name = Path(flags[0]).stem if module == RUNNER else module.removeprefix("trainers.")
    return f"runs/{name}-sweep-{_digest(ascii(without_credentials(words)))}"


def _name_of(pairs: Sequence[tuple[str, str]]) -> str:
    exact = ",".join(f"{key.lstrip('-')}={without_credentials(value)}" for key, value in pairs)
    name = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_LONGEST_NAME].lstrip(".")
    return name if name == exact else f"{name}-{_digest(ascii(exact))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
