"""The local folder of a run in a bucket.

It has each published checkpoint's manifest, and fetches the tensors only of one that is chosen.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from common.credentials import without_credentials
from common.data.cache.cache import cache_root, key_of
from common.files import remove_atomically
from common.runs import frozen, manifest
from common.runs.folder import RunFolder
from common.runs.lines import JsonLines
from common.runs.remote import stamps
from common.runs.remote.bucket import Bucket
from common.runs.remote.claims import claims_in
from common.urls import address_of

_CHECKPOINT = re.compile(r"(checkpoints/(?:set-aside-\d+/)?step-\d{8,})/[^/]+")
_SUPERSEDED = ".superseded"
_LOCAL_ONLY = re.compile(rf"(\.lease|{_SUPERSEDED}|{stamps.FILE_NAME})(/|$)|(.*/)?\.partial-")
# Traces and events. Nothing appends to these, and they may be large.
_NEVER_READ = ("profiles/step-", "tensorboard/events.")


class RemoteFolder(RunFolder):
    """Readers get a local folder apart from that of the attempt which may be writing the run."""

    def __init__(self, address: str, to_train: bool = False) -> None:
        local = cache_root() / ("runs" if to_train else "views") / key_of(address)[:12]
        super().__init__(local / _name_of(address))
        self.name = without_credentials(address)
        self.bucket = Bucket(address)
        self.claims = claims_in(self.bucket)
        self.checkpoints.fetch = self.fetch
        # The bucket's files, and each published checkpoint's manifest, as last seen.
        self.sizes: dict[str, int] = {}
        self.published: dict[str, bytes] = {}
        self.stamps = stamps.Stamps(self.path)
        self.own_files_at_first: list[str] = []

    def look(self) -> None:
        self.sizes = self.bucket.sizes()
        found = (name for name in self.sizes if name.endswith(f"/{manifest.FILE_NAME}"))
        self.published = {}
        for name in filter(checkpoint_of, found):
            with suppress(FileNotFoundError):
                self.published[str(checkpoint_of(name))] = self.bucket.read(name)

    def refresh(self, with_samples: bool = False) -> None:
        """For a reader: be as the bucket is."""
        with self.bucket.refusing("read"):
            self.look()
            for name, content in self.manifests().items():
                if self.published.get(name) != content:
                    remove_atomically(self.path / name)
            for file in (*self.path.glob("samples/*"), self.real_pictures):
                if file.is_file() and file.relative_to(self.path).as_posix() not in self.sizes:
                    file.unlink(missing_ok=True)
            pictures = ("samples/", self.real_pictures.name)
            self._pull_records(also=lambda name: with_samples and name.startswith(pictures))
            self.pull_manifests()

    def catch_up(self, is_new: bool) -> None:
        """For the lease's holder: take the bucket's state, but keep what is still to be uploaded.

        `is_new` says that no attempt has ever held the bucket's lease.
        """
        self.look()
        theirs, ours = self._attempts_in_bucket(), self.attempts.read()
        continues = ours[: len(theirs)] == theirs and not is_new
        steps = [int(n.rpartition("-")[2]) for n in self.published if "set-aside" not in n]
        is_behind = max(steps, default=0) > max(self.checkpoints.steps(), default=0)
        if not continues:
            self.supersede()
        self.stamps.load()
        if not continues or not ours or (ours == theirs and is_behind):
            # With a script's own files, which it may append to.
            self._pull_records(also=lambda name: _is_own(name) and not name.startswith(_NEVER_READ))
        self.pull_manifests()
        self.own_files_at_first = self.own_files()
        self.stop_file.unlink(missing_ok=True)
        self.look_for_stop()

    def supersede(self) -> None:
        """Clear away another history than the bucket's. It stays until that happens again."""
        aside = self.path / _SUPERSEDED
        kept = {
            name
            for name, content in self.manifests().items()
            if self.published.get(name) == content
        }
        entries = [*self.checkpoints.folder.glob("*"), *self.path.iterdir()]
        stays = (self.lease, aside, self.checkpoints.folder, self.path / frozen.FOLDER)
        shutil.rmtree(aside, ignore_errors=True)
        for entry in entries:
            name = entry.relative_to(self.path).as_posix()
            if entry not in stays and name not in kept:
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                entry.rename(aside / name)

    def manifests(self, known: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
        """Of the local checkpoints, with those that are set aside. The `known` are not read."""
        found, parents = {}, [self.checkpoints.folder.name]
        for parent in parents:
            with suppress(FileNotFoundError, NotADirectoryError):
                for entry in os.listdir(self.path / parent):
                    name = f"{parent}/{entry}"
                    if entry.startswith("set-aside-") and parent == parents[0]:
                        parents.append(name)
                    elif known and name in known:
                        found[name] = known[name]
                    elif entry.startswith("step-"):
                        with suppress(FileNotFoundError):
                            found[name] = (self.path / name / manifest.FILE_NAME).read_bytes()
        return found

    def own_files(self) -> list[str]:
        """The names of the files that are uploaded one by one, and not as a checkpoint."""
        found = []
        for parent, folders, files in os.walk(self.path):
            inside = Path(parent).relative_to(self.path)
            folders[:] = [name for name in folders if _is_own((inside / name).as_posix())]
            for name in filter(_is_own, ((inside / file).as_posix() for file in files)):
                checkpoint = checkpoint_of(name)
                is_added = checkpoint in self.published and not _is_sealed(name, self.published)
                if (is_added or not checkpoint) and name != self.stop_file.name:
                    found.append(name)
        return found

    def pull_manifests(self) -> None:
        # One that is here under another name has been set aside.
        local = self.manifests()
        contents = set(local.values())
        lacking = {
            name
            for name, content in self.published.items()
            if name not in local and ("set-aside" in name or content not in contents)
        }
        files = (name for name in self.sizes if checkpoint_of(name) in lacking)
        self._download(name for name in files if not name.endswith(".safetensors"))

    def files_of(self, checkpoint: str) -> list[str]:
        return [
            name
            for name in self.sizes
            if name.startswith(checkpoint) and checkpoint_of(name) == checkpoint
        ]

    def look_for_stop(self) -> None:
        if self.bucket.is_file(self.stop_file.name):
            self.stop_file.touch()

    def request_stop(self) -> None:
        self.bucket.write(self.stop_file.name, b"")

    def clear_stop(self) -> None:
        self.bucket.remove(self.stop_file.name)
        super().clear_stop()

    def _attempts_in_bucket(self) -> list[dict[str, object]]:
        if self.attempts.path.name not in self.sizes:
            return []
        self.bucket.download(self.attempts.path.name, copy := self.lease / "attempts")
        return JsonLines(copy).read()

    def _pull_records(self, also: Callable[[str], bool]) -> None:
        for file in (*self.records, self.stop_file):
            if file.name not in self.sizes:
                file.unlink(missing_ok=True)
        names = {file.name for file in (*self.records, self.stop_file)}
        self._download(n for n in self.sizes if n in names or (also(n) and not checkpoint_of(n)))

    def fetch(self, checkpoint: Path, again: bool) -> None:
        name = checkpoint.relative_to(self.path).as_posix()
        with self.bucket.refusing("read"):
            if name not in self.published:
                return
            self._download(n for n in self.files_of(name) if again or not (self.path / n).exists())
            needed = frozen.frozen_files_of(checkpoint)
            self._download(
                n
                for n in needed
                if n in self.sizes and not frozen.find_frozen(checkpoint, Path(n).stem)
            )

    def _download(self, names: Iterable[str]) -> None:
        def download(name: str) -> None:
            # A live run may have pruned it.
            with suppress(FileNotFoundError):
                self.bucket.download(name, self.path / name)
                self.stamps.note(name, stamps.stamp_of((self.path / name).stat(), is_at_rest=True))

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(download, names))


def _is_own(name: str) -> bool:
    return not (_LOCAL_ONLY.match(name) or frozen.is_frozen_file(name))


def _is_sealed(name: str, manifests: dict[str, bytes]) -> bool:
    """Whether its checkpoint was published with it. Scores and a script's files come later."""
    checkpoint, _, file = name.rpartition("/")
    return file == manifest.FILE_NAME or json.dumps(file).encode() in manifests[checkpoint]


def _name_of(address: str) -> str:
    return Path(without_credentials(address)).name


def checkpoint_of(name: str) -> str | None:
    found = _CHECKPOINT.fullmatch(name)
    return found[1] if found else None


def open_run(path: Path, with_samples: bool = False) -> RunFolder:
    """To read, from a path or an address."""
    if not (address := remote_address(path)):
        return RunFolder(path)
    folder = RemoteFolder(address)
    folder.refresh(with_samples)
    return folder


def remote_address(path: Path) -> str | None:
    """Unless a local file or model has that name."""
    address = address_of(path)
    return None if address and (path.is_file() or any(path.rglob("*.safetensors"))) else address
