"""Telling an fsspec address, such as s3://bucket/run, from a local path."""

import os
import re

from common.errors import Refusal

_ADDRESS = re.compile(r"((?:[a-z]+::)*[a-z][a-z0-9+]+):/+(.+)|(s3|gs):", re.DOTALL | re.IGNORECASE)


def address_of(path: str | os.PathLike[str]) -> str | None:
    """None for a local path. As a Path, an address has lost one of its slashes."""
    if found := _ADDRESS.fullmatch(os.fspath(path).rstrip("/")):
        scheme = (found[1] or found[3]).lower()
        return f"{scheme}://{'/' * (scheme in ('file', 'local'))}{found[2] or ''}"
    return None


def require_local(path: str | os.PathLike[str], name: str) -> None:
    """Or it would be taken for a local folder called s3:."""
    if (address := address_of(path)) and not os.path.exists(path):
        raise Refusal(
            f"{name} is {address}, but only a run can be at an address.",
            "Give a local path, and copy the files with the bucket's own tools.",
        )
