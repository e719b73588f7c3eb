"""What a set's takes have in common, and whether one of them conforms to it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from anyrank import Refusal
from common.text import some_of
from trainers.audio2motion.data.audio import SoundFile
from trainers.audio2motion.data.layouts import DESCRIPTION
from trainers.audio2motion.data.settings import TakeSettings
from trainers.audio2motion.data.tables import Motion

_WHOLE_RATES = (10, 12, 15, 20, 24, 25, 30, 40, 48, 50, 60, 72, 90, 100, 120, 200, 240)
_BROADCAST_RATES = (24000 / 1001, 30000 / 1001, 60000 / 1001)


@dataclass(frozen=True)
class Candidate:
    name: str
    file: str
    recording: SoundFile
    motion: Motion


def unnamed(channels: int) -> list[str]:
    return [f"channel_{n}" for n in range(channels)]


def channel_names(
    candidates: list[Candidate], described: list[str] | None, path: Path
) -> list[str]:
    """Those that most takes have."""
    ((width, _),) = Counter(c.motion.values.shape[1] for c in candidates).most_common(1)
    named = [c.motion.names for c in candidates if c.motion.names and len(c.motion.names) == width]
    if described and len(described) != width:
        raise Refusal(
            f"{path / DESCRIPTION} names {len(described)} channels, but the takes have {width}.",
            "Correct it, or remove it. Arrays are [frames, channels].",
        )
    votes = Counter(map(frozenset, named))
    usual = max(named, key=lambda names: votes[frozenset(names)], default=None)
    return described or usual or unnamed(width)


def frame_rate(candidates: list[Candidate], tolerance: float) -> tuple[float, str]:
    """And where it comes from. Lengths count only if they suggest a usual rate."""
    stated = sorted((c.motion.fps, len(c.motion.values)) for c in candidates if c.motion.fps)
    if stated:
        rate, frames = stated[len(stated) // 2]
        # Times are often rounded to milliseconds.
        return _usual(rate, 0.001 * rate**2 / frames) or round(rate, 3), "as the files say"
    middle = sorted(candidates, key=_apparent_rate)[len(candidates) // 2]
    rate, seconds = _apparent_rate(middle), middle.recording.seconds
    if usual := _usual(rate, 2 / seconds) or _usual(rate, (1 + tolerance * rate) / seconds):
        return usual, "judging by the lengths"
    raise Refusal(
        f"{middle.file} has {len(middle.motion.values):,} frames for {seconds:.2f} s of sound. "
        f"That would be {rate:.4g} a second, which is no usual rate.",
        "Give the true rate as data.fps or in channels.json. Arrays are [frames, channels].",
    )


def own_rate(candidate: Candidate, fps: float) -> float:
    """The set's rate, unless the file states one that would put it out by over a frame."""
    stated = candidate.motion.fps or fps
    return stated if abs(stated - fps) * candidate.recording.seconds > 1 else fps


def conformed(
    candidate: Candidate, names: list[str], fps: float, settings: TakeSettings
) -> np.ndarray:
    """Its motion as float32, with those channels, at its own rate.

    A ValueError says how it disagrees.
    """
    values, own, rate = candidate.motion.values, candidate.motion.names, own_rate(candidate, fps)
    seconds = candidate.recording.seconds
    if values.shape[1] != len(names):
        hint = "; is it transposed?" if len(values) == len(names) else ""
        raise ValueError(f"{values.shape[1]} channels, where others have {len(names)}{hint}")
    if candidate.motion.skeleton and own != names:
        # The order of a joint's rotations is part of what they mean.
        raise ValueError("its joints, or the order of their channels, differ from the others'")
    if own and own != names:
        values = columns_named(names, values, own)
    if rate != fps and not (candidate.motion.skeleton and settings.reader_version > 1):
        raise ValueError(f"its times are at {rate:.5g} fps, not {fps:.5g}")
    if abs(len(values) / rate - seconds) > settings.tolerance + 1 / rate:
        raise ValueError(
            f"{len(values):,} frames are {len(values) / rate:.2f} s at {rate:.5g} fps, "
            f"but the sound lasts {seconds:.2f} s"
        )
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, order="C")
    is_present = np.isfinite(values)
    if is_present.any() and not (is_filled := is_present.any(0)).all():
        raise ValueError(f"{some_of(np.array(names)[~is_filled].tolist())} has no value at all")
    values[~is_present.all(1)] = np.nan
    return values


def resampled(values: np.ndarray, rate: float, fps: float) -> np.ndarray:
    """From `rate` to `fps`, along straight lines, so angles must be continuous already."""
    if rate == fps:
        return values
    places = np.arange(max(1, round(len(values) * fps / rate))) * rate / fps
    columns = [np.interp(places, np.arange(len(values)), column) for column in values.T]
    return np.stack(columns, 1).astype(values.dtype)


def columns_named(names: list[str], values: np.ndarray, own: list[str]) -> np.ndarray:
    """Of `values`, whose columns are called `own`."""
    if lacking := [name for name in names if name not in own]:
        raise ValueError(f"it has no column {some_of(lacking)}")
    return values[:, [own.index(name) for name in names]]


def _apparent_rate(candidate: Candidate) -> float:
    return len(candidate.motion.values) / candidate.recording.seconds


def _usual(rate: float, slack: float) -> float | None:
    """A whole one if possible: a frame more or less must not make 29.97 of 30."""
    for rates in (_WHOLE_RATES, _BROADCAST_RATES):
        if abs((nearest := min(rates, key=lambda usual: abs(usual - rate))) - rate) <= slack:
            return float(nearest)
    return None
