"""Motion as CSV: a row for each frame, and a named column for each channel."""

import csv
import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from common.text import WINDOWS, decode_table, printable

Rows = list[tuple[int, list[str]]]

# These match a heading in lower case, without anything but its letters and digits.
_TIME = re.compile(
    r"(t|time|timestamp|timecode|elapsed|(?=s))(in)?(?P<unit>ms|(milli)?sec(ond)?s?|s)?"
)
_COUNTER = re.compile(r"|index|unnamed0.*|frames?(id|idx|index|no|nr|num|number|count)?")
# What Live Link Face and OpenFace say about a frame.
_BOOKKEEPING = re.compile(r"blendshapecount|faceid|confidence|success")
_MISSING = re.compile(r"|nan|na|n/a|null|none|#n/a")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_MOST_TITLE_ROWS = 10


@dataclass(frozen=True)
class Motion:
    """`values` is [frames, channels], with NaN where something is missing."""

    values: np.ndarray
    names: list[str] | None = None
    fps: float | None = None


def parse_motion(raw: bytes, encoding: str = WINDOWS) -> Motion:
    """A ValueError says what is wrong."""
    rows = _rows(decode_table(raw, encoding))
    headings, body = _split(rows)
    if not headings:
        return Motion(_numbers(body, {n: n + 1 for n in range(len(body[0][1]))}))
    plain = [re.sub(r"[\W_]", "", heading.lower()) for heading in headings]
    clocks = {
        n: found for n, word in enumerate(plain) if word != "s" and (found := _TIME.fullmatch(word))
    }
    counters = [n for n, word in enumerate(plain) if _COUNTER.fullmatch(word)]
    channels = {
        n: _unquoted(heading)
        for n, heading in enumerate(headings)
        if n not in clocks
        and n not in counters
        and not _BOOKKEEPING.fullmatch(plain[n])
        and not _holds_remarks(body, n)
    }
    names = list(channels.values())
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two columns are called {twice[0]}")
    for line, row in body:
        if len(row) <= max(channels, default=0) or any(row[len(headings) :]):
            raise ValueError(f"line {line} has {len(row)} cells, but the heading {len(headings)}")
    values = _numbers(body, channels)
    if "success" in plain:
        values[_column(body, plain.index("success")) == 0] = np.nan
    for column in counters:
        _period(body, column, "frame numbers")
    periods = (
        _period(body, n, "times") / (1000 if (clock["unit"] or "").startswith("m") else 1)
        for n, clock in clocks.items()
    )
    # Steps of 1 or more count frames or milliseconds, whatever their heading says.
    return Motion(values, names, next((1 / period for period in periods if 0 < period < 1), None))


def format_motion(values: np.ndarray, names: list[str], fps: float) -> str:
    """With a first column of seconds. No spreadsheet takes a name for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["time", *("'" + name if _FORMULA.match(name) else name for name in names)])
    writer.writerows([f"{n / fps:.6f}", *map(str, row)] for n, row in enumerate(values))
    return text.getvalue()


def _rows(text: str) -> Rows:
    """With their line numbers. Where commas are decimal, the delimiter is the rarer sign."""
    lines = [line for line in text.splitlines() if re.search(r"\w", line)]
    last = re.sub(r'"[^"]*"', "", lines[-1]).strip(" ") if lines else ""
    delimiter = next((sign for sign in "\t;|, " if sign in last), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [c.strip("\ufeff\u200b\0").strip() for c in r]) for r in reader]
    except csv.Error as error:
        raise ValueError(f"it is no CSV file ({error})") from None
    blank = {n for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if not line.strip(" ")}
    filled = [n for n, (_, row) in enumerate(rows) if any(row)]
    # A row of empty cells before others is a missing frame. An empty line is nothing.
    kept = (
        [(line, row) for line, row in rows[filled[0] : filled[-1] + 1] if line not in blank]
        if filled
        else []
    )
    return [(line, row[row[0] == "#" and delimiter == " " :]) for line, row in kept]


def _split(rows: Rows) -> tuple[list[str], Rows]:
    """The heading, if there is one, and the frames. Titles and a row of units are passed over."""
    cells = [row for _, row in rows]
    first = next((n for n in range(len(rows)) if _is_frame(cells[n], cells[-1])), None)
    if first is None or first > _MOST_TITLE_ROWS:
        raise ValueError("it has no rows of numbers")
    above = [n for n in range(first) if any(cells[n])]
    if not above:
        return [], rows
    most = max(len(set(cells[n]) - {""}) for n in above)
    heading = next(cells[n] for n in above if len(set(cells[n]) - {""}) == most)
    return cells[above[-1]] if most == 1 else heading, rows[above[-1] + 1 :]


def _is_frame(row: list[str], last: list[str]) -> bool:
    """A heading has words where the last row has numbers, or counts its columns from 0."""
    counted = row if _is_number(row[0]) else row[1:]
    if counted and counted == list(map(str, range(len(counted)))):
        is_evident = len(counted) > 2 or counted != row or any("." in cell for cell in last)
        if is_evident and len(row) > 1:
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


def _holds_remarks(rows: Rows, column: int) -> bool:
    cells = [row[column] for _, row in rows if column < len(row)]
    return not any(map(_is_number, cells)) and not all(map(_is_missing, cells))


def _column(rows: Rows, column: int) -> np.ndarray:
    cells = (row[column] if column < len(row) else "" for _, row in rows)
    return np.array([_number(cell) if _is_number(cell) else np.nan for cell in cells])


def _period(rows: Rows, column: int, what: str) -> float:
    """The even step from row to row; 0 where the column holds no rising numbers."""
    values = _column(rows, column)
    frames = np.flatnonzero(np.isfinite(values))
    if len(frames) < 2 or values[frames[-1]] <= values[frames[0]]:
        return 0
    elapsed, counted = values[frames] - values[frames[0]], frames - frames[0]
    period = elapsed[-1] / counted[-1]
    if (drift := np.abs(elapsed - period * counted)).max() > period:
        line = rows[frames[drift.argmax()]][0]
        raise ValueError(f"its {what} are not evenly spaced, around line {line}")
    return float(period)


def _unquoted(name: str) -> str:
    return printable(name[1:] if name.startswith("'") and _FORMULA.match(name) else name)
