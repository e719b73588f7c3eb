"""Going through all pictures of a source: once to identify them, and once to decode them."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from common.data.cache import cache
from common.data.cache.entry_builder import Piece
from common.data.cache.rows import is_sound, open_rows, take_rows
from common.data.cache.shared_rows import fill
from common.files import remove_atomically
from common.pictures.data.decoding import Decoded, Stored, Unreadable, decode, is_grey
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.shards import ShardPictures
from common.pictures.data.sources.shared import SharedSource

Reader = Callable[[], Stored]

# What is left of 12 bits that were stored as 16.
_NEARLY_BLACK = 16
_CLASSES = "classes.json"
# A picture's row. Its digest is zeros if the file system would not give it.
_DIGEST, _IS_GREY = slice(32), 32


@dataclass(frozen=True)
class Identity:
    """Each picture's digest covers its bytes, but no name."""

    digests: np.ndarray
    all_grey: bool

    @property
    def contents(self) -> str:
        return cache.digest_of_array(self.digests)


class Survey(BaseModel):
    """What decoding found. Its `contents` covers the readable pictures alone."""

    contents: str
    channels: int
    conversions: dict[str, int]
    unreadable: dict[int, str]
    nearly_black: int = 0


def identify(source: PictureSource) -> Identity:
    identity = identify_jointly(SharedSource.alone(source))
    assert identity
    return identity


def identify_jointly(shared: SharedSource) -> Identity | None:
    """For rank 0. Reading every byte again at each restart would take hours for a large set."""
    world, limit = shared.world, shared.settings.max_megapixels

    def find() -> tuple[Path, bool]:
        folder = cache.entry("digests", shared.source.stamp, limit)
        return folder, is_sound(folder)

    def read() -> Identity:
        rows = take_rows(open_rows(folder), slice(None))
        if isinstance(shared.source, ShardPictures):
            shared.source.classes = json.loads((folder / _CLASSES).read_bytes())
        # A file system's error may pass without the file changing.
        if not rows[:, _DIGEST].any(1).all():
            remove_atomically(folder)
        return Identity(rows[:, _DIGEST], bool(rows[:, _IS_GREY].all()))

    def conclude(notes: list[Any]) -> dict[str, str]:
        classes = [name for note in notes for name in note]
        return {_CLASSES: json.dumps(classes), **cache.about(shared.source.path)}

    folder, is_known = world.on_main(find)
    if not is_known:
        rounds = partial(shared.rounds, "reading pictures", work=_look_at, takes_copies=False)
        fill(world, folder, rounds, conclude)
    return world.together(lambda: read() if world.is_main else None)


def channels_for(source: PictureSource, identity: Identity) -> int:
    wanted = source.settings.channels
    return (1 if identity.all_grey else 3) if wanted == "auto" else wanted


def decoded(
    shared: SharedSource, identity: Identity | None, channels: int, keeps: bool, start: int
) -> Iterator[list[Piece]]:
    """Rank 0 gets the readable pictures in order, if it `keeps` them, and notes on all."""

    def require_same() -> None:
        assert identity
        for piece in pieces:
            if piece.note["digest"] != cache.digest_of_array(
                identity.digests[piece.note["start"] : piece.reached]
            ):
                raise shared.differs()

    work = partial(_decode, channels=channels, keeps=keeps)
    for pieces in shared.rounds("decoding pictures", start, work, takes_copies=True):
        shared.world.on_main(require_same)
        yield pieces


def survey_of(notes: list[Any], identity: Identity, channels: int) -> Survey:
    unreadable = {index: why for note in notes for index, why in note["unreadable"]}
    conversions = sum((Counter(note["conversions"]) for note in notes), Counter[str]())
    return Survey(
        contents=cache.digest_of_array(np.delete(identity.digests, list(unreadable), 0)),
        channels=channels,
        conversions=dict(conversions.most_common()),
        unreadable=unreadable,
        nearly_black=sum(note["nearly_black"] for note in notes),
    )


def decode_all(
    source: PictureSource, identity: Identity, keep: Callable[[np.ndarray], object]
) -> Survey:
    """Hands each readable picture to `keep`, in order, and goes on past those that are not."""
    channels, notes = channels_for(source, identity), []
    for (piece,) in decoded(SharedSource.alone(source), identity, channels, True, 0):
        notes.append(piece.note)
        for pixels in piece.rows:
            keep(pixels)
    return survey_of(notes, identity, channels)


def fetch(read: Reader) -> tuple[bytes, Stored | str]:
    """A picture with its digest, or the reason why there is none."""
    try:
        stored = read()
    except Unreadable as error:
        return hashlib.sha256(str(error).encode()).digest(), str(error)
    except OSError as error:
        return bytes(32), error.strerror or str(error)
    raw = stored if isinstance(stored, bytes) else repr(stored.shape).encode() + stored.tobytes()
    return hashlib.sha256(raw).digest(), stored


def _look_at(source: PictureSource, chunk: range, pool: ThreadPoolExecutor) -> Piece:
    def look(read: Reader) -> bytes:
        digest, stored = fetch(read)
        with suppress(Unreadable):
            if not isinstance(stored, str):
                return digest + bytes([is_grey(stored, source.settings)])
        return digest + bytes([True])

    readers, classes = None, []
    if isinstance(source, ShardPictures):
        samples = source.shards.samples(np.array(chunk))
        readers = [partial(source.picture_in, sample) for sample in samples]
        classes = list(map(source.class_of, samples, chunk))
    rows = np.frombuffer(b"".join(pool.map(look, readers or source.readers(chunk))), np.uint8)
    return Piece(chunk.stop, rows.reshape(len(chunk), -1), classes)


def _decode(
    source: PictureSource, chunk: range, pool: ThreadPoolExecutor, channels: int, keeps: bool
) -> Piece:
    def attempt(read: Reader) -> tuple[bytes, Decoded | str]:
        digest, stored = fetch(read)
        if isinstance(stored, str):
            return digest, stored
        try:
            return digest, decode(stored, source.settings, channels)
        except Unreadable as error:
            return digest, str(error)

    digests, results = zip(*pool.map(attempt, source.readers(chunk)), strict=True)
    readable = [result for result in results if isinstance(result, Decoded)]
    note = {
        "start": chunk.start,
        "digest": hashlib.sha256(b"".join(digests)).hexdigest(),
        "unreadable": [
            (n, why) for n, why in zip(chunk, results, strict=True) if isinstance(why, str)
        ],
        "conversions": Counter(what for result in readable for what in result.conversions),
        "nearly_black": sum(int(result.pixels.max() <= _NEARLY_BLACK) for result in readable),
    }
    pixels = np.array([result.pixels for result in readable if keeps], np.uint8)
    return Piece(chunk.stop, pixels.reshape(-1, channels, *source.settings.height_and_width), note)
