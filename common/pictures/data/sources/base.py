"""What every source of pictures offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from common.data.shards.reader import ShardReader
from common.errors import Refusal
from common.pictures.data.decoding import Stored
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.labels import Labels

_HARMLESS_BYTES = 256 << 20


class PictureSource(ABC):
    block = 256
    """How many pictures to fetch at once when going through all of them."""
    reads_in_any_order = True
    shards: ShardReader | None = None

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

    def readers(self, indices: Sequence[int]) -> Sequence[Callable[[], Stored]]:
        return [partial(self.read, index) for index in indices]

    def chunks(self, start: int, most: int) -> list[range]:
        """From `start` on, the pictures that are best fetched together."""
        size = min(self.block, most)
        return [range(n, min(n + size, len(self))) for n in range(start, len(self), size)]

    @abstractmethod
    def labels(self) -> Labels:
        """A list that names only some of the pictures makes those the source's."""

    @property
    def listing(self) -> list[str] | None:
        """What spares another rank the search for the pictures."""
        return None

    @property
    def witness(self) -> object:
        """Equal on two nodes if they see the very same files, and not just copies."""
        return self.stamp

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
