"""Files and folders that appear whole or not at all, on file systems without locks too."""

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from common.identity import ProcessId

_PARTIAL = ".partial-"
_OWNER = "owner.json"
_CONTENTS = "contents"
_ABANDONED_SECONDS = 24 * 3600
_LITTER = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|@eadir|@recycle|#recycle|\$recycle\.bin|lost\+found"
    r"|system volume information|(eh)?thumbs\.db|desktop\.ini|.*:zone\.identifier"
)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as aside:
        aside.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    aside = path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}-{path.name[-60:]}")
    try:
        yield aside
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes `target` durably. FileExistsError if that is taken."""
    staging = target.with_name(_PARTIAL + secrets.token_hex(8))
    folder = staging / _CONTENTS
    try:
        folder.mkdir(parents=True)
        (staging / _OWNER).write_text(ProcessId.of(os.getpid()).model_dump_json())
        yield folder
        for path in [*folder.iterdir(), folder]:
            sync(path)
        try:
            folder.rename(target)
        except OSError:
            if target.exists():
                raise FileExistsError(target) from None
            raise
        sync(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_atomically(folder: Path) -> None:
    doomed = folder.with_name(_PARTIAL + secrets.token_hex(8))
    folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def remove_partials(parent: Path, *, only_abandoned: bool) -> int:
    """Remove what interrupted writers left in `parent`, and count it."""
    partials = [p for p in parent.glob(f"{_PARTIAL}*") if not only_abandoned or _is_abandoned(p)]
    for partial in partials:
        # Its writer may be alive, and after this rename cannot publish an emptied folder.
        with suppress(OSError):
            with suppress(FileNotFoundError, NotADirectoryError):
                (partial / _CONTENTS).rename(partial / "removed")
            shutil.rmtree(partial, ignore_errors=True)
            partial.unlink()
    return len(partials)


def becomes_visible(path: Path, seconds: float) -> bool:
    """Wait for something that another node has written."""
    deadline = time.monotonic() + seconds
    while not path.exists() and time.monotonic() < deadline:
        # Listing a folder makes NFS forget that a name in it was missing.
        for parent in reversed(path.parents):
            with suppress(OSError):
                os.listdir(parent)
        time.sleep(0.2)
    return path.exists()


def is_litter(part: str) -> bool:
    """What operating systems, file servers and notebooks leave lying about."""
    return bool(_LITTER.fullmatch(part.lower()))


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def _is_abandoned(partial: Path) -> bool:
    with suppress(OSError, ValidationError):
        alive = ProcessId.model_validate_json((partial / _OWNER).read_bytes()).is_alive()
        if alive is not None:
            return not alive
    with suppress(OSError):
        return time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS
    return False


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        # Some network file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(handle)
