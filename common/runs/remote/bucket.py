"""The files under one fsspec address. Whatever goes wrong with them is an OSError."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.errors import Refusal
from common.files import replacing
from common.urls import file_system, os_errors


class Bucket:
    def __init__(self, address: str) -> None:
        self.address = address
        if address.endswith("://") or address.startswith("memory:"):
            raise Refusal(f"Nothing can be kept at {address}.", "Name a bucket and a folder in it.")
        self._files, self._root = file_system(address, use_listings_cache=False)
        # Object stores have no folders, and each write is atomic. Making one would make a bucket.
        self._has_folders = not self._files.async_impl
        self.local_path = Path(self._root) if address.startswith(("file:", "local:")) else None

    def sizes(self, under: str = "") -> dict[str, int]:
        """Of all files, by their names below the address."""
        with os_errors():
            found = self._files.find(self._path(under), detail=True)
        top = self._root.strip("/") + "/"
        named = {path.lstrip("/").removeprefix(top): info for path, info in found.items()}
        # A name must not lead out of the local folder.
        return {
            name: info["size"]
            for name, info in named.items()
            if info["type"] == "file" and not {"", ".", ".."} & {*name.split("/")}
        }

    def is_file(self, name: str = "") -> bool:
        with suppress(FileNotFoundError), os_errors():
            return bool(self._files.info(self._path(name))["type"] == "file")
        return False

    def read(self, name: str) -> bytes:
        with os_errors():
            return bytes(self._files.cat_file(self._path(name)))

    def modified(self, name: str) -> float:
        with os_errors():
            return float(self._files.modified(self._path(name)).timestamp())

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as aside, os_errors():
            self._files.get_file(self._path(name), str(aside.absolute()))

    def create(self, name: str, content: bytes) -> None:
        """FileExistsError if it is there."""
        with os_errors():
            self._make_folder_for(name)
            self._files.pipe_file(self._path(name), content, mode="create")

    def write(self, name: str, content: bytes) -> None:
        with self._writing(name) as path:
            self._files.pipe_file(path, content)

    def upload(self, file: Path, name: str) -> None:
        with self._writing(name) as path:
            self._files.put_file(str(file), path)

    def copy(self, source: str, name: str) -> None:
        with self._writing(name) as path:
            self._files.cp_file(self._path(source), path)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), os_errors():
            self._files.rm_file(self._path(name))
        with suppress(OSError):
            if self._has_folders:
                self._files.rmdir(self._path(name).rpartition("/")[0])

    @contextmanager
    def refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refusal(
                f"Cannot {action} {self.address}: {error}.",
                "Check that it exists, and the credentials and endpoint, such as AWS_ENDPOINT_URL.",
            ) from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".removesuffix("/")

    def _make_folder_for(self, name: str) -> None:
        if self._has_folders:
            self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    @contextmanager
    def _writing(self, name: str) -> Iterator[str]:
        path = self._path(name)
        aside = f"{path.rpartition('/')[0]}/.partial-{secrets.token_hex(4)}"
        with os_errors():
            self._make_folder_for(name)
            yield aside if self._has_folders else path
            if self._has_folders:
                self._files.mv(aside, path)
