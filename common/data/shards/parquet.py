"""Parquet files, in which a block is a row group."""

import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from common.data.shards.forms import STORED_FILE, Form
from common.data.shards.tars import Block
from common.extras import import_extra

_MAGIC = b"PAR1"
_LARGEST_GROUP = 4 << 30
_MOST_ROWS = 1 << 27
_BYTES_AT_ONCE = 16 << 20


def footer_of(file: IO[bytes]) -> bytes:
    """Its description of the columns and row groups. A ValueError says what is wrong."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 8))
    length = int.from_bytes((tail := file.read(8))[:4], "little") + 8
    if tail[4:] != _MAGIC or length > size:
        raise ValueError("it is no whole Parquet file")
    file.seek(size - length)
    return file.read(length)


def blocks_of(
    file: IO[bytes], form: Form | None = None, only_downloaded: bool = False
) -> tuple[list[Block], int]:
    """One for each row group, empty ones too, and how many rows were left out of them.

    `form` takes note of the rows.
    """
    description, blocks, left_out = describe(footer_of(file)), list[Block](), 0
    download = _download_column(description) if only_downloaded else None
    for number, group in enumerate(map(description.row_group, range(description.num_row_groups))):
        columns = list(map(group.column, range(group.num_columns)))
        starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
        start = min(starts)
        stop = max(at + c.total_compressed_size for at, c in zip(starts, columns, strict=True))
        if max(group.total_byte_size, stop - start) > _LARGEST_GROUP:
            raise ValueError("a row group is larger than 4 GiB; lower row_group_size")
        if group.num_rows > _MOST_ROWS:
            raise ValueError(f"a row group has over {_MOST_ROWS:,} rows; lower row_group_size")
        file.seek(start)
        raw, count = file.read(stop - start), group.num_rows
        size = max(1, min(1 << 16, count * _BYTES_AT_ONCE // max(1, group.total_byte_size)))
        if count and (form or download):
            with _opened(raw, start, description) as part:
                wanted = None if form else [download]
                for rows in part.iter_batches(size, [number], wanted, use_threads=False):
                    count -= rows[download].null_count if download else 0
                    if form:
                        _note_fields(form, len(rows), rows.schema.names, rows.columns)
        blocks.append((start, stop, count, zlib.crc32(raw)))
        left_out += group.num_rows - count
    return blocks, left_out


def samples_of(
    block: bytes, start: int, group: int, description: Any, only_downloaded: bool = False
) -> list[dict[str, Any]]:
    with _opened(block, start, description) as part:
        table = part.read_row_group(group, use_threads=False)
        rows = zip(*map(_values_of, table.columns), strict=True)
        samples = [dict(zip(table.column_names, row, strict=True)) for row in rows]
    download = _download_column(description) if only_downloaded else None
    return [sample for sample in samples if not download or sample[download] is not None]


def describe(footer: bytes) -> Any:
    with _parquet() as parquet:
        return parquet.read_metadata(io.BytesIO(_MAGIC + footer))


def class_names(description: Any, column: str) -> list[str]:
    """As Hugging Face keeps those of a ClassLabel."""
    try:
        features = json.loads(description.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[column]["names"]))
    except (LookupError, TypeError, ValueError):
        return []


def _download_column(description: Any) -> str | None:
    """That of img2dataset's pictures, which is null where a download has failed."""
    names = set(description.schema.names)
    found = names & {"jpg", "png", "webp"}
    return found.pop() if len(found) == 1 and names >= {"key", "status"} else None


def _values_of(column: Any) -> list[Any]:
    # pyarrow would cut off the nanoseconds of a time of day in silence.
    if "time64[ns]" not in str(column.type):
        with suppress(ValueError, OverflowError):
            return list(column.to_pylist())
    return list(map(_value_of, column))


def _value_of(scalar: Any) -> Any:
    """Python's value, or NumPy's if Python has none for it. Broken text stays bytes."""
    kind, types = scalar.type, _arrow().types
    if not scalar.is_valid:
        return None
    if types.is_struct(kind):
        return {name: _value_of(inner) for name, inner in scalar.items()}
    if types.is_nested(kind):
        items = list(map(_value_of, scalar.values))
        return [tuple(pair.values()) for pair in items] if types.is_map(kind) else items
    if not (str(kind) == "time64[ns]" and scalar.value % 1000):
        with suppress(ValueError, OverflowError):
            return scalar.as_py()
    if not types.is_temporal(kind):
        is_text = hasattr(scalar, "as_buffer")
        return scalar.as_buffer().to_pybytes() if is_text else _value_of(scalar.value)
    make: Any = np.datetime64 if types.is_timestamp(kind) or types.is_date(kind) else np.timedelta64
    return make(scalar.value, getattr(kind, "unit", "D" if types.is_date32(kind) else "ms"))


def _note_fields(form: Form, count: int, names: list[str], columns: list[Any]) -> None:
    form.note(count, count)
    named = dict(zip(names, columns, strict=True))
    for name, inner in form.of_fields(names).items():
        _note(inner, named[name])


def _note(form: Form, column: Any) -> None:
    """What `Form.add` does, without making a Python value of each number."""
    column = getattr(column, "storage", column)
    kind, types, count = column.type, _arrow().types, len(column) - column.null_count
    if types.is_map(kind):
        # Its entries have no fixed places, however many there are.
        form.note(count, count, "other", [0, 1])
    elif types.is_struct(kind) and (names := [f.name for f in kind]) and {*names} != STORED_FILE:
        _note_fields(form, count, names, column.flatten())
    elif types.is_nested(kind) and not types.is_struct(kind):
        lengths = _arrow("pyarrow.compute").list_value_length(column).drop_null().unique()
        form.note(count, len(items := column.flatten()), lengths=lengths.to_pylist())
        _note(form.of_items(), items)
    else:
        form.note(count, count, _dtype_of(column))


def _dtype_of(column: Any) -> str:
    """The one that torch gives a list of such numbers, unless that would change any of them."""
    kind, types = column.type, _arrow().types
    if types.is_uint64(kind) and column.drop_null().to_numpy().max(initial=0) >= 2**63:
        return "huge"
    if types.is_float64(kind):
        with np.errstate(all="ignore"):
            values = column.drop_null().to_numpy()
            if not np.array_equal(values, values.astype(np.float32), equal_nan=True):
                return "float64"
    plain = {"bool": types.is_boolean, "int64": types.is_integer, "float32": types.is_floating}
    return next((name for name, fits in plain.items() if fits(kind)), "other")


class _Part(io.BytesIO):
    """Some bytes of a file, at the offsets that they have in it."""

    def __init__(self, block: bytes, start: int) -> None:
        super().__init__(block)
        self.start = start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.start + super().seek(offset - self.start * (whence == os.SEEK_SET), whence)

    def tell(self) -> int:
        return self.start + super().tell()


@contextmanager
def _opened(block: bytes, start: int, description: Any) -> Iterator[Any]:
    with _parquet() as parquet:
        yield parquet.ParquetFile(_Part(block, start), metadata=description, pre_buffer=False)


@contextmanager
def _parquet() -> Iterator[Any]:
    arrow = _arrow()
    try:
        yield _arrow("pyarrow.parquet")
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"it is no whole Parquet file ({error})") from None


def _arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, "parquet", "Reading Parquet")
