"""From a folder, a pattern or an fsspec address to the shards that it means."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from braceexpand import braceexpand

from common.credentials import without_credentials
from common.data.shards.splits import METADATA, Download
from common.errors import Refusal
from common.files import is_litter
from common.text import some_of
from common.urls import absolute_parts_of, address_of, file_system, os_errors, parts_of

_SHARD = re.compile(r".*\.(tar(\.\w+)?|tgz|parquet)", re.IGNORECASE | re.DOTALL)
_PICTURE = re.compile(r".*\.(jpe?g|png|webp)", re.IGNORECASE)
_MOST_SHARDS = 200_000
# What the file systems call the facts that change with a file.
_STAMP = ("size", "mtime", "created", "ETag", "etag", "LastModified", "generation")
_REMEDY = "Name a folder of .tar or .parquet files, or a pattern such as 'train-{000..127}.tar'."


@dataclass(frozen=True)
class ShardFiles:
    """Each path is one of the file system of its address in `homes`. All may hold credentials."""

    address: str
    paths: list[str]
    stamp: list[list[str]]
    homes: list[str]
    notices: list[str] = field(default_factory=list)

    @property
    def are_parquet(self) -> bool:
        return _is_parquet(self.paths[0])

    @property
    def are_visible(self) -> bool:
        """From this node."""
        one_of_each = dict(zip(self.homes, self.paths, strict=True))
        return all(address_of(home) or os.path.exists(path) for home, path in one_of_each.items())

    @contextmanager
    def open(self, shard: int) -> Iterator[IO[bytes]]:
        files, _ = file_system(self.homes[shard])
        with os_errors():
            file = files.open(self.paths[shard], "rb")
        with file:
            yield file

    def read(self, shard: int, start: int, stop: int) -> bytes:
        files, _ = file_system(self.homes[shard])
        with os_errors():
            return bytes(files.cat_file(self.paths[shard], start=start, end=stop))


def is_shard(name: str) -> bool:
    name = _without_query(name)
    return bool(_SHARD.fullmatch(name)) and not name.endswith((".idx", ".json", ".md5"))


def is_pattern(path: str | os.PathLike[str]) -> bool:
    is_several = re.search(r"[{*]", without_credentials(os.fspath(path))) or parts_of(path)[1:]
    return bool(is_several) and not os.path.exists(path)


def without_side_tables(names: Sequence[str]) -> list[str]:
    """The shards, but no Parquet file that only describes the tar or the pictures beside it."""
    shards = list(filter(is_shard, names))
    described = {re.sub(r"\.(tar(\.\w+)?|tgz)$", "", n) for n in shards if not _is_parquet(n)}
    folders = {name.rpartition("/")[0] for name in names}
    described |= folders & {n.removesuffix("_stats.json") for n in names if "_stats." in n}
    is_alone = len(shards) == 1 and not any(map(_PICTURE.fullmatch, names))
    return [
        name
        for name in shards
        if name.removesuffix(".parquet") not in described
        and (is_alone or os.path.basename(name) not in METADATA)
    ]


def list_shards(path: str | os.PathLike[str]) -> ShardFiles:
    addresses = absolute_parts_of(path)
    notices = list[str]()
    found = [(home, *shard) for home in addresses for shard in _listed(home, notices).items()]
    address, paths = "::".join(addresses), [name for _, name, _ in found]
    if len(set(map(_is_parquet, paths))) > 1:
        raise Refusal(f"{address} has both tar and Parquet files.", "Name one kind, by a pattern.")
    stamp = [[name, *(str(info.get(key)) for key in _STAMP)] for _, name, info in found]
    return ShardFiles(address, paths, stamp, [home for home, _, _ in found], notices)


def _listed(address: str, notices: list[str]) -> dict[str, Any]:
    remedy = _REMEDY + " Other data must be copied to a local path." * bool(address_of(address))
    found = dict[str, Any]()
    try:
        with os_errors():
            for name in _expanded(address):
                found |= _shards_at(name, notices)
    except OSError as error:
        what = "it does not exist" if isinstance(error, FileNotFoundError) else error
        if address.startswith("http"):
            remedy += " A run keeps no password or token: give the whole address each time."
        raise Refusal(f"Cannot read {name}: {what}.", remedy) from None
    if not found:
        remedy += " Pictures that lie as files are for --data, or a Dataset of your own."
        raise Refusal(f"{address} holds no shards.", remedy)
    return found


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


def _shards_at(address: str, notices: list[str]) -> dict[str, Any]:
    files, path = file_system(address)
    if "*" in path and is_pattern(path):
        names = [name for name in files.glob(path) if not is_litter(os.path.basename(name))]
        names = without_side_tables(names)
    elif (info := files.info(path))["type"] != "directory":
        return {path: info} if is_shard(path) else {}
    else:
        below = [name.lstrip("/").removeprefix(path.strip("/") + "/") for name in files.find(path)]
        below = [name for name in below if not any(map(is_litter, name.split("/")))]
        download = Download(address, below, lambda n: files.cat_file(f"{path.rstrip('/')}/{n}"))
        names = [f"{path.rstrip('/')}/{name}" for name in _for_training(download, notices)]
    # One at a time, since a listing describes a link and not its file.
    return {name: files.info(name) for name in sorted(names, key=_naturally)}


def _for_training(download: Download, notices: list[str]) -> list[str]:
    shards = without_side_tables(download.names)
    listed = download.listed_files()
    kept = download.training_files(shards, True) if listed is None else listed.intersection(shards)
    if others := sorted(set(shards).difference(kept)):
        notices.append(f"Left out the shards of other splits: {some_of(others)}.")
    return list(kept)


def _naturally(name: str) -> list[tuple[int, str]]:
    """s-2 comes before s-10."""
    return [(len(part) * (n % 2), part) for n, part in enumerate(re.split("([0-9]+)", name))]
