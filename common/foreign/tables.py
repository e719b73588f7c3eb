"""Rows of cells out of text, as spreadsheets, pandas and R save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

# In the order in which they are tried. Where commas are decimal, the delimiter is another sign.
DELIMITERS = "\t;|, "
_INVISIBLE = str.maketrans("", "", "\0\u200b\ufeff")


def rows_of(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with its line number. An empty line is no row. A ValueError says what is wrong."""
    lines = io.StringIO(text.translate(_INVISIBLE), newline="")
    trimmed = (re.sub(r"(?<! ) +(?=[\r\n]*\Z)", "", line) for line in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in filter(None, reader):
            # NumPy writes its heading as a comment.
            is_comment = delimiter == " " and row[0] == "#" and len(row) > 1
            yield reader.line_num, [cell.strip() for cell in row[is_comment:]]
    except csv.Error as error:
        raise ValueError(f"it is no CSV file ({error})") from None


def lacks_first_cell(heading: list[str], body: Sequence[list[str]]) -> bool:
    """Whether every row has one cell more, as where R or CelebA head no column of row names."""
    longer = [_width(row) - _width(heading) for row in body]
    is_full = all(len(row) > _width(heading) for row in body)
    return is_full and max(longer, default=0) == 1 and 2 * longer.count(1) > len(body)


def _width(row: list[str]) -> int:
    return next((len(row) - n for n, cell in enumerate(reversed(row)) if cell), 0)
