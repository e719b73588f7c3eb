"""Telling an fsspec address, such as s3://bucket/run, from a local path."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from common.errors import ExplainedError, Refusal

_ADDRESS = re.compile(r"((?:[a-z]+::)*[a-z][a-z0-9+]+):/+(.+)|(s3|gs):", re.DOTALL | re.IGNORECASE)
_CHAIN = re.compile(r"([a-z]+::)*([a-z]+|(zip|tar|libarchive):/[^:]*)")
_SETTLED = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError")


def address_of(path: str | os.PathLike[str]) -> str | None:
    """None for a local path. As a Path, an address has lost one of its slashes."""
    if found := _ADDRESS.fullmatch(os.fspath(path).rstrip("/")):
        scheme = (found[1] or found[3]).lower()
        return f"{scheme}://{'/' * (scheme in ('file', 'local'))}{found[2] or ''}"
    return None


def parts_of(path: str | os.PathLike[str]) -> list[str]:
    """WebDataset joins a list with `::`. So does fsspec a chain, which stays whole."""
    if os.path.exists(path):
        return [os.fspath(path)]
    parts = list[str]()
    for part in re.split(r"::(?![\da-fA-F:.]*\])", os.fspath(path)):
        if parts and _CHAIN.fullmatch(parts[-1]) and (":" in parts[-1] or address_of(part)):
            parts[-1] += f"::{part}"
        else:
            parts.append(part)
    if len(parts) > 1 and not all(parts):
        raise Refusal(f"{path} has nothing on one side of a '::'.", "Write it as a.tar::b.tar.")
    return parts


def absolute_parts_of(path: str | os.PathLike[str]) -> list[str]:
    return [address_of(p) or os.path.abspath(os.path.expanduser(p)) for p in parts_of(path)]


def require_local(path: str | os.PathLike[str], name: str) -> None:
    """Refuses an address, which would be taken for a local folder called s3:."""
    if (address := address_of(path)) and not os.path.exists(path):
        raise Refusal(
            f"{name} is {address}, but only a run, or data in shards, can be at an address.",
            "Give a local path, and copy the files with the bucket's own tools.",
        )


def file_system(address: str, **options: object) -> tuple[Any, str]:
    """fsspec's, and the path in it."""
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(address, **options)
    except (ImportError, ValueError, OSError) as error:
        raise Refusal(
            f"Cannot open {address}: {error}.",
            "For s3://, run `pip install '.[s3]'` in anyrank's checkout. Other addresses need "
            "their fsspec package, such as gcsfs.",
        ) from None


@contextmanager
def os_errors() -> Iterator[None]:
    """Each client library has exceptions of its own."""
    try:
        yield
    except (OSError, ExplainedError):
        raise
    except Exception as error:
        kind = PermissionError if type(error).__name__ in _SETTLED else ConnectionError
        raise kind(str(error) or type(error).__name__) from error
