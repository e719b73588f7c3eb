"""The cache: what is slow to derive from data, under names that follow from its contents."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from common.credentials import without_credentials
from common.errors import refusing_os_errors
from common.files import sha256_of, write_atomically
from common.urls import address_of

ABOUT = "about.json"
# Part of every key. Raise it when the same facts would give other contents, as from a new decoder.
_VERSION = 2


def cache_root() -> Path:
    if chosen := os.environ.get("ANYRANK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyrank"


def key_of(*facts: object) -> str:
    return hashlib.sha256(
        json.dumps(without_credentials(facts), sort_keys=True).encode()
    ).hexdigest()[:32]


def entry(kind: str, *facts: object) -> Path:
    """The folder for what follows from `facts`. If it exists, it is complete."""
    return cache_root() / kind / key_of(_VERSION, _plain(facts))


def about(origin: object) -> dict[str, str]:
    """A file for an entry, by which `anyrank cache` can say what it was made from."""
    place = address_of(str(origin)) or os.path.abspath(str(origin))
    return {ABOUT: json.dumps(without_credentials(place))}


def remembered(stamp: object, compute: Callable[[], Any]) -> Any:
    """A JSON value that holds as long as `stamp` does. None is not remembered."""
    memo = cache_root() / "memos" / f"{key_of(_VERSION, _plain(stamp))}.json"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())
    if (value := compute()) is not None:
        with explaining_a_full_disk():
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(memo, json.dumps(value))
    return value


def stamp_of(path: Path) -> list[object]:
    """Changes whenever the file's contents may have."""
    stat = path.stat()
    return [str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def digest_of(path: Path) -> str:
    with refusing_os_errors(f"read {path}", "Check the path."):
        return remembered(["sha256", stamp_of(path)], lambda: sha256_of(path))


def digest_of_array(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    with refusing_os_errors(
        f"write to the cache in {cache_root()}",
        "Free some space there, or set ANYRANK_CACHE to another folder.",
    ):
        yield


def _plain(fact: Any) -> Any:
    """A setting's default may be 200, and the same setting 200.0 once a checkpoint has held it."""
    if isinstance(fact, dict):
        return {key: _plain(inner) for key, inner in fact.items()}
    if isinstance(fact, list | tuple):
        return list(map(_plain, fact))
    return int(fact) if isinstance(fact, float) and fact.is_integer() else fact
