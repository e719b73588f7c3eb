"""Label tables: which column names the pictures, and which holds their classes."""

import itertools
import re
import unicodedata
from collections import defaultdict
from typing import NamedTuple

from common.errors import Refusal
from common.foreign.tables import DELIMITERS, lacks_first_cell, rows_of
from common.pictures.data.sources.labels import (
    CLASS_HEADING,
    TEXT_HEADING,
    WITHOUT_CLASSES,
    is_free_text,
)
from common.pictures.data.sources.matching import Matcher
from common.pictures.data.sources.records import RECORD_SUFFIXES, rows_of_records
from common.text import WINDOWS, decode_table, some_of

Rows = list[list[str]]

_FILE_HEADING = re.compile(r".*(file|name|image|img|path|photo|pic).*")
_ID_HEADING = re.compile(r"(.*[^a-z])?id([^a-z].*)?")
_SPLIT_HEADING = re.compile(r"split|fold|partition|subset")
_ROW_NUMBER_HEADING = re.compile(r"index|level_0|unnamed: 0.*|#")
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
    if origin.lower().endswith(RECORD_SUFFIXES):
        return _from_records(raw, matcher, origin, column, encoding)
    try:
        text = decode_table(raw, encoding)
        for delimiter in DELIMITERS:
            filled = (row for _, row in rows_of(text, delimiter) if any(row))
            rows = list(itertools.islice(filled, _ROWS_TO_JUDGE_BY))
            if any(row[1:] for row in rows) and (
                found := _file_column(rows := [*rows, *filled], matcher, origin)
            ):
                _require_closed_quotes(rows, matcher)
                return _table(rows, *found, column, origin, delimiter)
        # A list of names alone has no delimiter, and its names may hold spaces.
        rows = [row for _, row in rows_of(text, "\t") if any(row)]
    except ValueError as error:
        raise Refusal(f"Cannot read {origin}: {error}.", "Save it as CSV UTF-8.") from None
    found = _file_column(rows, matcher, origin, least=1)
    return _table(rows, *found, column, origin, "\t") if found else None


def _from_records(
    raw: bytes, matcher: Matcher, origin: str, column: str | None, encoding: str
) -> Table | None:
    try:
        heading, *body = rows = rows_of_records(raw, origin, column, encoding)
    except ValueError as error:
        raise Refusal(f"Cannot read {origin}: {error}.", f"Repair it; {WITHOUT_CLASSES}") from None
    if not body:
        return None
    if "file_name" in heading:
        files = heading.index("file_name")
        found = (files, 1) if any(matcher.find(row[files]) is not None for row in body) else None
    else:
        found = _file_column(rows, matcher, origin, least=1)
    try:
        return _table(rows, found[0], 1, column, origin, ",") if found else None
    except AmbiguousColumn:
        if column or _headed(heading, CLASS_HEADING) or not found:
            raise
        # Captions come with sizes, sources and licences, none of which is meant as a class.
        others = [title for n, title in enumerate(heading) if n != found[0]]
        return Table([row[found[0]] for row in body], None, ", ".join(others), False)


def _file_column(
    rows: Rows, matcher: Matcher, origin: str, least: int = 2
) -> tuple[int, int] | None:
    """And the first row in which it names a picture. Rows under `least` cells are titles."""
    top = [row for row in rows[:_MOST_HEADING_ROWS] if not lacks_first_cell(row, rows[-1:])]
    of_classes = {n for row in top for n in _headed(row, CLASS_HEADING)}
    numbering = {n for row in top for n in _headed(row, _ROW_NUMBER_HEADING)}
    numbering |= {0} if rows and not rows[0][0] else set()

    def pictures_in(row: list[str]) -> dict[int, int]:
        fit = (
            (n, c)
            for n, c in enumerate(row)
            if n not in of_classes and not (n in numbering and c.isdecimal())
        )
        found = ((n, matcher.find(cell)) for n, cell in fit if len(row) >= least)
        return {n: picture for n, picture in found if picture is not None}

    named, sets = defaultdict[int, dict[int, int]](dict), defaultdict[int, set[int]](set)
    for number, row in enumerate(rows):
        for n, picture in pictures_in(row).items():
            named[n][number] = picture
            sets[n].add(picture)
        if any(len(pictures) >= _ROWS_TO_JUDGE_BY for pictures in sets.values()):
            break
    spelt_out = [n for n in named if not all(rows[r][n].isdecimal() for r in named[n])]
    if not (columns := spelt_out or list(named)):
        return None
    # Row numbers and numbered classes may match numbered files too. But a class comes with
    # several rows, and a column of names has every picture that another column has.
    unique = [n for n in columns if len({tuple(rows[r]) for r in named[n]}) == len(sets[n])]
    unique = unique or columns
    first, *rivals = [n for n in unique if not any(sets[n] < sets[other] for other in unique)]
    if (rival := next((n for n in rivals if named[n] != named[first]), None)) is not None:
        raise Refusal(
            f"Columns {first + 1} and {rival + 1} of {origin} could both name the pictures, "
            "and disagree.",
            "Write the files' whole names, or head a column of row numbers `index`.",
        )
    return first, min(named[first])


