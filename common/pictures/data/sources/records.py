"""Label files in JSON Lines or Parquet, as the rows that a CSV of them would have."""

import csv
import io
import json
from typing import Any

from common.extras import import_extra
from common.foreign.tables import rows_of
from common.pictures.data.sources.labels import CLASS_HEADING
from common.text import decode_text

RECORD_SUFFIXES = (".jsonl", ".parquet")


def rows_of_records(raw: bytes, origin: str, wanted: str | None, encoding: str) -> list[list[str]]:
    """The heading first. A ValueError says what is wrong."""
    is_parquet = origin.lower().endswith(".parquet")
    records = _from_parquet(raw) if is_parquet else _from_lines(decode_text(raw, encoding))
    columns = list(dict.fromkeys(key for record in records for key in record))
    nested = {
        k for record in records for k, v in record.items() if isinstance(v, list | dict | bytes)
    }
    for key in sorted(nested):
        if key == wanted if wanted else CLASS_HEADING.fullmatch(key.casefold()):
            raise ValueError(f"its '{key}' holds lists, objects or bytes, not one class each")
    columns = [key for key in columns if key not in nested]
    cells = ([record.get(key) for key in columns] for record in records)
    # Through a CSV, so that the cells are cleaned in the same way.
    csv.writer(text := io.StringIO()).writerows([columns, *cells])
    return [row for _, row in rows_of(text.getvalue(), ",")] or [[]]


def _from_lines(text: str) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            # Files that were joined have a byte order mark where each began.
            record = json.loads(line.strip().lstrip("\ufeff") or "{}")
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"line {number} is not one JSON object")
        records += [record] * bool(record)
    return records


def _from_parquet(raw: bytes) -> list[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        return list(parquet.ParquetFile(io.BytesIO(raw)).read(use_threads=False).to_pylist())
    except (OSError, NotImplementedError, OverflowError) as error:
        raise ValueError(error) from None
