"""Decoding a set of pictures once, into arrays on disk that are keyed by its contents."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from common.data.decoding import DECODER_VERSION, DECODING_ERRORS, decode, is_grey
from common.data.picture_settings import PictureSettings
from common.data.picture_sources import PictureFile, PictureSource, open_source
from common.distributed.signals import stop_request
from common.errors import Refusal
from common.files import building, remove_partials, write_atomically

T = TypeVar("T")

_CHUNK = 256
_PROGRESS_SECONDS = 10.0

log = logging.getLogger("anyrank")


class Survey(BaseModel):
    """The fingerprint covers the files' bytes, their order and their labels, but no path."""

    fingerprint: str
    all_grey: bool
    class_names: list[str]


def cache_root() -> Path:
    if chosen := os.environ.get("ANYRANK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anyrank"


def prepare(path: Path, settings: PictureSettings) -> Path:
    """The folder with images.npy, labels.npy and survey.json, built if it is not there yet."""
    source = open_source(path)
    try:
        survey = _remembered_survey(source)
        channels = (
            (1 if survey.all_grey else 3) if settings.channels == "auto" else settings.channels
        )
        name = f"{survey.fingerprint[:32]}-{settings.resolution}x{channels}-v{DECODER_VERSION}"
        target = cache_root() / "pictures" / name
        if not target.exists():
            remove_partials(target.parent, only_abandoned=True)
            with suppress(FileExistsError), building(target) as folder:
                _write_images(source, folder / "images.npy", settings.resolution, channels)
                np.save(folder / "labels.npy", np.array(source.classes()[1], dtype=np.int64))
                (folder / "survey.json").write_text(survey.model_dump_json())
    except OSError as error:
        raise Refusal(
            f"Cannot write the decoded pictures to {cache_root()}: {error.strerror or error}.",
            "Free some space there, or set ANYRANK_CACHE to another folder.",
        ) from None
    return target


def _remembered_survey(source: PictureSource) -> Survey:
    """Reading every byte again at each restart would take hours for a large set."""
    listing = hashlib.sha256(os.fsencode(source.path))
    for file in source.files:
        listing.update(ascii(file).encode())
    memo = cache_root() / "surveys" / f"{listing.hexdigest()}.json"
    with suppress(OSError, ValidationError):
        return Survey.model_validate_json(memo.read_bytes())
    survey = _survey(source)
    memo.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(memo, survey.model_dump_json())
    return survey


def _survey(source: PictureSource) -> Survey:
    names, labels = source.classes()
    fingerprint, all_grey = hashlib.sha256(), True
    # A file without a header is left for decoding to name, together with all other bad ones.
    results = _map_files(
        source, "Reading", lambda raw: (hashlib.sha256(raw).digest(), _seems_grey(raw))
    )
    for (digest, grey), label in zip(results, labels, strict=True):
        fingerprint.update(digest + label.to_bytes(4, "little"))
        all_grey &= grey
    printable = [name.encode(errors="replace").decode() for name in names]
    return Survey(fingerprint=fingerprint.hexdigest(), all_grey=all_grey, class_names=printable)


def _seems_grey(raw: bytes) -> bool:
    try:
        return is_grey(raw)
    except DECODING_ERRORS:
        return False


def _write_images(source: PictureSource, path: Path, resolution: int, channels: int) -> None:
    shape = (len(source.files), channels, resolution, resolution)
    # Written as a stream: a memory map would meet a full disk with SIGBUS.
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": shape}
        )
        for pixels in _map_files(source, "Decoding", lambda raw: decode(raw, resolution, channels)):
            file.write(pixels.tobytes())


def _map_files(source: PictureSource, verb: str, convert: Callable[[bytes], T]) -> Iterator[T]:
    """In parallel and in order. Goes on past a bad file, so that all of them can be named."""
    unreadable: list[str] = []

    def attempt(file: PictureFile) -> T | None:
        try:
            return convert(source.read(file))
        except DECODING_ERRORS as error:
            unreadable.append(f"  {file.name}: {error}")
            return None

    last_word = time.monotonic()
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(source.files), _CHUNK):
            stop_request.raise_if_requested()
            if time.monotonic() - last_word > _PROGRESS_SECONDS:
                log.info("%s pictures: %d of %d", verb, start, len(source.files))
                last_word = time.monotonic()
            for result in pool.map(attempt, source.files[start : start + _CHUNK]):
                if result is not None and not unreadable:
                    yield result
    if unreadable:
        raise Refusal(
            "\n".join(
                [f"{len(unreadable)} file(s) in {source.path} cannot be read:", *sorted(unreadable)]
            ),
            "Repair or remove them.",
        )
