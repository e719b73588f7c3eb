"""WebDataset's layout: neighbouring files that share a name, up to its first dot, are a sample."""

import io
import itertools
import json
import re
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from common.data.shards.forms import Form
from common.files import is_litter

# A block ends at whichever comes first.
_BLOCK_BYTES, _BLOCK_SAMPLES = 1 << 20, 32
_LARGEST_FILE = 1 << 30
# WebDataset keeps these for notes on a shard.
_NOTES = re.compile(r"__[^/]*__(/|$)")
# More are taken for names: words in a shard of one sample, or numbers in any.
_MOST_WORDS, _MOST_FRAMES = 8, 1000

Block = tuple[int, int, int, int]
# A sample's name, and its files by their endings.
Group = tuple[str, dict[str, tarfile.TarInfo]]


def blocks_of(
    file: IO[bytes], form: Form | None = None, numbers_are_names: bool = False
) -> tuple[list[Block], bool]:
    """The start, stop, count of samples and checksum of each, and whether names hold dots.

    `form` takes note of the samples. A ValueError says what is wrong.
    """
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            members = _members_of(tar)
            # tarfile takes a damaged heading, or none, for the end.
            file.seek(tar.offset)
            if not (rest := file.read(_BLOCK_BYTES)) or rest.strip(b"\0"):
                raise ValueError(f"it is cut short or damaged at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise ValueError(f"it is no whole tar file ({error})") from None
    blocks, dotted = [], _names_hold_dots(members, numbers_are_names)
    for start, stop, groups in _in_blocks(_grouped(members, dotted)):
        file.seek(start)
        raw = file.read(stop - start)
        blocks.append((start, stop, len(groups), zlib.crc32(raw)))
        if form:
            form.add([_outline(_sample(group, raw, start)) for group in groups])
    return blocks, dotted


def samples_of(block: bytes, dotted: bool = False) -> list[dict[str, Any]]:
    """Each has its files' bytes by their endings, and its name as `__key__`."""
    with tarfile.open(fileobj=io.BytesIO(block + bytes(3 * tarfile.BLOCKSIZE)), mode="r:") as tar:
        return [_sample(group, block, 0) for group in _grouped(_members_of(tar), dotted)]


def _sample(group: Group, block: bytes, start: int) -> dict[str, Any]:
    places = ((ending, m.offset_data - start, m.size) for ending, m in group[1].items())
    return {"__key__": group[0]} | {ending: block[at : at + size] for ending, at, size in places}


def _outline(sample: dict[str, Any]) -> dict[str, Any]:
    """Of all files, only JSON has a form of its own."""
    for ending in sample:
        if ending.rpartition(".")[2] == "json":
            with suppress(ValueError, RecursionError):
                sample[ending] = json.loads(sample[ending])
    return sample


def _in_blocks(groups: Iterator[Group]) -> Iterator[tuple[int, int, list[Group]]]:
    held: list[Group] = []
    start = stop = 0
    for group in groups:
        members = list(group[1].values())
        start = start if held else members[0].offset
        stop = members[-1].offset_data + members[-1].size
        held.append(group)
        if len(held) == _BLOCK_SAMPLES or stop - start >= _BLOCK_BYTES:
            yield start, stop, held
            held = []
    if held:
        yield start, stop, held


def _grouped(members: list[tarfile.TarInfo], dotted: bool) -> Iterator[Group]:
    names = list(map(_parts_of, members))
    whole = {(stem, middle) for stem, middle, _ in names}

    def key_of(stem: str, middle: str) -> str:
        if not dotted or (stem, "") in whole:
            return stem
        # Beside 10.00.jpg, 10.00.mask.png belongs to that sample.
        while (stem, (cut := middle.rpartition("."))[0]) in whole and _is_word(cut[2]):
            middle = cut[0]
        return f"{stem}.{middle}"

    keys, seen = [key_of(stem, middle) for stem, middle, _ in names], set()
    for key, pairs in itertools.groupby(zip(keys, members, strict=True), lambda pair: pair[0]):
        run = [member for _, member in pairs]
        files = {m.name.removeprefix("./")[len(key) + 1 :].lower(): m for m in run}
        if key in seen or len(files) < len(run):
            raise ValueError(f"'{key}' is in it twice, or in pieces; use tar --sort=name")
        seen.add(key)
        yield key, files


def _names_hold_dots(members: list[tarfile.TarInfo], numbers_are_names: bool) -> bool:
    """Whether the middle of a.MIDDLE.jpg is part of a name. That of an ending would recur."""
    middles = defaultdict(set)
    for stem, middle, _ in map(_parts_of, members):
        middles[stem].add(middle.lower())
    counts = Counter(middle for own in middles.values() for middle in own)

    def is_ending(middle: str) -> bool:
        if _is_word(middle):
            return counts[middle] > 1 or (len(middles) == 1 and len(counts) <= _MOST_WORDS)
        # Numbers, such as times of day, also recur by chance.
        is_common = counts[middle] > max(1, len(middles) / 2)
        return is_common and len(counts) <= _MOST_FRAMES and not numbers_are_names

    doubtful = [own for own in middles.values() if "" not in own]
    return 2 * sum(any(map(is_ending, own)) for own in doubtful) < len(doubtful)


def _is_word(text: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d][\w.-]*", text))


def _members_of(tar: tarfile.TarFile) -> list[tarfile.TarInfo]:
    return list(filter(_is_data, iter(tar.next, None)))


def _is_data(member: tarfile.TarInfo) -> bool:
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    if member.isdir() or any(map(is_litter, parts)) or _NOTES.match(member.name):
        return False
    if not any(_parts_of(member)[1:]):
        return False
    if not member.isreg() or member.issparse():
        raise ValueError(
            f"{member.name} is no plain file; use tar --dereference --hard-dereference"
        )
    if not 0 <= member.size <= _LARGEST_FILE:
        raise ValueError(f"{member.name} is larger than 1 GiB")
    return True


def _parts_of(member: tarfile.TarInfo) -> tuple[str, str, str]:
    """What is before its name's first dot, between that and the last, and after it."""
    folder, slash, name = member.name.removeprefix("./").rpartition("/")
    stem, _, rest = name.partition(".")
    middle, _, last = rest.rpartition(".")
    return folder + slash + stem, middle, last
