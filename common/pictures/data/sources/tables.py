"""CSV as spreadsheets, pandas and R save it: finding the columns of files and of classes."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from common.errors import Refusal
from common.pictures.data.sources.labels import WITHOUT_CLASSES
from common.pictures.data.sources.matching import Matcher
from common.text import WINDOWS, decode_table, some_of

Rows = list[list[str]]

_DELIMITERS = ",;\t| "
_CLASS_HEADING = re.compile(r"(label|class|category|target|y)(e?s)?([ _-]?(name|id|index))?")
_ROW_NUMBER_HEADING = re.compile(r"index|level_0|unnamed: 0.*|#")
_MISSING = re.compile(r"n/a|nan|#[a-z/0]+[!?]|#n/?[av]", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)([.,]0{1,2})?")
_ROWS_TO_JUDGE_BY = 200
_MOST_HEADING_ROWS = 10


@dataclass(frozen=True)
class _Reading:
    """A way to read the table, and how convincingly its column names the pictures."""

    delimiter: str
    files: int
    pictures: tuple[int | None, ...]
    score: int


def parse_table(
    raw: bytes,
    matcher: Matcher,
    origin: str,
    column: str | None,
    needs_heading: bool = False,
    encoding: str = WINDOWS,
) -> list[tuple[str, str]] | None:
    """Each file with its class. None if the table is about something else."""
    try:
        text = decode_table(raw, encoding)
        if not (reading := _best_reading(text, matcher, origin)):
            return None
        rows = list(_rows(text, reading.delimiter))
    except (ValueError, csv.Error) as error:
        raise Refusal(f"{origin} is no CSV file ({error}).", "Save it as CSV UTF-8.") from None
    files, others = reading.files, {reading.files, *_row_numbers(rows)}
    first = next(n for n, picture in enumerate(reading.pictures) if picture is not None)
    classes, heading = _headed_column(rows[:first], files, column)
    if classes is None:
        filled = {n for row in rows[first:] for n, cell in enumerate(row) if cell} - others
        if not column and (needs_heading or not filled):
            return None
        if column or len(filled) > 1:
            raise _which_column(rows[:first], origin, column)
        classes = filled.pop()
    body = [row + [""] * classes for row in rows[heading + 1 :] if row[files:] and row[files]]
    return list(
        zip((row[files] for row in body), _classes([row[classes] for row in body]), strict=True)
    )


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        cells = [re.sub("[\0\u200b\ufeff]", "", cell).strip() for cell in row]
        if any(cells):
            yield cells


def _best_reading(text: str, matcher: Matcher, origin: str) -> _Reading | None:
    readings = [r for delimiter in _DELIMITERS for r in _readings(text, delimiter, matcher)]
    best = max(readings, key=lambda reading: reading.score, default=None)
    for rival in readings:
        assert best
        is_close = rival.delimiter == best.delimiter and rival.score > 0.9 * best.score
        if is_close and rival.pictures != best.pictures:
            raise Refusal(
                f"Columns {best.files + 1} and {rival.files + 1} of {origin} could both name "
                "the pictures, and disagree.",
                "Write the files' whole names, or head a column of row numbers `index`.",
            )
    return best


def _readings(text: str, delimiter: str, matcher: Matcher) -> Iterator[_Reading]:
    rows = list(itertools.islice(_rows(text, delimiter), _ROWS_TO_JUDGE_BY))
    # Row numbers and numbered classes would match numbered files.
    excluded = _row_numbers(rows) | _headed(rows, _CLASS_HEADING)
    for position in sorted(set(range(max(map(len, rows), default=0))) - excluded):
        cells = [row[position] if len(row) > max(1, position) else "" for row in rows]
        pictures = tuple(map(matcher.find, cells))
        weights = {p: 2 if c.isdecimal() else 3 for p, c in zip(pictures, cells, strict=True)}
        if score := sum(weight for picture, weight in weights.items() if picture is not None):
            yield _Reading(delimiter, position, pictures, score)


def _headed(rows: Rows, heading: re.Pattern[str]) -> set[int]:
    top = rows[:_MOST_HEADING_ROWS]
    return {n for row in top for n, cell in enumerate(row) if heading.fullmatch(cell.casefold())}


def _row_numbers(rows: Rows) -> set[int]:
    """pandas and R put them first, under an empty heading."""
    unheaded = len(rows) > 1 and not rows[0][0] and rows[1][0].isdecimal()
    return _headed(rows, _ROW_NUMBER_HEADING) | ({0} if unheaded else set())


def _headed_column(above: Rows, files: int, wanted: str | None) -> tuple[int | None, int]:
    """The column of classes, if a heading tells, and the row of the headings."""
    pattern = re.compile(re.escape(wanted.casefold())) if wanted else _CLASS_HEADING
    for number, row in enumerate(above):
        if len(found := _headed([row], pattern) - {files}) == 1:
            return found.pop(), number
    return None, len(above) - 1


def _which_column(above: Rows, origin: str, wanted: str | None) -> Refusal:
    headings = some_of([cell for cell in max(above, key=len, default=[]) if cell], 20)
    return Refusal(
        f"{origin} has no column '{wanted}'."
        if wanted
        else f"Which column of {origin} is the class?",
        f"Set data.label_column to one of its headings ({headings or 'it has none'}); "
        + WITHOUT_CLASSES,
    )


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
