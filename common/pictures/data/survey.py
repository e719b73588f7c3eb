"""Going through all pictures of a source: once to identify them, and once to decode them."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

from common.data.cache import remembered
from common.distributed.signals import stop_request
from common.errors import Refusal
from common.pacing import Pace
from common.pictures.data.decoding import (
    DECODER_VERSION,
    Decoded,
    Stored,
    Unreadable,
    decode,
    is_grey,
)
from common.pictures.data.sources.base import PictureSource

T = TypeVar("T")
Reader = Callable[[], Stored]

# What is left of 12 bits that were stored as 16.
_NEARLY_BLACK = 16
_MOST_THREADS = 32
_BYTES_IN_FLIGHT = 128 << 20


class Identity(BaseModel):
    """`contents` covers the pictures' bytes and their order, but no name."""

    contents: str
    all_grey: bool


class Survey(BaseModel):
    """What decoding found. Its `contents` covers the readable pictures alone."""

    contents: str
    channels: int
    conversions: dict[str, int]
    unreadable: dict[int, str]
    nearly_black: int = 0


def identify(source: PictureSource) -> Identity:
    """Reading every byte again at each restart would take hours for a large set."""
    found: list[Identity] = []

    def look(read: Reader) -> tuple[bytes, bool]:
        digest, stored = _fetch(read)
        with suppress(Unreadable):
            return digest, isinstance(stored, str) or is_grey(stored, source.settings)
        return digest, True

    def read_all() -> dict[str, object] | None:
        contents, all_grey, all_read = hashlib.sha256(), True, True
        for digest, grey in _each(source, "Reading pictures", look):
            contents.update(digest or b"?")
            all_grey, all_read = all_grey and grey, all_read and bool(digest)
        found.append(Identity(contents=contents.hexdigest(), all_grey=all_grey))
        # A file system's error may pass without the file changing.
        return found[0].model_dump() if all_read else None

    memo = remembered([DECODER_VERSION, source.stamp, source.settings.max_megapixels], read_all)
    return Identity.model_validate(memo) if memo else found[0]


def channels_for(source: PictureSource, identity: Identity) -> int:
    wanted = source.settings.channels
    return (1 if identity.all_grey else 3) if wanted == "auto" else wanted


def decode_all(
    source: PictureSource, identity: Identity, keep: Callable[[np.ndarray], object]
) -> Survey:
    """Hands each readable picture to `keep`, in order, and goes on past those that are not."""
    channels = channels_for(source, identity)

    def attempt(read: Reader) -> tuple[bytes, Decoded | str]:
        digest, stored = _fetch(read)
        if isinstance(stored, str):
            return digest, stored
        try:
            return digest, decode(stored, source.settings, channels)
        except Unreadable as error:
            return digest, str(error)

    everything, readable = hashlib.sha256(), hashlib.sha256()
    conversions, unreadable, nearly_black = Counter[str](), {}, 0
    for index, (digest, result) in enumerate(_each(source, "Decoding pictures", attempt)):
        everything.update(digest or b"?")
        if isinstance(result, str):
            unreadable[index] = result
        else:
            readable.update(digest)
            conversions.update(result.conversions)
            nearly_black += int(result.pixels.max() <= _NEARLY_BLACK)
            keep(result.pixels)
    if everything.hexdigest() != identity.contents:
        raise Refusal(f"{source.path} changed while it was read.", "Try again once it is at rest.")
    return Survey(
        contents=readable.hexdigest(),
        channels=channels,
        conversions=dict(conversions.most_common()),
        unreadable=unreadable,
        nearly_black=nearly_black,
    )


def _fetch(read: Reader) -> tuple[bytes, Stored | str]:
    """A picture with its digest, or the reason why there is none."""
    try:
        stored = read()
    except Unreadable as error:
        return hashlib.sha256(str(error).encode()).digest(), str(error)
    except OSError as error:
        return b"", error.strerror or str(error)
    raw = stored if isinstance(stored, bytes) else repr(stored.shape).encode() + stored.tobytes()
    return hashlib.sha256(raw).digest(), stored


def _each(source: PictureSource, label: str, work: Callable[[Reader], T]) -> Iterator[T]:
    pace = Pace(label, len(source))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(_MOST_THREADS, cores or 1)
    block = max(1, min(source.block, _BYTES_IN_FLIGHT // (3 * source.settings.resolution**2)))
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(source), block):
            stop_request.raise_if_requested()
            pace.reached(start)
            yield from pool.map(work, source.readers(range(start, min(start + block, len(source)))))
