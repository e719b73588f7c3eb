"""Motion as CSV: a row for each frame, and a named column for each channel."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.foreign.tables import DELIMITERS, lacks_first_cell, rows_of
from common.text import WINDOWS, decode_table, printable
from trainers.audio2motion.data.cells import (
    Decimal,
    Notation,
    are_quantities,
    is_missing,
    is_number,
    ungrouped,
)
from trainers.audio2motion.data.clocks import is_timecode, place_rows, read_timecodes

Rows = list[tuple[int, list[str]]]

# These match a heading in lower case, without anything but its letters and digits.
_TIME = re.compile(
    r"(?!s$)(t|(frame|elapsed)?time(stamp|code)?|elapsed|(?=m?s))(in)?"
    r"(?P<unit>[mun]?s|(milli|micro|nano)?sec(ond)?s?)?"
)
_SECONDS_IN = {"ms": 1e-3, "milli": 1e-3, "us": 1e-6, "micro": 1e-6, "ns": 1e-9, "nano": 1e-9}
_DOUBTFUL = ("t", "ts", "ms", "tms", "tus", "tns")
_FRAME = re.compile(r"frames?(id|idx|index|no|nr|num|number|count)?")
_ROW_NUMBER = re.compile(r"|index|unnamed0.*")
# What Live Link Face and OpenFace say about a frame.
_BOOKKEEPING = re.compile(r"blendshapecount|faceid|confidence|success")
_WITH_UNIT = re.compile(r"[-+]?[\d.,]+ ?(%|°|deg|rad|[cm]?m)")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_MOST_TITLE_ROWS = 10


@dataclass(frozen=True)
class Motion:
    """`values` is [frames, channels], with NaN where something is missing."""

    values: np.ndarray
    names: list[str] | None = None
    fps: float | None = None
    # A table's other columns, and a BVH file's hierarchy.
    others: tuple[str, ...] = ()
    skeleton: str | None = None
    warnings: tuple[str, ...] = ()


def parse_motion(
    raw: bytes, encoding: str = WINDOWS, decimal: Decimal = "auto", version: int = 2
) -> Motion:
    """A ValueError says what is wrong. `version` is data.reader_version."""
    tidied: Callable[[str], str] = ungrouped if version > 1 else str
    text = decode_table(raw, encoding)
    last = next((line for line in reversed(text.splitlines()) if re.search(r"\w", line)), "")
    last = re.sub(r'"[^"]*"|(?<=:\d\d);(?=\d\d)', "", last).strip(" ")
    signs = [sign for sign in DELIMITERS if sign in last] or [","]
    delimiter = next(
        (s for s in signs if any(is_number(tidied(cell)) for cell in last.split(s))), signs[0]
    )
    headings, body = _split([(n, list(map(tidied, row))) for n, row in rows_of(text, delimiter)])
    notation = Notation.of((c for _, row in body for c in row), decimal, delimiter)
    table = _Table(headings, body, notation, version)
    return table.motion() if headings else Motion(table.numbers(list(range(len(body[0][1])))))


def format_motion(values: np.ndarray, names: list[str], fps: float) -> str:
    """With a first column of seconds. No spreadsheet takes a name for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["time", *("'" + name if _FORMULA.match(name) else name for name in names)])
    writer.writerows([f"{n / fps:.6f}", *map(str, row)] for n, row in enumerate(values))
    return text.getvalue()


