"""Columns of times, timecodes or frame numbers: which frame each row is."""

import math
import re

import numpy as np

# Hours, minutes, seconds, frames and a part of one; a semicolon marks drop-frame.
_TIMECODE = re.compile(r"(\d\d?):(\d\d?):(\d\d?)([:;])(\d{1,3})(\.\d+)?")
_CLOCK = re.compile(r"(?:\d{4}-\d\d-\d\d[T ])?(?:(\d\d?):)?(\d\d?):(\d\d[.,]\d+)Z?")
_BASES = (24, 25, 30, 48, 50, 60, 72, 90, 96, 100, 120, 240)
_DAY = 24 * 3600


def read_timecodes(cells: list[str]) -> np.ndarray | None:
    """In frames or in seconds; NaN where a cell is none. None if they are no timecodes."""
    for pattern, convert in ((_TIMECODE, _frames_of), (_CLOCK, _seconds_of)):
        found = {n: match for n, cell in enumerate(cells) if (match := pattern.fullmatch(cell))}
        if 2 * len(found) > len(cells):
            times = np.full(len(cells), np.nan)
            times[list(found)] = convert(list(found.values()))
            return times
    return None


def place_rows(
    times: np.ndarray, lines: list[int], what: str, is_rounded: bool
) -> tuple[np.ndarray, float]:
    """Each row's frame, and the time from frame to frame: 0 if the times do not rise."""
    rows, known = np.arange(len(times)), np.flatnonzero(np.isfinite(times))
    if len(known) < 2 or times[known[-1]] <= times[known[0]]:
        return rows, 0
    elapsed = times[known] - times[known[0]]
    steps = np.diff(elapsed) / np.diff(known)
    # The second is for a recorder that has fallen to half its rate for most of the take.
    usual = np.quantile(steps, [0.5, 0.1], method="lower")
    candidates = [rows + _skipped(elapsed, known, step, len(rows)) for step in usual if step > 0]
    # A coarse clock makes some steps long too, but at even intervals.
    is_coarse = is_rounded and candidates and candidates[0][-1] - rows[-1] > 2
    for frames in [rows, *candidates] if is_coarse else [*candidates, rows]:
        counted = frames[known] - frames[known[0]]
        period = elapsed[-1] / counted[-1]
        drift = np.abs(elapsed - period * counted)
        # Live Link Face stamps a row when it has been computed, which may be frames later.
        slack = 3 if what == "times" and not is_rounded and frames is rows else 1.001
        if drift.max() <= slack * period and frames[-1] < 2 * len(rows):
            return frames.astype(np.int64), float(period)
    line = lines[known[np.abs(steps - usual[0]).argmax() + 1]]
    raise ValueError(f"its {what} are not evenly spaced, around line {line}")


def _skipped(elapsed: np.ndarray, known: np.ndarray, usual: float, count: int) -> np.ndarray:
    """For each row, how many frames are missing before it."""
    steps, skipped = np.diff(elapsed) / np.diff(known), np.zeros(count)
    period = steps[(steps >= 0) & (steps < 1.75 * usual)].mean()
    late = np.cumsum(np.r_[0, np.diff(elapsed) / period - np.diff(known)].round())
    # A row that is only stamped late is followed by one that is early.
    skipped[known] = np.minimum.accumulate(late[::-1])[::-1].clip(0)
    return np.maximum.accumulate(skipped)


def _frames_of(found: list[re.Match[str]]) -> np.ndarray:
    hours, minutes, seconds, frames = np.array([m.group(1, 2, 3, 5) for m in found], int).T
    base = next((base for base in _BASES if base > frames.max()), frames.max() + 1)
    if len(found) >= 2 * base:
        base = np.ptp(frames) + max(1, math.gcd(*(frames - frames.min()).tolist()))
    minutes += 60 * hours
    minutes += 24 * 60 * (minutes < minutes[0] - 12 * 60)
    dropped = round(base / 15) * (minutes - minutes // 10) if found[0][4] == ";" else 0
    return (60 * minutes + seconds) * base + frames - dropped + [float(m[6] or 0) for m in found]


def _seconds_of(found: list[re.Match[str]]) -> np.ndarray:
    parts = [(m[1] or 0, m[2], m[3].replace(",", ".")) for m in found]
    seconds = np.array(parts, float) @ [3600, 60, 1]
    return seconds + _DAY * (seconds < seconds[0] - _DAY / 2)


def is_timecode(cell: str) -> bool:
    return bool(_TIMECODE.fullmatch(cell))
