"""A table's cells as numbers. A sign that may be decimal or may group thousands is not guessed."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Decimal = Literal["auto", "point", "comma"]

_MISSING = re.compile(r"|nan|na|n/a|null|none|#n/a")
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")

# Spaces of any width, and apostrophes, are never decimal signs.
_SPACER = re.compile(r"[\s'\u2019\u02bc]")
_SPACED = re.compile(rf"[-+\u2212]?[1-9]\d{{0,2}}(?:{_SPACER.pattern}\d{{3}})+(?:[.,]\d*)?")
# Digits with signs or a short unit around them, like $5, (0.5) or 3 kg, but no date.
_QUANTITY = re.compile(
    r"(?!\d\d?\.\d\d?\.\d\d)\W*\d([\d\s.,_'\u2019]*\d)?([eEdD][-+]?\d+)?\s?[^\d.]{0,5}"
)


@dataclass(frozen=True)
class Notation:
    """The signs that are known to be decimal in a table, and known to group thousands."""

    decimal: str = ".,"
    grouping: str = ""

    @classmethod
    def of(cls, cells: Iterable[str], setting: Decimal, delimiter: str) -> "Notation":
        if setting != "auto":
            return cls(*(".," if setting == "point" else ",."))
        evident = (cell for cell in cells if not _GROUPED.fullmatch(cell) and is_number(cell))
        shown = "".join({sign for cell in evident for sign in ".," if sign in cell})
        # Spreadsheets delimit by semicolons where the comma is decimal.
        return cls(shown or (".," if delimiter == ";" else "."))

    def number(self, cell: str) -> float:
        """NaN if it is missing. A ValueError says what else is wrong with it."""
        if is_missing(cell):
            return math.nan
        if grouped := _GROUPED.fullmatch(cell):
            sign = grouped[1]
            if sign == self.grouping or len(re.findall("[.,]", cell)) > 1:
                cell = cell.replace(sign, "")
            elif sign not in self.decimal:
                raise ValueError(f", whose '{sign}' may group thousands; set data.decimal")
        try:
            if "_" in cell or (self.grouping and self.grouping in cell):
                raise ValueError
            return float(cell.replace(",", ".").replace("\u2212", "-"))
        except ValueError:
            raise ValueError("; write plain numbers there, or remove the column") from None


def ungrouped(cell: str) -> str:
    """1 000,5 as 1000,5. Any other cell stays as it is."""
    return _SPACER.sub("", cell) if _SPACED.fullmatch(cell.strip()) else cell


def are_quantities(cells: list[str]) -> bool:
    """Whether they vary, and most look like numbers in some notation."""
    filled = [cell for cell in cells if not is_missing(cell)]
    alike = [cell for cell in filled if _QUANTITY.fullmatch(cell)]
    return len(set(alike)) > 1 and 2 * len(alike) > len(filled)


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.lower()))


def is_number(cell: str) -> bool:
    try:
        return not math.isnan(Notation().number(cell))
    except ValueError:
        return False
