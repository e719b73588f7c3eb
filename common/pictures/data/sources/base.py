"""What every source of pictures offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from common.errors import Refusal
from common.pictures.data.decoding import Stored
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.labels import Labels

_HARMLESS_BYTES = 256 << 20


class PictureSource(ABC):
    block = 256
    """How many pictures to fetch at once when going through all of them."""
    reads_in_any_order = True

    def __init__(self, path: Path, settings: PictureSettings) -> None:
        self.path = path
        self.settings = settings
        self.ignored: list[str] = []
        self.warnings: list[str] = []

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def read(self, index: int) -> Stored:
        """Safe to call from several threads."""

    def readers(self, indices: range) -> Sequence[Callable[[], Stored]]:
        return [partial(self.read, index) for index in indices]

    @abstractmethod
    def labels(self) -> Labels: ...

    @property
    @abstractmethod
    def stamp(self) -> object:
        """A JSON value that changes whenever a picture may have."""


def require_modest_expansion(path: Path, unpacked: int, settings: PictureSettings) -> None:
    packed = path.stat().st_size
    if unpacked > max(_HARMLESS_BYTES, settings.max_expansion * packed):
        raise Refusal(
            f"{path} would unpack to {unpacked / 2**20:,.0f} MiB, {unpacked // packed:,} times "
            f"its size. The limit is {settings.max_expansion:g} times.",
            "If you trust it, unpack it or raise data.max_expansion.",
        )
