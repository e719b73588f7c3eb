"""Motion as CSV: a row for each frame, and a named column for each channel."""

import csv
import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from common.text import decode_text, printable

_DELIMITERS = ",;\t|"
_TIME = re.compile(r"(t|time|timestamp|seconds?|secs?)([ _]?[(\[]?(?P<unit>m?s)(ec)?[)\]]?)?")
# Columns that say where a row is, and Live Link Face's count of its channels.
_NO_CHANNEL = re.compile(
    r"|#|index|unnamed: 0.*|frames?([ _]?(id|index|number))?|timecode|blendshapecount"
)
_MISSING = re.compile(r"|nan|na|n/a|null|none|#n/a")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_MOST_TITLE_ROWS = 10


@dataclass(frozen=True)
class Motion:
    """`values` is float32 [frames, channels], with NaN where something is missing."""

    values: np.ndarray
    names: list[str] | None = None
    fps: float | None = None


def parse_motion(raw: bytes) -> Motion:
    """A ValueError says what is wrong."""
    rows = _rows(re.sub(r"\A\"?sep=.\"?\s*?[\r\n]", "", decode_text(raw)))
    first = next((n for n, (_, row) in enumerate(rows) if _is_frame(row, rows[-1][1])), None)
    if first is None or first > _MOST_TITLE_ROWS:
        raise ValueError("it has no rows of numbers")
    body = rows[first:]
    if first == 0:
        return Motion(_numbers(body, dict(enumerate(range(1, len(body[0][1]) + 1)))))
    headings = rows[first - 1][1]
    times = {n: found for n, h in enumerate(headings) if (found := _TIME.fullmatch(h.lower()))}
    channels = {
        n: _unquoted(heading)
        for n, heading in enumerate(headings)
        if n not in times and not _NO_CHANNEL.fullmatch(heading.lower())
    }
    names = list(channels.values())
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two columns are called {twice[0]}")
    for line, row in body:
        if len(row) <= max(channels, default=0) or any(row[len(headings) :]):
            raise ValueError(f"line {line} has {len(row)} cells, but the heading {len(headings)}")
    clock = next((n for n in times if _is_number(body[0][1][n])), None)
    fps = None if clock is None else _rate(body, clock, times[clock]["unit"] == "ms")
    return Motion(_numbers(body, channels), names, fps)


def format_motion(values: np.ndarray, names: list[str], fps: float) -> str:
    """With a first column of seconds. No spreadsheet takes a name for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["time", *("'" + name if _FORMULA.match(name) else name for name in names)])
    writer.writerows([f"{n / fps:.6f}", *map(str, row)] for n, row in enumerate(values))
    return text.getvalue()


Rows = list[tuple[int, list[str]]]


def _rows(text: str) -> Rows:
    """With their line numbers. Where commas are decimal, the delimiter is the rarer sign."""
    lines = [line for line in text.splitlines() if line.strip()]
    last = re.sub(r'"[^"]*"', "", lines[-1]) if lines else ""
    delimiter = next((sign for sign in reversed(_DELIMITERS) if sign in last), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [cell.strip("\ufeff\u200b\0").strip() for cell in r]) for r in reader
        ]
    except csv.Error as error:
        raise ValueError(f"it is no CSV file ({error})") from None
    filled = [n for n, (_, row) in enumerate(rows) if any(row)]
    # A row of empty cells between others is a missing frame; an empty line is nothing.
    kept = rows[filled[0] : filled[-1] + 1] if filled else []
    return [(line, row) for line, row in kept if any(row) or len(row) > 1]


def _is_frame(row: list[str], last: list[str]) -> bool:
    """A heading has words where the last row has numbers, or counts its columns from 0."""
    counted = row[1:] if not _is_number(row[0]) else row
    if len(counted) > 2 and counted == list(map(str, range(len(counted)))):
        return False
    columns = [n for n, cell in enumerate(last) if _is_number(cell)] or list(range(len(last)))
    cells = [row[n] for n in columns if n < len(row)]
    words = [cell for cell in cells if not (_is_number(cell) or _is_missing(cell))]
    if len(cells) < len(columns):
        return False
    # A title has empty cells beside its words, where a frame with a slip in it has numbers.
    return sum(map(_is_number, cells)) >= len(words) if words else any(cells)


def _number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def _is_number(cell: str) -> bool:
    try:
        return not math.isnan(_number(cell)) and "_" not in cell
    except ValueError:
        return False


def _is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.lower()))


def _numbers(rows: Rows, columns: Mapping[int, object]) -> np.ndarray:
    values = np.full((len(rows), len(columns)), np.nan)
    for frame, (line, row) in enumerate(rows):
        if len(row) <= max(columns, default=0):
            raise ValueError(f"line {line} has only {len(row)} cells")
        for channel, column in enumerate(columns):
            try:
                values[frame, channel] = _number(row[column])
            except ValueError:
                if not _is_missing(row[column]):
                    cell = printable(row[column][:30])
                    raise ValueError(
                        f"line {line} has '{cell}' in column {columns[column]}"
                    ) from None
    return values


def _rate(rows: Rows, column: int, in_milliseconds: bool) -> float | None:
    times = _numbers(rows, {column: "of times"})[:, 0] / (1000 if in_milliseconds else 1)
    frames = np.flatnonzero(np.isfinite(times))
    if len(frames) < 2 or times[frames[-1]] <= times[frames[0]]:
        return None
    period = (times[frames[-1]] - times[frames[0]]) / (frames[-1] - frames[0])
    drift = np.abs(times[frames] - times[frames[0]] - period * (frames - frames[0]))
    if drift.max() > period:
        line = rows[frames[drift.argmax()]][0]
        raise ValueError(f"its times are not evenly spaced, around line {line}")
    # Steps of 1 or more count frames or milliseconds, whatever their heading says.
    return 1 / period if period < 1 else None


def _unquoted(name: str) -> str:
    return printable(name[1:] if name.startswith("'") and _FORMULA.match(name) else name)
