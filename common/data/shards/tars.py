"""WebDataset's layout: neighbouring files that share a name, up to its first dot, are a sample."""

import io
import itertools
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from common.files import is_litter

# A block ends at whichever comes first.
_BLOCK_BYTES, _BLOCK_SAMPLES = 1 << 20, 32
_LARGEST_FILE = 1 << 30
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")

Block = tuple[int, int, int, int]


def blocks_of(file: IO[bytes]) -> Iterator[Block]:
    """The start, stop, count of samples and checksum of each. A ValueError says what is wrong."""
    if file.read(8).startswith(_COMPRESSED):
        raise ValueError("it is compressed, so it cannot be read in blocks; unpack it to a .tar")
    file.seek(0)
    start = stop = count = 0
    seen: set[str] = set()

    def block() -> Block:
        file.seek(start)
        return start, stop, count, zlib.crc32(file.read(stop - start))

    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for key, members in _samples_in(tar):
                if key in seen or len({_named(member) for member in members}) < len(members):
                    raise ValueError(f"'{key}' is in it twice, or in pieces; use tar --sort=name")
                seen.add(key)
                start = start if count else members[0].offset
                stop, count = members[-1].offset_data + members[-1].size, count + 1
                if count == _BLOCK_SAMPLES or stop - start >= _BLOCK_BYTES:
                    yield block()
                    count = 0
            # tarfile takes a damaged heading, or none, for the end.
            file.seek(tar.offset)
            if not (rest := file.read(_BLOCK_BYTES)) or rest.strip(b"\0"):
                raise ValueError(f"it is cut short or damaged at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise ValueError(f"it is no whole tar file ({error})") from None
    if count:
        yield block()


def samples_of(block: bytes) -> list[dict[str, Any]]:
    """Each has its files' bytes by their endings, and its name as `__key__`."""
    with tarfile.open(fileobj=io.BytesIO(block + bytes(3 * tarfile.BLOCKSIZE)), mode="r:") as tar:
        return [
            {"__key__": key}
            | {_named(m)[1]: block[m.offset_data : m.offset_data + m.size] for m in members}
            for key, members in _samples_in(tar)
        ]


def _samples_in(tar: tarfile.TarFile) -> Iterator[tuple[str, list[tarfile.TarInfo]]]:
    members = filter(_is_data, iter(tar.next, None))
    return ((key, list(run)) for key, run in itertools.groupby(members, lambda m: _named(m)[0]))


def _is_data(member: tarfile.TarInfo) -> bool:
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    if member.isdir() or any(map(is_litter, parts)) or not _named(member)[1]:
        return False
    if not member.isreg() or member.issparse():
        raise ValueError(
            f"{member.name} is no plain file; use tar --dereference --hard-dereference"
        )
    if not 0 <= member.size <= _LARGEST_FILE:
        raise ValueError(f"{member.name} is larger than 1 GiB")
    return True


def _named(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, slash, name = member.name.removeprefix("./").rpartition("/")
    stem, _, ending = name.partition(".")
    return folder + slash + stem, ending.lower()
