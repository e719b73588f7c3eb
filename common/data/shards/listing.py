"""From a folder, a pattern or an fsspec address to the shards that it means."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from braceexpand import braceexpand

from common.credentials import without_credentials
from common.errors import Refusal
from common.files import is_litter
from common.text import some_of
from common.urls import address_of, file_system, os_errors

_SHARD = re.compile(r".*\.(tar(\.\w+)?|tgz|parquet)", re.IGNORECASE | re.DOTALL)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(val(id(ation)?)?|test(ing)?|eval(uation)?|dev)(?![a-z])")
_MOST_SHARDS = 200_000
# What the file systems call the facts that change with a file.
_STAMP = ("size", "mtime", "created", "ETag", "etag", "LastModified", "generation")
_REMEDY = "Name a folder of .tar or .parquet files, or a pattern such as 'train-{000..127}.tar'."


@dataclass(frozen=True)
class ShardFiles:
    """`paths` are those of the address's file system. Both may hold credentials."""

    address: str
    paths: list[str]
    stamp: list[list[str]]
    notices: list[str] = field(default_factory=list)

    @property
    def are_parquet(self) -> bool:
        return _is_parquet(self.paths[0])

    @property
    def are_visible(self) -> bool:
        """From this node."""
        return bool(address_of(self.address)) or os.path.exists(self.paths[0])

    @contextmanager
    def open(self, shard: int) -> Iterator[IO[bytes]]:
        files, _ = file_system(self.address)
        with os_errors():
            file = files.open(self.paths[shard], "rb")
        with file:
            yield file

    def read(self, shard: int, start: int, stop: int) -> bytes:
        files, _ = file_system(self.address)
        with os_errors():
            return bytes(files.cat_file(self.paths[shard], start=start, end=stop))


def is_shard(name: str) -> bool:
    name = _without_query(name)
    return bool(_SHARD.fullmatch(name)) and not name.endswith((".idx", ".json", ".md5"))


def is_pattern(path: str | os.PathLike[str]) -> bool:
    return bool(re.search(r"[{*]", without_credentials(os.fspath(path)))) and not os.path.exists(
        path
    )


def list_shards(path: str | os.PathLike[str]) -> ShardFiles:
    address = address_of(path) or os.path.abspath(os.path.expanduser(path))
    remedy = _REMEDY + " Other data must be copied to a local path." * bool(address_of(path))
    found, notices = dict[str, Any](), list[str]()
    try:
        with os_errors():
            for name in _expanded(address):
                found |= _shards_at(*file_system(name), notices)
    except OSError as error:
        what = "it does not exist" if isinstance(error, FileNotFoundError) else error
        if address.startswith("http"):
            remedy += " A run keeps no password or token: give the whole address each time."
        raise Refusal(f"Cannot read {name}: {what}.", remedy) from None
    if not found:
        raise Refusal(f"{address} holds no shards.", remedy)
    if len(set(map(_is_parquet, found))) > 1:
        raise Refusal(f"{address} has both tar and Parquet files.", "Name one kind, by a pattern.")
    stamp = [[name, *(str(info.get(key)) for key in _STAMP)] for name, info in found.items()]
    return ShardFiles(address, list(found), stamp, notices)


def _without_query(name: str) -> str:
    return name.partition("?")[0] if address_of(name) else name


def _is_parquet(name: str) -> bool:
    return _without_query(name).lower().endswith(".parquet")


def _expanded(address: str) -> list[str]:
    if not is_pattern(address):
        return [address]
    # braceexpand makes each range whole before it yields.
    if re.search(r"\{-?\d*\.\.-?0*[1-9]\d{6}|\{-?0*[1-9]\d{6,}\.\.", address):
        raise Refusal(f"{address} names shards beyond number 999,999.", "Name their folder.")
    try:
        names = list(itertools.islice(braceexpand(address), _MOST_SHARDS + 1))
    except ValueError:
        raise Refusal(f"The braces in {address} do not match.", _REMEDY) from None
    if len(names) > _MOST_SHARDS:
        raise Refusal(f"{address} names over {_MOST_SHARDS:,} shards.", "Check the pattern.")
    return names


def _shards_at(files: Any, path: str, notices: list[str]) -> dict[str, Any]:
    if "*" in path and is_pattern(path):
        names = [name for name in files.glob(path) if not is_litter(os.path.basename(name))]
    elif (info := files.info(path))["type"] != "directory":
        return {path: info} if is_shard(path) else {}
    else:
        below = [name.lstrip("/").removeprefix(path.strip("/") + "/") for name in files.find(path)]
        shards = [n for n in below if is_shard(n) and not any(map(is_litter, n.split("/")))]
        names = [f"{path.rstrip('/')}/{name}" for name in _for_training(shards, notices)]
    # One at a time, since a listing describes a link and not its file.
    return {name: files.info(name) for name in sorted(filter(is_shard, names), key=_naturally)}


def _for_training(names: list[str], notices: list[str]) -> list[str]:
    """Hugging Face keeps all splits in one folder."""
    held_out = set(filter(_is_held_out, names))
    if not held_out or len(held_out) == len(names):
        return names
    notices.append(f"Left out the shards of other splits: {some_of(sorted(held_out))}.")
    return [name for name in names if name not in held_out]


def _is_held_out(name: str) -> bool:
    """By the last part of its path that names a split."""
    for part in reversed(name.lower().split("/")):
        if _TRAINING.search(part) or _HELD_OUT.search(part):
            return not _TRAINING.search(part)
    return False


def _naturally(name: str) -> list[tuple[int, str]]:
    """s-2 comes before s-10."""
    return [(len(part) * (n % 2), part) for n, part in enumerate(re.split("([0-9]+)", name))]
