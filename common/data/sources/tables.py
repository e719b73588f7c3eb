"""Label files that name each picture: CSV as spreadsheets save it, and the matching of names."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from common.data.sources.labels import WITHOUT_CLASSES, Labels, path_parts, shared_depth
from common.errors import Refusal
from common.text import decode_text, some_of

_DELIMITERS = ",;\t| "
_CLASS_HEADINGS = re.compile(r"(label|class|category|target|y)(e?s)?([ _-]?(name|id|index))?")
_ROWS_TO_JUDGE_BY = 200
_AMBIGUOUS = -1


class Matcher:
    """Finds pictures by what people write: any tail of the path, or the name without its ending."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._depth = shared_depth(names)
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int] = {}
        for index, name in enumerate(names):
            for tail in _tails(name):
                _claim(self._exact, tail, index)

    def find(self, text: str) -> int | None:
        tails = list(_tails(text.strip()))
        if tails and tails[0] in self._exact:
            return self._exact[tails[0]]
        if not self._loose:
            for index, name in enumerate(self.names):
                for tail in _tails(name):
                    _claim(self._loose, _loosely(tail), index)
                    _claim(self._loose, _loosely(tail.rpartition(".")[0] or tail), index)
        for tail in tails:
            found = self._exact.get(tail, self._loose.get(_loosely(tail)))
            # `C:/pets/cat/1.png` may be `cat/1.png`, but `dog/1.png` never is.
            if found is not None and (tail == tails[0] or self._is_whole(tail, found)):
                return found
        return None

    def _is_whole(self, tail: str, index: int) -> bool:
        own_parts = len(path_parts(self.names[index])) - self._depth
        return index == _AMBIGUOUS or tail.count("/") + 1 >= own_parts


def match_labels(
    pairs: Iterable[tuple[str, str]], matcher: Matcher, origin: str, warnings: list[str]
) -> Labels:
    classes, strangers = [""] * len(matcher.names), []
    for file, label in pairs:
        index = matcher.find(file)
        if index is None:
            strangers.append(file)
        elif index == _AMBIGUOUS:
            raise Refusal(
                f"'{file}' in {origin} could be several pictures.",
                "Write its folder and its ending too.",
            )
        elif label and classes[index] not in ("", label):
            raise Refusal(
                f"{origin} gives {file} two classes, '{classes[index]}' and '{label}'.",
                "Keep one of the rows.",
            )
        else:
            classes[index] = label or classes[index]
    if bare := [name for name, label in zip(matcher.names, classes, strict=True) if not label]:
        raise Refusal(
            f"{origin} gives no class for {len(bare):,} picture(s): {some_of(bare)}.",
            f"Add them, or move them away; {WITHOUT_CLASSES}",
        )
    if strangers:
        warnings.append(f"{origin} names pictures that are not there: {some_of(strangers)}.")
    labels = Labels.named(classes)
    spellings = Counter(name.casefold() for name in labels.names)
    if alike := [name for name in labels.names if spellings[name.casefold()] > 1 and name[1:]]:
        raise Refusal(
            f"{origin} has classes that differ only in capitals: {some_of(alike)}.",
            "Spell each class in one way, or give them distinct names.",
        )
    return labels


def parse_table(
    raw: bytes, matcher: Matcher, origin: str, column: str | None
) -> list[tuple[str, str]] | None:
    """Each file with its class. None if no column names the pictures."""
    try:
        text = re.sub(r"\A\"?sep=.\"?\s*?[\r\n]", "", decode_text(raw))
        delimiter = max(_DELIMITERS, key=lambda d: _file_column(_rows(text, d), matcher)[0])
        hits, files = _file_column(_rows(text, delimiter), matcher)
        rows = [row for row in _rows(text, delimiter) if len(row) > files and row[files]]
    except (ValueError, csv.Error) as error:
        raise Refusal(f"{origin} is no CSV file ({error}).", "Save it as CSV UTF-8.") from None
    if not hits:
        return None
    first = next(n for n, row in enumerate(rows) if matcher.find(row[files]) is not None)
    above, body = rows[:first], rows[first:]
    classes, heading = _class_column(above, body, files, origin, column)
    return [
        (row[files], _as_class(row[classes]) if len(row) > classes else "")
        for row in [*above[heading + 1 :], *body]
    ]


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.replace("\u200b", "").strip().removeprefix("\ufeff") for cell in row]


def _file_column(rows: Iterator[list[str]], matcher: Matcher) -> tuple[int, int]:
    """How well the best column names pictures, and its position."""
    named: dict[int, dict[int, int]] = {}
    for _, row in zip(range(_ROWS_TO_JUDGE_BY), rows, strict=False):
        for position, cell in enumerate(row if len(row) > 1 else ()):
            if (index := matcher.find(cell)) is not None:
                # A column of row numbers also matches numbered files, but less convincingly.
                named.setdefault(position, {})[index] = 2 if cell.isdecimal() else 3
    scores = {position: sum(weights.values()) for position, weights in named.items()}
    best = max(sorted(scores), key=scores.__getitem__, default=0)
    return scores.get(best, 0), best


def _class_column(
    above: list[list[str]], body: list[list[str]], files: int, origin: str, wanted: str | None
) -> tuple[int, int]:
    """Its position, and which of the rows above the first picture is the heading."""

    def suits(cell: str) -> bool:
        text = cell.casefold()
        return text == wanted.casefold() if wanted else bool(_CLASS_HEADINGS.fullmatch(text))

    for number, row in enumerate(above):
        found = [position for position, cell in enumerate(row) if position != files and suits(cell)]
        if len(found) == 1:
            return found[0], number
    filled = {position for row in body for position, cell in enumerate(row) if cell} - {files}
    if len(filled) == 1 and not wanted:
        return filled.pop(), len(above) - 1
    headings = [cell for cell in max(above, key=len, default=[]) if cell]
    raise Refusal(
        f"{origin} has no column '{wanted}'."
        if wanted
        else f"Which column of {origin} is the class?",
        f"Set data.label_column to one of its headings ({some_of(headings, 20) or 'it has none'}); "
        + WITHOUT_CLASSES,
    )


def _as_class(cell: str) -> str:
    """A spreadsheet may have turned the class 3 into 3.0 or 3,00."""
    number = re.fullmatch(r"(-?[0-9]+)[.,]0{1,2}", cell)
    return number[1] if number else " ".join(unicodedata.normalize("NFC", cell).split())


def _tails(name: str) -> Iterator[str]:
    parts = path_parts(name)
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _loosely(name: str) -> str:
    """Spreadsheets drop the zeros in front of a name that is a number."""
    return name.lstrip("0") or "0" if name.isdecimal() else name.casefold()


def _claim(table: dict[str, int], key: str, index: int) -> None:
    if table.setdefault(key, index) != index:
        table[key] = _AMBIGUOUS
