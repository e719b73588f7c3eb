"""A table's cells as numbers. A sign that may be decimal or may group thousands is not guessed."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Decimal = Literal["auto", "point", "comma"]

_MISSING = re.compile(r"|nan|na|n/a|null|none|#n/a")
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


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
            raise ValueError("") from None


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.lower()))


def is_number(cell: str) -> bool:
    try:
        return not math.isnan(Notation().number(cell))
    except ValueError:
        return False
