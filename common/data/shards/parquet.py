"""Parquet files, in which a block is a row group."""

import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from common.data.shards.tars import Block
from common.extras import import_extra

_MAGIC = b"PAR1"
_LARGEST_GROUP = 4 << 30


def footer_of(file: IO[bytes]) -> bytes:
    """Its description of the columns and row groups. A ValueError says what is wrong."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 8))
    length = int.from_bytes((tail := file.read(8))[:4], "little") + 8
    if tail[4:] != _MAGIC or length > size:
        raise ValueError("it is no whole Parquet file")
    file.seek(size - length)
    return file.read(length)


def blocks_of(file: IO[bytes]) -> Iterator[Block]:
    """One for each row group, empty ones too."""
    description = describe(footer_of(file))
    for group in map(description.row_group, range(description.num_row_groups)):
        columns = list(map(group.column, range(group.num_columns)))
        starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
        start = min(starts)
        stop = max(at + c.total_compressed_size for at, c in zip(starts, columns, strict=True))
        if max(group.total_byte_size, stop - start) > _LARGEST_GROUP:
            raise ValueError("a row group is larger than 4 GiB; lower row_group_size")
        file.seek(start)
        yield start, stop, group.num_rows, zlib.crc32(file.read(stop - start))


def samples_of(block: bytes, start: int, group: int, description: Any) -> list[dict[str, Any]]:
    with _parquet() as parquet:
        file = parquet.ParquetFile(_Part(block, start), metadata=description, pre_buffer=False)
        return file.read_row_group(group, use_threads=False).to_pylist()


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
def _parquet() -> Iterator[Any]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    try:
        yield import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"it is no whole Parquet file ({error})") from None
