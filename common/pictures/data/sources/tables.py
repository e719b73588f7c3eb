"""Label tables: which column names the pictures, and which holds their classes."""

import itertools
import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from common.errors import Refusal
from common.pictures.data.sources.labels import CLASS_HEADING, WITHOUT_CLASSES
from common.pictures.data.sources.matching import Matcher
from common.tables import DELIMITERS, lacks_first_cell, rows_of
from common.text import WINDOWS, decode_table, some_of

Rows = list[list[str]]

_FILE_HEADING = re.compile(r"(file|image|img|picture|photo)?[ _-]?(file)?(name|path|id)?s?")
_ROW_NUMBER_HEADING = re.compile(r"index|level_0|unnamed: 0.*|#")
_TEXT_HEADING = re.compile(r".*(caption|prompt|description|comment|sentence).*|(alt[ _-]?)?text")
_FILE_NAME = re.compile(r".*\.\w{3,4}|\d+")
_MISSING = re.compile(r"n/a|nan|#[a-z/0]+[!?]|#n/?[av]", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)([.,]0{1,2})?")
_ROWS_TO_JUDGE_BY, _MOST_HEADING_ROWS = 200, 10


class Table(NamedTuple):
    """`classes` is None if it has none, and `column` then names any column of free text."""

    files: list[str]
    classes: list[str] | None
    column: str
    is_headed_as_classes: bool


def parse_table(
    raw: bytes, matcher: Matcher, origin: str, column: str | None, encoding: str = WINDOWS
) -> Table | None:
    """None if it names none of the pictures."""
    try:
        text = decode_table(raw, encoding)
        for delimiter in DELIMITERS:
            filled = (row for _, row in rows_of(text, delimiter) if any(row))
            rows = list(itertools.islice(filled, _ROWS_TO_JUDGE_BY))
            # A list of names alone has no delimiter, and its names may hold spaces.
            if (found := _file_column(rows, matcher, origin)) and len(rows[found[1]]) > 1:
                return _table([*rows, *filled], *found, column, origin)
        lines = [row for _, row in rows_of(text, "\t") if any(row)]
    except ValueError as error:
        raise Refusal(f"Cannot read {origin}: {error}.", "Save it as CSV UTF-8.") from None
    found = _file_column(lines[:_ROWS_TO_JUDGE_BY], matcher, origin)
    return _table(lines, *found, column, origin) if found else None


def _file_column(rows: Rows, matcher: Matcher, origin: str) -> tuple[int, int] | None:
    """And the first row in which it names a picture."""
    top = [row for row in rows[:_MOST_HEADING_ROWS] if not lacks_first_cell(row, rows[-1:])]
    unfit = {n for row in top for n in _headed(row, CLASS_HEADING, _ROW_NUMBER_HEADING)}
    unfit |= {0} if len(rows) > 1 and not rows[0][0] and rows[1][0].isdecimal() else set()
    named: dict[int, dict[int, int]] = {}
    for number, row in enumerate(rows):
        # A title may be a count, as CelebA's is, and so look like a numbered file.
        for n, cell in enumerate(row) if len(row) > 1 or len(rows[-1]) == 1 else ():
            if n not in unfit and (picture := matcher.find(cell)) is not None:
                named.setdefault(n, {})[number] = picture
    spelt_out = {n: c for n, c in named.items() if not all(rows[r][n].isdecimal() for r in c)}
    if not (named := spelt_out or named):
        return None
    # Row numbers and numbered classes may match numbered files too. But a class comes with
    # several rows, and a column of names has every picture that another column has.
    sets = {n: set(column.values()) for n, column in named.items()}
    unique = [n for n in named if len({tuple(rows[r]) for r in named[n]}) == len(sets[n])] or named
    first, *rivals = [n for n in unique if not any(sets[n] < sets[other] for other in unique)]
    if (rival := next((n for n in rivals if named[n] != named[first]), None)) is not None:
        raise Refusal(
            f"Columns {first + 1} and {rival + 1} of {origin} could both name the pictures, "
            "and disagree.",
            "Write the files' whole names, or head a column of row numbers `index`.",
        )
    return first, min(named[first])


