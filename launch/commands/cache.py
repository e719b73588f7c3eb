"""anyrank cache list, and anyrank cache prune"""

import json
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from common.data.cache.cache import ABOUT, cache_root
from common.data.cache.entry_builder import UNFINISHED, is_abandoned
from common.errors import refusing_os_errors
from common.files import remove_atomically, remove_partials
from common.text import printable

# ANYRANK_CACHE may name a folder that holds other things too.
_KINDS = "pictures digests shards footers features neighbours kmeans moments audio motion views"
_WHOLE_KINDS = ("compiled", "memos")
# These may hold checkpoints that have not reached their bucket.
_RUNS = "runs"
_DAY = 24 * 3600

AsJson = Annotated[bool, Option("--json", help="Print one list.")]


@dataclass(frozen=True)
class Entry:
    path: str
    kind: str
    bytes: int
    unused_days: float
    made_from: str
    is_finished: bool

    @classmethod
    def of(cls, folder: Path, kind: str) -> "Entry":
        sizes, times, made_from = [0], [0.0], ""
        for path in [folder, *folder.rglob("*")]:
            with suppress(OSError):
                times.append(path.stat().st_mtime)
                sizes.append(path.stat().st_size * path.is_file())
        with suppress(OSError, ValueError):
            made_from = str(json.loads((folder / ABOUT).read_bytes()))
        days = max(0.0, time.time() - max(times)) / _DAY
        return cls(str(folder), kind, sum(sizes), days, made_from, UNFINISHED not in folder.name)

    def __str__(self) -> str:
        remark = printable(self.made_from) if self.is_finished else "unfinished"
        name = Path(self.path).relative_to(cache_root())
        return f"{_size(self.bytes):>10} {self.unused_days:7.0f}  {name}  {remark}".rstrip()


def list_entries(as_json: AsJson = False) -> None:
    """Show what the cache holds, largest first."""
    entries = sorted(_entries(), key=lambda entry: -entry.bytes)
    _show(entries, as_json, f"in {cache_root()}")


def prune(
    older_than: Annotated[
        float | None, Option(min=0, help="Days without use. Default: 30, unless --max-gb is given.")
    ] = None,
    max_gb: Annotated[
        float | None, Option(min=0, help="Remove the least recently used, down to this size.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove entries that have not been used lately. They are made again when they are needed."""
    days = 30 if older_than is None and max_gb is None else older_than
    entries, doomed = sorted(_entries(), key=lambda entry: -entry.unused_days), []
    left = sum(entry.bytes for entry in entries)
    for entry in entries:
        is_old = days is not None and entry.unused_days >= days
        is_spared = entry.kind == _RUNS or not (entry.is_finished or is_abandoned(Path(entry.path)))
        if (is_old or (max_gb is not None and left > max_gb * 1e9)) and not is_spared:
            doomed.append(entry)
            left -= entry.bytes
    with refusing_os_errors(f"prune {cache_root()}", "Check that it is yours to change."):
        for entry in () if dry_run else doomed:
            with suppress(FileNotFoundError):
                remove_atomically(Path(entry.path))
        for kind in () if dry_run else _KINDS.split():
            remove_partials(cache_root() / kind, only_abandoned=True)
    _show(doomed, as_json, f"{'would be' if dry_run else 'were'} removed; {_size(left)} stay")


def _entries() -> list[Entry]:
    root = cache_root()
    folders = [(f, kind) for kind in (*_KINDS.split(), _RUNS) for f in root.glob(f"{kind}/*")]
    named = [(f, kind) for f, kind in folders if re.match(r"[0-9a-f]{12}", f.name)]
    found = [*named, *((root / kind, kind) for kind in _WHOLE_KINDS)]
    return [Entry.of(folder, kind) for folder, kind in found if folder.is_dir()]


def _show(entries: list[Entry], as_json: bool, ending: str) -> None:
    if as_json:
        print(json.dumps(list(map(asdict, entries)), indent=1))
        return
    if entries:
        print(f"{'Size':>10} {'Days':>7}  Entry", *entries, sep="\n")
    print(f"{len(entries):,} entries of {_size(sum(entry.bytes for entry in entries))} {ending}.")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
