"""Text that comes from people's files, and lists of it in messages."""

import codecs
import re
from collections.abc import Sequence


def decode_text(raw: bytes) -> str:
    """As editors and spreadsheets save it: UTF-8, UTF-16 with a mark, or Windows' code page."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def decode_table(raw: bytes) -> str:
    """Without the first line in which Excel names the delimiter."""
    return re.sub(r"\A\"?sep=.\"?\s*?[\r\n]", "", decode_text(raw))


def printable(name: str) -> str:
    """A file's name may hold bytes that are no text, or a terminal's control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def some_of(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + more
