"""Text that comes from people's files, and lists of it in messages."""

import math
import re
from collections.abc import Sequence
from typing import Annotated

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name
from pydantic import AfterValidator

WINDOWS = "cp1252"
# The encoding of files that are neither UTF-8 nor UTF-16. No reader can tell it from a few words.
Encoding = Annotated[str, AfterValidator(iana_name)]


def decode_text(raw: bytes, encoding: str = WINDOWS) -> str:
    """UTF-8, UTF-16 with a mark, or else `encoding`."""
    # The other arguments keep it from guessing by the words, which would misread a short "1,°".
    text = from_bytes(
        raw,
        cp_isolation=["utf_8", "utf_16", encoding],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if text is None:
        raise UnicodeError(f"it is not UTF-8, UTF-16 or {encoding}; data.encoding names another")
    return str(text)


def decode_table(raw: bytes, encoding: str = WINDOWS) -> str:
    """Without the first line in which Excel names the delimiter."""
    return re.sub(r"\A\"?sep=.\"?\s*?[\r\n]", "", decode_text(raw, encoding))


def printable(name: str) -> str:
    """A file's name may hold bytes that are no text, or a terminal's control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def some_of(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + more