def _require_closed_quotes(rows: Rows, matcher: Matcher) -> None:
    for cell in (cell for row in rows for cell in row if "\n" in cell):
        words = re.split(r"[\s,;|]+", cell.partition("\n")[2])
        if name := next((w for w in words if "." in w and matcher.find(w) is not None), None):
            raise ValueError(f"the row of {name} lies inside a quotation that was not closed")


def _table(
    rows: Rows, files: int, first: int, wanted: str | None, origin: str, delimiter: str
) -> Table:
    heading, rows = _split(rows, files, first, wanted, delimiter)
    body = [row for row in rows if row[files:] and row[files]]
    names = [row[files] for row in body]

    def cells(n: int) -> list[str]:
        return [row[n] if n < len(row) else "" for row in body]

    def title(n: int) -> str:
        return f"{heading[n]} (number {n + 1})" if heading[n:] and heading[n] else f"number {n + 1}"

    plain = [cell.casefold() for cell in heading] + [""] * max(map(len, body))
    unfit = _headed(heading, _ROW_NUMBER_HEADING, _SPLIT_HEADING)
    unfit |= {0} if heading and not heading[0] and body[0][0].isdecimal() else set()
    others = {n for row in body for n, cell in enumerate(row) if cell} - {files}
    if wanted:
        numbered = {int(wanted[:9]) - 1} & others if wanted.isdecimal() else set()
        candidates = chosen = _headed(heading, _exactly(wanted)) - {files} or numbered
    else:
        # Beside an x, a y is a coordinate.
        chosen = {
            n
            for n in _headed(heading, CLASS_HEADING) - {files}
            if plain[n] != "y" or "x" not in plain
        }
        candidates = chosen or others - unfit
        if all(is_free_text(cells(n), plain[n]) for n in candidates):
            return Table(names, None, ", ".join(map(title, sorted(candidates))), False)
    if len(candidates) != 1:
        cause = f"{origin} has no column '{wanted}'." if wanted and not chosen else ""
        raise AmbiguousColumn(
            cause or f"Which column of {origin} is the class?",
            "Set data.label_column to its number, or to one of its headings "
            f"({some_of(list(filter(None, heading)), 20) or 'it has none'}); {WITHOUT_CLASSES}",
        )
    return Table(names, _classes(cells(min(candidates))), title(min(candidates)), bool(chosen))


class AmbiguousColumn(Refusal):
    """The table names the pictures, but not which column is their class."""


def _split(
    rows: Rows, files: int, first: int, wanted: str | None, delimiter: str
) -> tuple[list[str], Rows]:
    """The heading, with a cell for each column, and the rows below it."""
    known = (_exactly(wanted),) if wanted else (CLASS_HEADING, TEXT_HEADING)
    above = range(min(first, _MOST_HEADING_ROWS))
    evident = (n for n in above if _headed(rows[n], *known))
    # Rows about pictures that are not there are no heading.
    plain = (
        n
        for n in reversed(above)
        if not (rows[n][0] and _FILE_NAME.fullmatch("".join(rows[n][files:][:1])))
    )
    if (number := next(itertools.chain(evident, plain), None)) is None:
        return [], [row for row in rows if len(row) > 1 or len(rows[-1]) == 1]
    heading, body = rows[number], rows[number + 1 :]
    if not lacks_first_cell(heading, body[:_ROWS_TO_JUDGE_BY]):
        return heading, body
    # Each row may instead end in a remark. The heading of the names tells which.
    in_place, moved = (_suits_names(cells[files]) for cells in ([*heading, ""], ["", *heading]))
    is_short = moved > in_place or (moved == in_place and (not moved or delimiter in " \t"))
    return [""] * is_short + heading, body


def _suits_names(heading: str) -> int:
    """2 for one like `file`, 1 for one like `id`, and else 0."""
    if CLASS_HEADING.fullmatch(word := heading.casefold()):
        return 0
    return 2 if _FILE_HEADING.fullmatch(word) else int(bool(_ID_HEADING.fullmatch(word)))


def _headed(row: list[str], *patterns: re.Pattern[str]) -> set[int]:
    return {n for n, c in enumerate(row) if c and any(p.fullmatch(c.casefold()) for p in patterns)}


def _exactly(heading: str) -> re.Pattern[str]:
    return re.compile(re.escape(heading.strip().casefold()))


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
