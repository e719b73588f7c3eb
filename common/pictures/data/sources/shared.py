"""A source that rank 0 has opened, and that the other ranks open only if there is work for them."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common.data.cache.entry_builder import Piece
from common.distributed.chunks import for_main
from common.distributed.cpus import usable_by
from common.distributed.world import World
from common.errors import Refusal
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.opening import open_source, unless_shards
from common.pictures.data.sources.shards import ShardPictures

Work = Callable[[PictureSource, range, ThreadPoolExecutor], Piece]

_MOST_THREADS = 32
_BYTES_IN_A_CHUNK = 32 << 20


class SharedSource:
    """Use it on every rank. `own` is always there on rank 0."""

    def __init__(self, world: World, settings: PictureSettings, own: PictureSource | None) -> None:
        self.world = world
        self.settings = settings
        self.own = own
        self._refusal: Refusal | None = None
        self._has_joined = False
        self._is_the_same = True

    @classmethod
    def open(cls, settings: PictureSettings, world: World) -> "SharedSource":
        shared, path = cls(world, settings, None), Path(str(settings.path))

        def are_shards() -> bool:
            shared.own = unless_shards(path, settings)
            return shared.own is None

        if world.on_main(are_shards):
            shared.own = ShardPictures(path, settings, world)
        return shared

    @classmethod
    def alone(cls, source: PictureSource) -> "SharedSource":
        return cls(World(), source.settings, source)

    @property
    def source(self) -> PictureSource:
        if self.own is None:
            raise self._refusal or self.differs()
        return self.own

    def join(self) -> None:
        """A node that cannot see the pictures is left out."""
        if self._has_joined or self.world.size == 1 or isinstance(self.own, ShardPictures):
            return
        self._has_joined = True
        names, count, witness = self.world.on_main(
            lambda: (self.source.listing, len(self.source), self.source.witness)
        )
        if not self.world.is_main:
            try:
                own = open_source(Path(str(self.settings.path)), self.settings, names)
            except Refusal as refusal:
                self._refusal = refusal
                return
            self.own = own if len(own) == count and own.witness else None
            self._is_the_same = own.witness == witness

    def rounds(
        self, label: str, start: int, work: Work, takes_copies: bool
    ) -> Iterator[list[Piece]]:
        """Rank 0 gets the pieces. A node's own copy helps only where the results are checked."""
        self.join()
        most = max(1, _BYTES_IN_A_CHUNK // (3 * math.prod(self.settings.height_and_width)))
        chunks = self.world.on_main(lambda: self.source.chunks(start, most))
        helps = self.own is not None and (takes_copies or self._is_the_same)
        if isinstance(self.own, ShardPictures):
            helps = self.own.index.files.are_visible
        with ThreadPoolExecutor(self._threads()) as pool:
            yield from for_main(
                self.world, label, chunks, lambda c: work(self.source, c, pool), helps
            )

    def differs(self) -> Refusal:
        where = " or differs between the nodes" if self.world.size > 1 else ""
        return Refusal(
            f"{self.settings.path or self.source.path} changed while it was read{where}.",
            "Try again once it is at rest, with the same files on every node.",
        )

    def _threads(self) -> int:
        members = self.world.members
        own = members[min(self.world.rank, len(members) - 1)]
        beside = [m.cpus for m in members if m.process.machine == own.process.machine]
        return min(_MOST_THREADS, len(own.cpus.bound_to), -(-usable_by(beside) // len(beside)))
