"""Compressed tar files. No block can be read out of one, so each is unpacked into the cache."""

import bz2
import fcntl
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from common.data.cache import cache
from common.data.shards.listing import ShardFiles
from common.files import building, remove_partials

MAX_EXPANSION = 100.0
_HARMLESS_BYTES = 256 << 20
_TAR = "shard.tar"
_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ|\]\0\0\x80": lzma.open,
}
_UNKNOWN = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}


def opener_of(file: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    """None for a plain file. Its first bytes decide, since downloads often keep a wrong name."""
    first = file.read(10)
    file.seek(0)
    if kind := _UNKNOWN.get(first[:4]):
        raise ValueError(f"it is compressed with {kind}, not gzip, bzip2 or xz; unpack it")
    return next((opener for mark, opener in _OPENERS.items() if re.match(mark, first)), None)


def unpacked(files: ShardFiles, shard: int, max_expansion: float) -> Path:
    """Made when a node first needs it. A ValueError says what is wrong with the shard."""
    folder = cache.entry("shards", _TAR, files.address, files.stamp[shard])
    if not folder.exists():
        lock = folder.with_name(f".{folder.name}.lock")
        with cache.explaining_a_full_disk():
            folder.parent.mkdir(parents=True, exist_ok=True)
            held = lock.open("w")
        with held:
            # It only spares work, so a file system without locks will do.
            with suppress(OSError):
                fcntl.flock(held, fcntl.LOCK_EX)
            try:
                if not folder.exists():
                    with files.open(shard) as file:
                        _unpack(file, folder, files.paths[shard], max_expansion)
            finally:
                lock.unlink(missing_ok=True)
                # A reading process that was forked meanwhile would keep it locked.
                with suppress(OSError):
                    fcntl.flock(held, fcntl.LOCK_UN)
    # So that `anyrank cache prune` sees it in use.
    with suppress(OSError):
        os.utime(folder)
    return folder / _TAR


def _unpack(file: IO[bytes], folder: Path, origin: str, max_expansion: float) -> None:
    opener = opener_of(file)
    stream = opener(file) if opener else file

    def more() -> bytes:
        try:
            return bytes(stream.read(1 << 20))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"it cannot be unpacked ({error})") from None

    remove_partials(folder.parent, only_abandoned=True)
    with cache.explaining_a_full_disk(), suppress(FileExistsError), building(folder) as aside:
        for name, text in cache.about(origin).items():
            (aside / name).write_text(text)
        with (aside / _TAR).open("wb") as tar:
            while tar.write(more()):
                if tar.tell() > max(_HARMLESS_BYTES, max_expansion * file.tell()):
                    raise ValueError(
                        f"it unpacks to over {max_expansion:g} times its size; "
                        "if you trust it, unpack it yourself"
                    )