class _Table:
    def __init__(self, headings: list[str], body: Rows, notation: Notation, version: int) -> None:
        self.headings = headings
        self.words = [re.sub(r"[\W_]", "", heading.lower()) for heading in headings]
        self.body = body
        self.notation = notation
        self.version = version

    def motion(self) -> Motion:
        roles = [self._role(n) for n in range(len(self.headings))]
        channels = [n for n, role in enumerate(roles) if role == "channel"]
        names = [_unquoted(self.headings[n]) for n in channels]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two columns are called {twice[0]}")
        values = self.numbers(channels)
        if "success" in self.words:
            values[self._loosely(self.words.index("success")) == 0] = np.nan
        frames, fps = self._timing(roles)
        spread = np.full((frames[-1] + 1, len(channels)), np.nan)
        spread[frames] = values
        others = [printable(h) for n, h in enumerate(self.headings) if h and n not in channels]
        texts = [printable(self.headings[n]) for n, role in enumerate(roles) if role == "text"]
        warnings = tuple(f"column {name} holds no numbers, so is no channel" for name in texts)
        return Motion(spread, names, fps, tuple(others), warnings=warnings)

    def _timing(self, roles: list[str]) -> tuple[np.ndarray, float | None]:
        """Each row's frame, and the rate: by times, or else timecodes, or else frame numbers."""
        codes = {
            n: read_timecodes(self._cells(n)) for n, role in enumerate(roles) if role == "times"
        }
        numbering = [n for n, role in enumerate(roles) if role == "frame numbers"]
        lines = [line for line, _ in self.body]
        for n in [*sorted(codes, key=lambda n: codes[n] is not None), *numbering]:
            times = self._loosely(n) if (coded := codes.get(n)) is None else coded
            is_time = n in codes and coded is None
            frames, period = place_rows(times, lines, roles[n], is_rounded=is_time)
            clock = _TIME.fullmatch(self.words[n])
            period *= _SECONDS_IN.get(((clock and clock["unit"]) or "").partition("sec")[0], 1)
            if period:
                # Steps of 1 or more count frames or milliseconds, whatever their heading says.
                return frames, 1 / period if is_time and 0.001 <= round(period, 6) < 1 else None
        return np.arange(len(lines)), None

    def numbers(self, columns: list[int]) -> np.ndarray:
        values, width = np.empty((len(self.body), len(columns))), len(self.headings or columns)
        for frame, (line, row) in enumerate(self.body):
            if len(row) <= max(columns, default=0) or any(row[width:]):
                raise ValueError(f"line {line} has {len(row)} cells, but the table {width} columns")
            for channel, n in enumerate(columns):
                try:
                    values[frame, channel] = self.notation.number(row[n])
                except ValueError as why:
                    cell, name = (
                        printable(row[n][:30]),
                        self.headings[n] if self.headings else n + 1,
                    )
                    raise ValueError(f"line {line} has '{cell}' in column {name}{why}") from None
        return values

    def _role(self, n: int) -> str:
        word, cells = self.words[n], self._cells(n)
        if word in (*_DOUBTFUL, "index"):
            return self._role_by_values(n)
        if _TIME.fullmatch(word) or read_timecodes(cells) is not None:
            return "times"
        if _FRAME.fullmatch(word):
            return "frame numbers"
        if _ROW_NUMBER.fullmatch(word):
            if n and any(map(is_number, cells)) and (self._loosely(n) % 1).any():
                raise ValueError(f"column {n + 1} has numbers, but no name")
            return "frame numbers" if self._rises(n) else "other"
        if _BOOKKEEPING.fullmatch(word):
            return "other"
        # A channel that cannot be read is refused, at its first such cell.
        has_numbers = any(is_number(cell) or _WITH_UNIT.fullmatch(cell) for cell in cells)
        has_numbers = has_numbers or (self.version > 1 and are_quantities(cells))
        return "channel" if has_numbers or all(map(is_missing, cells)) else "text"

    def _role_by_values(self, n: int) -> str:
        """A finger is called index too, and a sound t."""
        if self.words[n] == "index":
            steps = np.diff(self._loosely(n))
            counts = not (steps % 1).any() and (
                np.median([*steps, 1]) == 1 or (n == 0 and self._rises(n))
            )
            is_inside = 0 < n < len(self.words) - 1 and not _TIME.fullmatch(self.words[n - 1])
            return "frame numbers" if counts and not is_inside else "channel"
        if read_timecodes(self._cells(n)) is not None:
            return "times"
        has_clock = any(_TIME.fullmatch(word) for word in self.words if word not in _DOUBTFUL)
        return "times" if self._rises(n) and not has_clock else "channel"

    def _rises(self, n: int) -> bool:
        values = self._loosely(n)
        steps = np.diff(values[np.isfinite(values)])
        return bool((steps >= 0).all() and 2 * np.count_nonzero(steps) >= len(steps))

    def _cells(self, n: int) -> list[str]:
        return [row[n] if n < len(row) else "" for _, row in self.body]

    def _loosely(self, n: int) -> np.ndarray:
        notation = Notation(".,", self.notation.grouping)
        return np.array([notation.number(c) if is_number(c) else np.nan for c in self._cells(n)])


def _split(rows: Rows) -> tuple[list[str], Rows]:
    """The heading, if there is one, and the frames. Titles and a row of units are passed over."""
    # A row of empty cells before others is a missing frame.
    filled = [n for n, (_, row) in enumerate(rows) if any(row)]
    rows = rows[filled[0] : filled[-1] + 1] if filled else []
    # Live Link Face ends a row early where it has lost the face.
    width = max((len(row) for _, row in rows), default=0)
    rows = [
        (line, row + [""] * (width - len(row)) * (row[1:] == ["0"] and is_timecode(row[0])))
        for line, row in rows
    ]
    cells = [row for _, row in rows]
    top = range(min(len(rows), _MOST_TITLE_ROWS + 1))
    if (first := next((n for n in top if _is_frame(cells[n], cells[-1])), None)) is None:
        raise ValueError("it has no rows of numbers")
    if not (above := [n for n in range(first) if any(cells[n])]):
        return [], rows
    fullest = max((cells[n] for n in above), key=lambda row: len(set(row) - {""}))
    heading = fullest if len(set(fullest) - {""}) > 1 else cells[above[-1]]
    body = rows[above[-1] + 1 :]
    is_numbered = all(row[0].isdecimal() for _, row in body) and len(
        {r[0] for _, r in body}
    ) == len(body)
    return [""] * (
        is_numbered and lacks_first_cell(heading, cells[above[-1] + 1 :])
    ) + heading, body


def _is_frame(row: list[str], last: list[str]) -> bool:
    """A heading has words where the last row has numbers, or counts its columns from 0."""
    counted = row if row[0][:1].isdecimal() or is_number(row[0]) else row[1:]
    if counted and counted == list(map(str, range(len(counted)))):
        is_evident = len(counted) > 2 or counted != row or any("." in cell for cell in last)
        if is_evident and len(row) > 1:
            return False
    columns = [n for n, cell in enumerate(last) if is_number(cell)] or list(range(len(last)))
    cells = [row[n] for n in columns if n < len(row)]
    words = [cell for cell in cells if not (is_number(cell) or is_missing(cell))]
    if len(cells) < len(columns):
        return False
    # A title has empty cells beside its words, where a frame with a slip in it has numbers.
    return sum(map(is_number, cells)) >= len(words) if words else any(cells)


def _unquoted(name: str) -> str:
    return printable(name[1:] if name.startswith("'") and _FORMULA.match(name) else name)
