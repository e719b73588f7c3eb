"""Recordings, read at the one rate that all features use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from anyrank import Refusal
from common.data.cache import cache
from common.extras import import_extra

RATE = 16_000
# The last two cannot be read, but are then named rather than ignored.
SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".m4a", ".aac")
_BLOCK = 1 << 20


class Recording(ABC):
    """`identity` is equal for two recordings only if their sound is."""

    path: Path | None = None
    identity: str
    rate: int
    channels: int
    samples: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @abstractmethod
    def stored(self, start: int, stop: int) -> np.ndarray:
        """float32 [samples, channels], at the recording's own rate."""

    def read(self, start: int, stop: int, channels: int) -> np.ndarray:
        """[channels, samples] at RATE, between two whole seconds. Beyond the ends is silence."""
        first, last = start * self.rate, stop * self.rate
        inside = range(self.samples)[max(first, 0) : last]
        sound = np.zeros((channels, last - first), np.float32)
        if inside:
            found = self.stored(inside.start, inside.stop).T
            found = found.mean(0, keepdims=True) if channels == 1 else found[:channels]
            sound[: len(found), inside.start - first :][:, : found.shape[1]] = found
        if self.rate == RATE:
            return sound
        signal = import_extra("scipy.signal", "audio", f"Sound at {self.rate} Hz")
        return signal.resample_poly(sound, RATE, self.rate, axis=1).astype(np.float32)

    def loudness(self, start: float, stop: float, columns: int) -> np.ndarray:
        """The peak of each of so many equal stretches."""
        sound = self.stored(*(min(round(t * self.rate), self.samples) for t in (start, stop)))
        width = math.ceil((stop - start) * self.rate / columns)
        peaks = np.abs(sound).max(1, initial=0)[: width * columns]
        return np.pad(peaks, (0, width * columns - len(peaks))).reshape(columns, -1).max(1)


class SoundFile(Recording):
    """Decoded once from end to end, so that damage shows before any work is done."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.identity = cache.digest_of(path)
        found = cache.remembered(["sound", self.identity], self._inspect)
        self.rate, self.channels, self.samples, self.peak = found
        if not self.samples or not math.isfinite(self.peak):
            what = "samples that are not finite" if self.samples else "no sound"
            raise Refusal(f"{path} holds {what}.", "Export it again, as WAV or FLAC.")

    def stored(self, start: int, stop: int) -> np.ndarray:
        with self._opened() as file:
            file.seek(start)
            return file.read(stop - start, "float32", always_2d=True)

    def _inspect(self) -> list[Any]:
        with self._opened() as file:
            samples, peaks = 0, [0.0]
            while len(block := file.read(_BLOCK, "float32")):
                samples += len(block)
                peaks.append(np.abs(block).max())
            return [file.samplerate, file.channels, samples, float(np.max(peaks))]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        soundfile = import_extra("soundfile", "audio", "Reading sound")
        assert self.path
        try:
            with self.path.open("rb") as raw, soundfile.SoundFile(raw) as file:
                yield file
        except (OSError, soundfile.SoundFileError) as error:
            cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
            raise Refusal(
                f"Cannot read {self.path} as sound: {str(cause).rstrip('.')}.",
                "Export it again, as WAV or FLAC.",
            ) from None