def _table(rows: Rows, files: int, first: int, wanted: str | None, origin: str) -> Table:
    heading, rows = _split(rows, files, first, wanted)
    body = [row for row in rows if row[files:] and row[files]]
    names = [row[files] for row in body]

    def cells(n: int) -> list[str]:
        return [row[n] if n < len(row) else "" for row in body]

    def title(n: int) -> str:
        return f"{heading[n]} (number {n + 1})" if heading[n:] and heading[n] else f"number {n + 1}"

    numbering = _headed(heading, _ROW_NUMBER_HEADING)
    numbering |= {0} if heading and not heading[0] and body[0][0].isdecimal() else set()
    others = {n for row in body for n, cell in enumerate(row) if cell} - {files}
    chosen = _headed(heading, _exactly(wanted) if wanted else CLASS_HEADING) - {files}
    if wanted and not chosen and wanted.isdecimal():
        chosen = {int(wanted[:9]) - 1} & others
    if not (chosen or wanted):
        texts = [n for n in sorted(others - numbering) if _is_text(heading[n : n + 1], cells(n))]
        if len(texts) == len(others - numbering):
            return Table(names, None, ", ".join(map(title, texts)), False)
    if len(candidates := chosen if chosen or wanted else others - numbering) != 1:
        cause = f"{origin} has no column '{wanted}'." if wanted and not chosen else ""
        raise AmbiguousColumn(
            cause or f"Which column of {origin} is the class?",
            "Set data.label_column to its number, or to one of its headings "
            f"({some_of(list(filter(None, heading)), 20) or 'it has none'}); {WITHOUT_CLASSES}",
        )
    return Table(names, _classes(cells(min(candidates))), title(min(candidates)), bool(chosen))


class AmbiguousColumn(Refusal):
    """The table names the pictures, but not which column is their class."""


def _split(rows: Rows, files: int, first: int, wanted: str | None) -> tuple[list[str], Rows]:
    """The heading, with a cell for each column, and the rows below it."""
    known = (_exactly(wanted),) if wanted else (CLASS_HEADING, _TEXT_HEADING)
    above = range(min(first, _MOST_HEADING_ROWS))
    evident = (n for n in above if _headed(rows[n], *known))
    # Rows about pictures that are not there are no heading.
    plain = (n for n in reversed(above) if not _FILE_NAME.fullmatch("".join(rows[n][files:][:1])))
    if (number := next(itertools.chain(evident, plain), None)) is None:
        return [], [row for row in rows if len(row) > 1 or len(rows[-1]) == 1]
    heading, body = rows[number], rows[number + 1 :]
    is_in_place = files in _headed(heading, _FILE_HEADING)
    if lacks_first_cell(heading, body[:_ROWS_TO_JUDGE_BY]) and not is_in_place:
        return ["", *heading], body
    return heading, body


def _headed(row: list[str], *patterns: re.Pattern[str]) -> set[int]:
    return {n for n, c in enumerate(row) if c and any(p.fullmatch(c.casefold()) for p in patterns)}


def _exactly(heading: str) -> re.Pattern[str]:
    return re.compile(re.escape(heading.strip().casefold()))


def _is_text(heading: list[str], cells: list[str]) -> bool:
    """Pictures share their classes, but hardly their captions or scores."""
    counts = Counter(filter(None, cells))
    singles = [cell for cell, count in counts.items() if count == 1]
    evident = singles if counts.total() >= 10 else [c for c in singles if len(c.split()) > 2]
    return bool(_headed(heading, _TEXT_HEADING)) or 2 * len(evident) > counts.total()


def _classes(cells: list[str]) -> list[str]:
    """Empty where a class is missing. A spreadsheet may have turned 3 into 3.0 or 3,00."""
    texts = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in cells]
    numbers = [_WHOLE_NUMBER.fullmatch(text) for text in texts]
    # Among numbers, R's NA is a gap; among names it may be a class.
    gaps = ("na", "null", "none", "inf", "infinity") if any(numbers) else ()
    return [
        number[1] if number else "" if _MISSING.fullmatch(text) or text.lower() in gaps else text
        for text, number in zip(texts, numbers, strict=True)
    ]
